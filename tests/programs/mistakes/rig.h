/*
 * Programs with one mistake each, for `ferroce check`, and their right twins:
 *	mistakes NAME wrong|right
 * A comment that starts with @ marks the line that the finding must give for that place.
 */
#pragma once
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/*
 * tests/cases/check.rs reads the kind and the traits. ROCE leaves out siw, and HANGS says so. SEND_WAITS
 * leaves out Linux 5.10, where even the right twin's send would never return from the doorbell.
 */
#define MISTAKE(name, kind, ...) void mistake_##name(bool wrong)

#define MUST(condition) ((condition) ? (void)0 : die(#condition, __FILE__, __LINE__))
#define OK(call) MUST((call) == 0)
#define MADE(call) ({ __auto_type made = (call); MUST(made); made; })

enum { SIZE = 1 << 16, DEPTH = 16 };
enum { ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

struct end {
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *buffer;
	/* Set before connecting, to use these. */
	struct ibv_srq *srq;
	bool extended;
};

/* `a` sends to `b`. Whatever is not set by then is made by connecting. */
extern struct end a, b;
extern struct ibv_context *context;

/* Points at a request that lasts as long as the caller's block. */
#define REQUEST(mr_, length_, ...) \
	(&(struct ibv_send_wr){ .sg_list = SGE(mr_, length_), .num_sge = 1, __VA_ARGS__ })
#define SGE(mr, length) (&(struct ibv_sge){ (uintptr_t)(mr)->addr, length, (mr)->lkey })
#define SEND(mr, flags) REQUEST(mr, 64, .opcode = IBV_WR_SEND, .send_flags = flags)
#define RDMA(opcode_, addr, key, flags) \
	REQUEST(a.mr, 64, .opcode = opcode_, .send_flags = flags, .wr.rdma = { (uintptr_t)(addr), key })
#define WRITE(flags) RDMA(IBV_WR_RDMA_WRITE, b.buffer, b.mr->rkey, flags)
#define RECEIVE(mr) (&(struct ibv_recv_wr){ .sg_list = SGE(mr, 64), .num_sge = 1 })
#define SIGNALLED IBV_SEND_SIGNALED

extern struct ibv_send_wr *bad_send;
extern struct ibv_recv_wr *bad_receive;

_Noreturn void die(const char *what, const char *file, int line);
/* Through librdmacm, as iWARP needs. */
void connect_ends(void);
/* By hand, on RoCE: the attributes that connect `own` to `far`, and the steps that apply them. */
void make_ends(void);
struct ibv_qp_attr attributes_for(struct end *far);
enum {
	TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
};
void to_rts(struct end *end, struct ibv_qp_attr attr);

struct ibv_qp_cap capacity(struct ibv_qp *qp);
void post_receive(struct end *end);
struct ibv_wc await(struct ibv_cq *cq);
void await_success(struct ibv_cq *cq);
/* Returns once what `a` has posted is complete, without polling its CQ. */
void settle(void);
