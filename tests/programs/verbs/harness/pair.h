/* Queue pairs, ready to use, in the variant that this process runs. */
#pragma once

#include "case.h"

enum {
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND,
	QKEY = 0x11223344,
	GID_INDEX = 1, /* rxe's IPv4 address */
	NONE = -1,     /* asks for 0 in a shape, where 0 asks for the default */
};

struct shape {
	int depth;	 /* 16 */
	int cqe;	 /* 4 * depth */
	int sge;	 /* 4 */
	int max_inline;	 /* 64 */
	int bytes;	 /* of the registered buffer: 64 KiB */
	int rd_atomic;	 /* 4 */
	int timeout;	 /* 18, about a second */
	int retry_cnt;	 /* 7 */
	int rnr_retry;	 /* 7, for ever */
	int rnr_timer;	 /* 1, the shortest */
	uint64_t more_send_ops, more_wc_flags;
	uint32_t cq_flags;
	bool sig_all, channel, one_cq;
	/* Made if null. What is given stays the caller's. */
	struct ibv_pd *pd;
	struct ibv_cq *cq; /* for both queues; extended if run.ex */
	struct ibv_srq *srq;
};

struct side {
	struct shape shape;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx; /* if run.ex */
	struct ibv_qp_cap cap; /* as granted */
	struct ibv_mr *mr;
	uint8_t *buffer; /* zeroed, registered with ALL_ACCESS */
	struct ibv_ah *ah; /* UD */
	struct side *peer;
	struct rdma_cm_id *cm_id; /* siw */
};

/* Fails unless the provider under test serves the context. */
void check_provider(struct ibv_context *context);
/* Opens the first rxe or siw device, and fails unless the provider under test serves it. */
struct ibv_context *open_device(void);
/* Makes an rxe device on a dummy interface, both called `name`, for open_device to open. */
void add_rxe_device(const char *name);
/* Starts deleting both, which ends when the device is closed. The caller calls pclose. */
FILE *delete_rxe_device(const char *name);
struct ibv_device_attr device_limits(struct ibv_context *context);
struct ibv_ah_attr own_address(struct ibv_context *context);
void *pages(size_t bytes);
struct ibv_cq *make_cq(struct ibv_context *context, int cqe);
struct ibv_qp_init_attr_ex qp_request(const struct side *s);

/* A QP in RESET with all that it needs, on a context of its own unless the shape has a PD. */
struct side *make_side(struct shape shape);
/* Destroys what make_side made, except members that were set to null. */
void destroy_side(struct side *s);

/* The attributes and the mask that move a QP one step up, to INIT, RTR or RTS. */
int transition(const struct side *s, enum ibv_qp_state to, uint32_t peer_qpn,
	       struct ibv_qp_attr *attr);
void step_to(struct side *s, enum ibv_qp_state to, uint32_t peer_qpn);
/* For the moves that need no attribute: RESET, ERR, SQD, and RTS from SQD. */
void set_state(struct side *s, enum ibv_qp_state to);
enum ibv_qp_state query_state(struct side *s);
/* rxe only: from RESET to RTS, against a QP number that may belong to another process. */
void connect_to(struct side *s, uint32_t peer_qpn);
void connect_sides(struct side *a, struct side *b);
void connect_iwarp(struct side *a, struct side *b);

#define SIDE(...) make_side((struct shape){ __VA_ARGS__ })
/* Declares `a` and `b`, connected. */
#define PAIR(...)                                                   \
	struct side *a = SIDE(__VA_ARGS__), *b = SIDE(__VA_ARGS__); \
	connect_sides(a, b)
