/* In ERR every request completes with a flush error, whenever it was posted. */
#include "harness/work.h"

#include <rdma/rdma_cma.h>

#define FLUSHED(cq, id) EXPECT(cq, id, IBV_WC_WR_FLUSH_ERR)

CASE(receives_posted_before, .on = BOTH, .vary = EX | UD)
{
	PAIR();
	for (int id = 0; id < 10; id++)
		RECEIVE(b, id, 0, 100);
	set_state(b, IBV_QPS_ERR);
	for (int id = 0; id < 10; id++)
		EQUAL(FLUSHED(b->recv_cq, id).qp_num, b->qp->qp_num);
	CHECK(stays_empty(b->recv_cq));
}

/* More than the ring holds, in groups of each size. */
static void check_receives_flush(struct side *s)
{
	for (int count = 1; count <= 7; count++) {
		for (int id = 0; id < count; id++)
			RECEIVE(s, id, 0, 100);
		for (int id = 0; id < count; id++)
			EQUAL(FLUSHED(s->recv_cq, id).qp_num, s->qp->qp_num);
	}
	CHECK(stays_empty(s->recv_cq));
}

CASE(receives_posted_after, .on = BOTH, .vary = EX | UC | UD, .stock_fails = BOTH)
{
	PAIR(.depth = 7);
	set_state(b, IBV_QPS_ERR);
	check_receives_flush(b);
}

static void check_sends_flush(struct side *s)
{
	for (int count = 1; count <= 7; count++) {
		for (int id = 0; id < count; id++) {
			struct ibv_send_wr wr = request(s, IBV_WR_SEND, id, ONE(s, 0, 8), 1);
			wr.send_flags = id % 2 ? IBV_SEND_SIGNALED : 0;
			OK(post_one(s, wr));
		}
		for (int id = 0; id < count; id++)
			EQUAL(FLUSHED(s->send_cq, id).qp_num, s->qp->qp_num);
	}
	CHECK(stays_empty(s->send_cq));
}

CASE(sends_posted_after, .on = BOTH, .vary = EX | UC | UD, .stock_fails = SIW)
{
	PAIR(.depth = 7);
	set_state(a, IBV_QPS_ERR);
	check_sends_flush(a);
}

CASE(after_a_failed_request, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	PAIR(.depth = 7);
	break_qp(a, 9);
	CHECK(NEXT(a->send_cq).status != IBV_WC_SUCCESS);
	usleep(20000);
	check_receives_flush(a);
	check_sends_flush(a);
}

/* Until then siw answers a query with no state, so nothing can tell that a QP has failed. */
#define UNKNOWN_ERROR .on = BOTH, .siw_min_linux = LINUX(6, 12), .stock_fails = BOTH

/* Sends `b` to ERR with no completion and no call of its own to tell it so. */
static void break_peer(struct side *a)
{
	if (run.siw) {
		/* A siw QP that refuses a read can stay in RTS; losing its connection fails it. */
		set_state(a, IBV_QPS_ERR);
		usleep(200000);
		return;
	}
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_READ, 9, ONE(a, 0, 8), 1);
	wr.wr.rdma.rkey ^= 0x5500;
	OK(post_one(a, wr));
	await_refusal(a, 9);
	usleep(20000);
}

CASE(error_unknown_to_the_program, UNKNOWN_ERROR, .vary = EX)
{
	PAIR(.depth = 7);
	break_peer(a);
	check_receives_flush(b);
	check_sends_flush(b);
}

