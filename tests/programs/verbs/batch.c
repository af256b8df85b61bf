/* An ibv_wr_* batch is a transaction: all of it runs or none, whatever else is called. */
#include "harness/work.h"

#include <pthread.h>
#include <stdatomic.h>

/* Builds a write that sets the peer's byte number `id`. */
static void mark(struct side *a, int id)
{
	a->buffer[0] = 1;
	a->qpx->wr_id = id;
	a->qpx->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(a->qpx, a->peer->mr->rkey, (uintptr_t)a->peer->buffer + id);
	ibv_wr_set_sge(a->qpx, a->mr->lkey, (uintptr_t)a->buffer, 1);
}

static void check_nothing_ran(struct side *a)
{
	EXCHANGE(a);
	CHECK(zeroed(a->peer->buffer, 1000));
}

CASE(nothing_runs_before_complete, .on = BOTH, .with = EX)
{
	PAIR();
	ibv_wr_start(a->qpx);
	mark(a, 0);
	OK(ibv_wr_complete(a->qpx));
	ibv_wr_start(a->qpx);
	for (int i = 1; i < 10; i++)
		mark(a, i);
	SENT(a, 0);
	CHECK(stays_empty(a->send_cq) && zeroed(b->buffer + 1, 9));
	OK(ibv_wr_complete(a->qpx));
	for (int i = 1; i < 10; i++)
		SENT(a, i);
}

CASE(abort_drops_everything, .on = BOTH, .with = EX)
{
	PAIR();
	for (int round = 0; round < 5; round++) {
		ibv_wr_start(a->qpx);
		for (int i = 0; i < 10; i++)
			mark(a, i);
		ibv_wr_abort(a->qpx);
	}
	check_nothing_ran(a);
}

CASE(empty_batch, .on = BOTH, .with = EX)
{
	PAIR();
	ibv_wr_start(a->qpx);
	OK(ibv_wr_complete(a->qpx));
	check_nothing_ran(a);
}

CASE(longer_than_the_queue, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR(.depth = 8);
	ibv_wr_start(a->qpx);
	for (int i = 0; i < 100; i++)
		mark(a, i);
	EQUAL(ibv_wr_complete(a->qpx), ENOMEM);
	check_nothing_ran(a);

	ibv_wr_start(a->qpx);
	for (unsigned i = 0; i < a->cap.max_send_wr; i++)
		mark(a, i);
	OK(ibv_wr_complete(a->qpx));
	for (unsigned i = 0; i < a->cap.max_send_wr; i++)
		SENT(a, i);
}

CASE(first_error_sticks, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR(.depth = 8);
	ibv_wr_start(a->qpx);
	mark(a, 0);
	ibv_wr_send(a->qpx);
	ibv_wr_set_inline_data(a->qpx, a->buffer, 5000);
	for (int i = 1; i < 100; i++)
		mark(a, i);
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	check_nothing_ran(a);
}

/* The send before the batch waits for a receive, so a setter that reached back would alter it. */
CASE(setter_before_any_builder, .on = RXE, SENDS_CAN_WAIT, .with = EX, .stock_fails = RXE)
{
	PAIR(.rnr_timer = 14);
	fill(a->buffer, 40, 1);
	POST(a, IBV_WR_SEND, 1, 0, 40);
	for (int setter = 0; setter < 4; setter++) {
		struct ibv_data_buf piece = { a->buffer + 100, 8 };
		ibv_wr_start(a->qpx);
		if (setter == 0)
			ibv_wr_set_sge(a->qpx, a->mr->lkey, (uintptr_t)piece.addr, 8);
		else if (setter == 1)
			ibv_wr_set_sge_list(a->qpx, 1, ONE(a, 100, 8));
		else if (setter == 2)
			ibv_wr_set_inline_data(a->qpx, piece.addr, 8);
		else
			ibv_wr_set_inline_data_list(a->qpx, 1, &piece);
		EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	}
	RECEIVE(b, 2, 0, 100);
	EQUAL(RECEIVED(b, 2).byte_len, 40);
	CHECK(filled(b->buffer, 40, 1));
}

/* Refused, or the later setter counts. */
CASE(two_setters, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	for (int inline_last = 0; inline_last < 2; inline_last++) {
		PAIR();
		fill(a->buffer, 20, 1);
		RECEIVE(b, 2, 0, 100);
		ibv_wr_start(a->qpx);
		ibv_wr_send(a->qpx);
		if (inline_last) {
			ibv_wr_set_sge(a->qpx, a->mr->lkey, (uintptr_t)a->buffer + 100, 40);
			ibv_wr_set_inline_data(a->qpx, a->buffer, 20);
		} else {
			ibv_wr_set_inline_data(a->qpx, a->buffer + 100, 40);
			ibv_wr_set_sge(a->qpx, a->mr->lkey, (uintptr_t)a->buffer, 20);
		}
		int error = ibv_wr_complete(a->qpx);
		if (error) {
			EQUAL(error, EINVAL);
			CHECK(stays_empty(b->recv_cq));
		} else {
			EQUAL(RECEIVED(b, 2).byte_len, 20);
			CHECK(filled(b->buffer, 20, 1));
		}
	}
}

