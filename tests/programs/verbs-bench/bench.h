/* Times verbs calls through the system's libibverbs, on whichever provider serves $DEV. */
#pragma once

#include <err.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

enum { BURST = 2000, MESSAGE = 64, MAX_SGES = 8, MAX_LIST = 16, QKEY = 1 };

#define CHECK(condition) ((condition) ? (void)0 : err(1, "%s:%d: %s", __FILE__, __LINE__, #condition))

/* Each is set by an argument NAME=NUMBER. */
struct options {
	int sges, list, threads, inlined, extended, srq, ud, write;
	int domain; /* queues belong to one thread */
	int crowd;  /* how many other QPs exist */
	int size;   /* bytes, for vm_write */
};
extern struct options options;

/* One side of a connection. */
struct end {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cq_ex;
	struct ibv_srq *srq;
};

struct rig {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_pd *queue_pd; /* pd, or a parent domain over it */
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct end sender, receiver;
};
extern struct rig rig;

double now_ns(void);

/* rig.c */
void open_device(void);
void build_rig(void);
struct ibv_qp *small_qp(void);
void connect_qp(struct ibv_qp *qp, uint32_t peer);

/* Each returns one sample. calls.c: nanoseconds for each request or entry. */
double time_send(void), time_recv(void), time_poll(void), time_empty_poll(void);
/* control.c: microseconds for each call, KiB for each QP, and MiB/s. */
double time_create_qp(void), time_connect_qp(void), time_destroy_qp(void);
double time_reg_mr(void), time_dereg_mr(void), time_cq(void), time_start_up(void);
double memory_per_qp(void), vm_write_bandwidth(void);