CASE(within_a_thousand_polls, UNKNOWN_ERROR, .vary = EX)
{
	PAIR(.channel = true);
	struct ibv_wc wc;
	break_peer(a);
	RECEIVE(b, 1, 0, 100);
	int found = 0;
	for (int i = 0; i < 1000 && !found; i++)
		found = poll_some(b->recv_cq, 1, &wc);
	/* The kernel's worker may need a moment more, but no more than a few polls. */
	for (int i = 0; i < 10 && !found; i++) {
		usleep(1000 << i);
		found = poll_some(b->recv_cq, 1, &wc);
	}
	CHECK(found && wc.wr_id == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
}

CASE(within_a_second_of_slow_polls, UNKNOWN_ERROR, .vary = EX)
{
	PAIR();
	struct ibv_wc wc;
	break_peer(a);
	RECEIVE(b, 1, 0, 100);
	int found = 0;
	for (int i = 0; i < 5 && !found; i++) {
		usleep(200000);
		found = poll_some(b->recv_cq, 1, &wc);
	}
	CHECK(found && wc.wr_id == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
}

/* No poll finds the CQ empty. */
CASE(slow_polls_of_a_busy_cq, UNKNOWN_ERROR, .vary = EX)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_cq *cq = make_cq(pd->context, 64);
	struct side *busy = SIDE(), *breaker = SIDE();
	connect_sides(busy, SIDE(.pd = pd, .cq = cq));
	connect_sides(breaker, SIDE(.pd = pd, .cq = cq));
	break_peer(breaker);
	RECEIVE(breaker->peer, 1000, 0, 100);
	for (int id = 0; id < 6; id++) {
		complete_receives(busy, id, 1);
		usleep(200000);
		if (NEXT(cq).wr_id == 1000)
			return;
	}
	FAIL("the receive was never flushed");
}

static void check_sleeper_wakes(bool arm_first)
{
	PAIR(.channel = true);
	break_peer(a);
	if (arm_first)
		OK(ibv_req_notify_cq(b->recv_cq, 0));
	RECEIVE(b, 1, 0, 100);
	if (!arm_first)
		OK(ibv_req_notify_cq(b->recv_cq, 0));

	struct ibv_wc wc;
	if (arm_first || !poll_some(b->recv_cq, 1, &wc)) {
		CHECK(readable(b->channel->fd, patience()));
		wc = NEXT(b->recv_cq);
	}
	CHECK(wc.wr_id == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
}

CASE(post_then_arm_then_sleep, UNKNOWN_ERROR, .vary = EX)
{
	check_sleeper_wakes(false);
}

CASE(arm_then_post_then_sleep, UNKNOWN_ERROR)
{
	check_sleeper_wakes(true);
}

/* A CQ that is never empty for long must not starve the broken QP. */
CASE(beside_a_busy_qp, UNKNOWN_ERROR, .vary = EX)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_cq *cq = make_cq(pd->context, 64);
	struct side *busy = SIDE(), *breaker = SIDE();
	connect_sides(busy, SIDE(.pd = pd, .cq = cq));
	connect_sides(breaker, SIDE(.pd = pd, .cq = cq));
	break_peer(breaker);
	RECEIVE(breaker->peer, 1000, 0, 100);
	for (int id = 0; id < 200; id++) {
		complete_receives(busy, id, 1);
		struct ibv_wc wc;
		for (int i = 0; i < 50; i++)
			if (poll_some(cq, 1, &wc) && wc.wr_id == 1000) {
				EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);
				return;
			}
	}
	FAIL("the receive was never flushed");
}

CASE(destroying_a_qp_with_a_receive_to_check, .on = BOTH, .vary = EX, .stock_fails = SIW)
{
	PAIR();
	struct ibv_wc wc;
	RECEIVE(b, 1, 0, 100);
	OK(ibv_destroy_qp(b->qp));
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	for (int i = 0; i < 3000; i++)
		EQUAL(poll_some(b->recv_cq, 1, &wc), 0);
}

/* Checking for a late flush must leave a healthy QP as it is. */
CASE(idle_receives_stay_posted, .on = BOTH, .vary = EX | UD)
{
	PAIR(.channel = true);
	struct ibv_wc wc;
	RECEIVE(b, 2, 0, 100);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	for (int i = 0; i < 5000; i++)
		EQUAL(poll_some(b->recv_cq, 1, &wc), 0);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	RECEIVED(b, 2);
}

CASE(shared_receives_outlive_a_broken_qp, .on = BOTH, .with = SRQ)
{
	PAIR();
	struct side *c = SIDE(), *d = SIDE(.pd = b->pd, .srq = b->srq);
	connect_sides(c, d);
	set_state(b, IBV_QPS_ERR);
	RECEIVE(b, 2, 0, 100);
	struct ibv_wc wc;
	for (int i = 0; i < 3000; i++)
		EQUAL(poll_some(b->recv_cq, 1, &wc), 0);
	POST(c, IBV_WR_SEND, 1, 0, 8);
	RECEIVED(d, 2);
}

CASE(after_the_peer_disconnects, .on = SIW, .vary = EX, .stock_fails = SIW)
{
	PAIR(.depth = 7);
	RECEIVE(b, 9, 0, 100);
	OK(rdma_disconnect(a->cm_id));
	FLUSHED(b->recv_cq, 9);
	usleep(50000);
	check_receives_flush(b);
	check_sends_flush(b);
}

/* On Linux 6.1 the disconnect is the first sign that the QP has failed. */
CASE(disconnecting_after_the_peer_left, .on = SIW, .vary = EX, .stock_fails = SIW)
{
	PAIR();
	struct ibv_wc wc;
	break_peer(a);
	RECEIVE(b, 1, 0, 100);
	int found = 0;
	for (int i = 0; i < 2000 && !found; i++)
		found = poll_some(b->recv_cq, 1, &wc);
	/* As after rdma_create_qp. librdmacm leaves any other QP to the program. */
	b->cm_id->qp = b->qp;
	rdma_disconnect(b->cm_id);
	if (!found)
		wc = NEXT(b->recv_cq);
	CHECK(wc.wr_id == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
}

CASE(reset_and_reuse, .on = RXE, .vary = EX | UC | UD)
{
	PAIR(.depth = 7);
	for (int round = 0; round < 6; round++) {
		note("round %d", round);
		for (int i = 0; i <= round; i++)
			EXCHANGE(a);
		RECEIVE(b, 1, 0, 100);
		if (round % 2) {
			set_state(b, IBV_QPS_ERR);
			FLUSHED(b->recv_cq, 1);
		}
		set_state(a, IBV_QPS_RESET);
		set_state(b, IBV_QPS_RESET);
		connect_sides(a, b);
	}
	EXCHANGE(a);
}