CASE(calls_without_start, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	mark(a, 0);
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	ibv_wr_abort(a->qpx);
	check_nothing_ran(a);
}

CASE(complete_after_abort, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	ibv_wr_start(a->qpx);
	mark(a, 0);
	ibv_wr_abort(a->qpx);
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	check_nothing_ran(a);
}

CASE(complete_twice_or_abort_afterwards, .on = BOTH, .with = EX)
{
	PAIR();
	ibv_wr_start(a->qpx);
	mark(a, 0);
	OK(ibv_wr_complete(a->qpx));
	ibv_wr_complete(a->qpx);
	ibv_wr_abort(a->qpx);
	SENT(a, 0);
	EXCHANGE(a);
}

/* Whatever the second start means, the result must tell the truth about what ran. */
CASE(start_twice, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	ibv_wr_start(a->qpx);
	ibv_wr_start(a->qpx);
	mark(a, 0);
	if (ibv_wr_complete(a->qpx)) {
		check_nothing_ran(a);
	} else {
		SENT(a, 0);
		EXCHANGE(a);
	}
}

CASE(post_send_inside_ones_own_batch, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 50, ONE(a, 0, 1), 1), *bad = NULL;
	wr.wr.rdma.remote_addr += 50;
	ibv_wr_start(a->qpx);
	mark(a, 0);
	int error = ibv_post_send(a->qp, &wr, &bad);
	CHECK(error > 0 && bad == &wr);
	ibv_wr_abort(a->qpx);
	check_nothing_ran(a);
}

CASE(receives_and_polls_inside_a_batch, .on = BOTH, .with = EX)
{
	PAIR();
	ibv_wr_start(a->qpx);
	mark(a, 0);
	EXCHANGE(b);
	CHECK(stays_empty(a->send_cq));
	OK(ibv_wr_complete(a->qpx));
	SENT(a, 0);
}

CASE(datagram_without_an_address, .on = RXE, .with = EX | UD, .stock_fails = RXE)
{
	PAIR();
	for (int good_ones_after = 0; good_ones_after < 2; good_ones_after++) {
		ibv_wr_start(a->qpx);
		ibv_wr_send(a->qpx);
		ibv_wr_set_sge(a->qpx, a->mr->lkey, (uintptr_t)a->buffer, 8);
		if (good_ones_after) {
			ibv_wr_send(a->qpx);
			ibv_wr_set_ud_addr(a->qpx, a->ah, b->qp->qp_num, QKEY);
		}
		EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	}
	EXCHANGE(a);
}

/* The address shares its place in the entry with a write's target. */
CASE(address_on_a_connected_qp, .on = RXE, .with = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_ah_attr address = own_address(a->context);
	struct ibv_ah *ah = MADE(ibv_create_ah(a->pd, &address));
	ibv_wr_start(a->qpx);
	mark(a, 0);
	ibv_wr_set_ud_addr(a->qpx, ah, b->qp->qp_num, QKEY);
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	check_nothing_ran(a);
}

CASE(qp_without_send_ops, .on = BOTH, .stock_fails = BOTH)
{
	struct side *a = SIDE(), *b = SIDE();
	CHECK(!ibv_qp_to_qp_ex(a->qp));
	struct ibv_qp_init_attr_ex wanted = qp_request(a);
	wanted.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
	a->qp = MADE(ibv_create_qp_ex(a->context, &wanted));
	a->qpx = ibv_qp_to_qp_ex(a->qp);
	connect_sides(a, b);
	EXCHANGE(a);
}

static atomic_bool intruder_posted;

static void *post_classically(void *side)
{
	struct side *a = side;
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 50, ONE(a, 0, 1), 1), *bad;
	OK(ibv_post_send(a->qp, &wr, &bad));
	intruder_posted = true;
	return NULL;
}

CASE(another_threads_post_waits, .on = BOTH, .with = EX)
{
	PAIR();
	pthread_t thread;
	ibv_wr_start(a->qpx);
	mark(a, 0);
	OK(pthread_create(&thread, NULL, post_classically, a));
	usleep(50000);
	CHECK(!intruder_posted);
	mark(a, 1);
	OK(ibv_wr_complete(a->qpx));
	OK(pthread_join(thread, NULL));
	SENT(a, 0);
	SENT(a, 1);
	SENT(a, 50);
}

static void *meddle(void *side)
{
	struct side *a = side;
	ibv_wr_set_sge(a->qpx, a->mr->lkey, (uintptr_t)a->buffer + 100, 30);
	ibv_wr_send(a->qpx);
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	ibv_wr_abort(a->qpx);
	return NULL;
}

CASE(another_threads_calls_without_start, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	pthread_t thread;
	ibv_wr_start(a->qpx);
	mark(a, 0);
	OK(pthread_create(&thread, NULL, meddle, a));
	OK(pthread_join(thread, NULL));
	mark(a, 1);
	OK(ibv_wr_complete(a->qpx));
	SENT(a, 0);
	SENT(a, 1);
	EXCHANGE(a);
	CHECK(b->buffer[0] == 1 && b->buffer[1] == 1 && zeroed(b->buffer + 2, 100));
}
