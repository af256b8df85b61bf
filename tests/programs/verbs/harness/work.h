/* Posting and polling, through the calls of the variant that this process runs. */
#pragma once

#include "pair.h"

/* A receive on a UD QP starts with 40 bytes of routing header. */
#define HEADER (run.type == IBV_QPT_UD ? 40 : 0)

/* These live as long as the enclosing block. */
#define SGE(s, offset, bytes) \
	((struct ibv_sge){ (uintptr_t)(s)->buffer + (offset), (bytes), (s)->mr->lkey })
#define ONE(s, offset, bytes) (&SGE(s, offset, bytes))

/* A signalled request to the peer, if any. Remote accesses aim at the start of its buffer. */
struct ibv_send_wr request(const struct side *s, enum ibv_wr_opcode opcode, uint64_t id,
			   struct ibv_sge *list, int count);
/* Links an array of requests into a list. */
#define CHAIN(wrs, count)                            \
	for (int i_ = 0; i_ < (count); i_++)         \
	(wrs)[i_].next = i_ + 1 < (count) ? &(wrs)[i_ + 1] : NULL

/* ibv_post_send, or the same list as one ibv_wr_* batch, which sets `bad` to its head. */
int try_post(struct side *s, struct ibv_send_wr *list, struct ibv_send_wr **bad);
/* Posts one request. Gives the error, having checked bad_wr. */
int post_one(struct side *s, struct ibv_send_wr wr);
/* ibv_post_recv or ibv_post_srq_recv. */
int try_receive(struct side *s, struct ibv_recv_wr *list, struct ibv_recv_wr **bad);
/* Posts one receive. Gives the error, having checked bad_wr. */
int receive_list(struct side *s, uint64_t id, struct ibv_sge *list, int count);

#define POST(s, opcode, id, offset, bytes) \
	OK(post_one(s, request(s, opcode, id, ONE(s, offset, bytes), 1)))
#define RECEIVE(s, id, offset, bytes) OK(receive_list(s, id, ONE(s, offset, bytes), 1))

/* ibv_poll_cq, or the same through ibv_start_poll. */
int poll_some(struct ibv_cq *cq, int most, struct ibv_wc *wc);
struct ibv_wc next_at(const char *file, int line, struct ibv_cq *cq);
struct ibv_wc expect_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
			enum ibv_wc_status status);
/* True if the CQ stays empty for a moment. */
bool stays_empty(struct ibv_cq *cq);
bool readable(int fd, double within_seconds);
/* Waits for an asynchronous event, passing over others. The caller acknowledges it. */
struct ibv_async_event await_event(struct ibv_context *context, enum ibv_event_type type);

/* Each waits for the next completion and gives it. */
#define NEXT(cq) next_at(__FILE__, __LINE__, cq)
#define EXPECT(cq, id, status) expect_at(__FILE__, __LINE__, cq, id, status)
#define SENT(s, id) EXPECT((s)->send_cq, id, IBV_WC_SUCCESS)
#define RECEIVED(s, id) EXPECT((s)->recv_cq, id, IBV_WC_SUCCESS)

void fill(void *bytes, size_t length, unsigned seed);
bool filled(const void *bytes, size_t length, unsigned seed);
bool zeroed(const void *bytes, size_t length);

/* One checked message to the peer, whose completions must be the next on both CQs. */
void exchange_at(const char *file, int line, struct side *s);
#define EXCHANGE(s) exchange_at(__FILE__, __LINE__, s)
/* Returns once the writes that `s` has completed are in the peer's memory. Only RC on rxe promises that. */
#define WRITES_LANDED(s) (run.siw || run.type != IBV_QPT_RC ? EXCHANGE(s) : (void)0)
/* Waits until the peer has refused the remote access `id`. */
void await_refusal(struct side *s, uint64_t id);
/* Has `s` write 100 new bytes under a key of its peer's, and checks whether they land at `target`. */
void check_remote_write(struct side *s, uint32_t rkey, uint64_t address, const void *target,
			bool allowed);
/* Leaves receive completions numbered from `first` in the peer's CQ. */
void complete_receives(struct side *a, int first, int count);
/* Sends `s` to ERR by a failed request, so that only the kernel knows. Its completion is `id`. */
void break_qp(struct side *s, uint64_t id);
