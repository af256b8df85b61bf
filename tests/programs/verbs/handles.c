/* A control verb on an object whose `handle` the program has changed fails, and the object lives on. */
#include "harness/work.h"

#define GARBLED(object, check)                  \
	({                                      \
		uint32_t real = (object)->handle; \
		(object)->handle = 0xdeadbeef;  \
		check;                          \
		(object)->handle = real;        \
	})
#define FAILS(object, call) GARBLED(object, CHECK((call) > 0 && errno > 0))

CASE(queues_and_regions, .on = BOTH, .vary = EX | SRQ)
{
	PAIR();
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	FAILS(a->qp, ibv_modify_qp(a->qp, &attr, IBV_QP_STATE));
	FAILS(a->qp, ibv_query_qp(a->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	GARBLED(a->qp, EQUAL(ibv_destroy_qp(a->qp), ENOENT));
	GARBLED(a->mr, EQUAL(ibv_dereg_mr(a->mr), ENOENT));
	GARBLED(a->send_cq, EQUAL(ibv_destroy_cq(a->send_cq), ENOENT));
	GARBLED(a->pd, EQUAL(ibv_dealloc_pd(a->pd), ENOENT));
	/* The others arm a CQ through shared memory. */
	if (!run.siw && !run.direct)
		FAILS(a->send_cq, ibv_req_notify_cq(a->send_cq, 0));

	struct ibv_qp_init_attr_ex wanted = qp_request(a);
	struct ibv_srq_init_attr srq = { .attr = { 4, 1, 0 } };
	GARBLED(a->send_cq, NOT_MADE(ibv_create_qp_ex(a->context, &wanted)));
	GARBLED(a->recv_cq, NOT_MADE(ibv_create_qp_ex(a->context, &wanted)));
	GARBLED(a->pd, NOT_MADE(ibv_create_qp_ex(a->context, &wanted)));
	GARBLED(a->pd, NOT_MADE(ibv_create_srq(a->pd, &srq)));
	GARBLED(a->pd, NOT_MADE(ibv_reg_mr(a->pd, a->buffer, 100, 0)));
	if (a->srq) {
		GARBLED(a->srq, NOT_MADE(ibv_create_qp_ex(a->context, &wanted)));
		FAILS(a->srq, ibv_query_srq(a->srq, &srq.attr));
		GARBLED(a->srq, EQUAL(ibv_destroy_srq(a->srq), ENOENT));
	}
	EXCHANGE(a);
	EXCHANGE(b);
	destroy_side(a);
}

CASE(address_handle, .on = RXE, .with = UD)
{
	PAIR();
	struct ibv_ah_attr address = own_address(a->context);
	GARBLED(a->pd, NOT_MADE(ibv_create_ah(a->pd, &address)));
	GARBLED(a->ah, EQUAL(ibv_destroy_ah(a->ah), ENOENT));
	EXCHANGE(a);
	destroy_side(a);
}

CASE(window, .on = RXE, .min_linux = LINUX(5, 14))
{
	struct side *s = SIDE();
	GARBLED(s->pd, NOT_MADE(ibv_alloc_mw(s->pd, IBV_MW_TYPE_1)));
	struct ibv_mw *mw = MADE(ibv_alloc_mw(s->pd, IBV_MW_TYPE_1));
	GARBLED(mw, EQUAL(ibv_dealloc_mw(mw), ENOENT));
	OK(ibv_dealloc_mw(mw));
	destroy_side(s);
}

CASE(region_with_a_bound_window_is_busy, .on = RXE, .min_linux = LINUX(5, 14), .stock_fails = RXE)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED,
				    { b->mr, (uintptr_t)b->buffer, 4096, IBV_ACCESS_REMOTE_WRITE } };
	OK(ibv_bind_mw(b->qp, mw, &bind));
	SENT(b, 1);
	EQUAL(ibv_dereg_mr(b->mr), EBUSY);
	check_remote_write(a, mw->rkey, (uintptr_t)b->buffer, b->buffer, true);
	OK(ibv_dealloc_mw(mw));

	/* The handle of an object of another kind is no busy region. */
	uint32_t real = b->mr->handle;
	b->mr->handle = b->pd->handle;
	int error = ibv_dereg_mr(b->mr);
	CHECK(error && error != EBUSY);
	b->mr->handle = real;
	destroy_side(b);
}
