/* Completion channels and asynchronous events, and destroys that wait for their acknowledgement. */
#include "harness/work.h"

#include <pthread.h>
#include <stdatomic.h>

static void take_cq_event(struct side *s, struct ibv_cq *expected)
{
	struct ibv_cq *cq;
	void *context;
	CHECK(readable(s->channel->fd, patience()));
	OK(ibv_get_cq_event(s->channel, &cq, &context));
	CHECK(cq == expected && context == s);
}

static bool silent(struct side *s)
{
	return !readable(s->channel->fd, 0.02);
}

CASE(one_event_for_each_arming, .on = BOTH, .vary = EX | SRQ)
{
	PAIR(.channel = true);
	EXCHANGE(a);
	CHECK(silent(b));
	for (int i = 0; i < 3; i++) {
		OK(ibv_req_notify_cq(b->recv_cq, 0));
		OK(ibv_req_notify_cq(a->send_cq, 0));
		EXCHANGE(a);
		EXCHANGE(a);
		take_cq_event(a, a->send_cq);
		take_cq_event(b, b->recv_cq);
		CHECK(silent(a) && silent(b));
	}
	ibv_ack_cq_events(a->send_cq, 3);
	ibv_ack_cq_events(b->recv_cq, 3);
	destroy_side(a);
	destroy_side(b);
}

CASE(solicited_arming_sees_solicited_messages_and_errors, .on = BOTH, .stock_fails = SIW)
{
	PAIR(.channel = true);
	OK(ibv_req_notify_cq(b->recv_cq, 1));
	struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, ONE(a, 0, 8), 1);
	wr.send_flags |= IBV_SEND_SOLICITED;
	RECEIVE(b, 2, 0, 100);
	OK(post_one(a, wr));
	take_cq_event(b, b->recv_cq);
	RECEIVED(b, 2);

	RECEIVE(b, 3, 0, 100);
	OK(ibv_req_notify_cq(b->recv_cq, 1));
	set_state(b, IBV_QPS_ERR);
	take_cq_event(b, b->recv_cq);
	EXPECT(b->recv_cq, 3, IBV_WC_WR_FLUSH_ERR);

	OK(ibv_req_notify_cq(b->send_cq, 1));
	POST(b, IBV_WR_SEND, 4, 0, 8);
	take_cq_event(b, b->send_cq);
	EXPECT(b->send_cq, 4, IBV_WC_WR_FLUSH_ERR);
}

/* On siw every completion raises an event. */
CASE(solicited_only, .on = RXE, .vary = EX | UD)
{
	PAIR(.channel = true);
	/* A failure that is over leaves no trace. */
	set_state(b, IBV_QPS_ERR);
	set_state(b, IBV_QPS_RESET);
	set_state(a, IBV_QPS_RESET);
	connect_sides(a, b);
	OK(ibv_req_notify_cq(b->recv_cq, 1));
	EXCHANGE(a);
	CHECK(silent(b));
	struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, ONE(a, 0, 8), 1);
	wr.send_flags |= IBV_SEND_SOLICITED;
	RECEIVE(b, 2, 0, 100);
	OK(post_one(a, wr));
	take_cq_event(b, b->recv_cq);
	RECEIVED(b, 2);
}

CASE(arming_never_narrows, .on = BOTH, .stock_fails = SIW)
{
	PAIR(.channel = true);
	for (int first = 0; first < 2; first++) {
		OK(ibv_req_notify_cq(b->recv_cq, first));
		OK(ibv_req_notify_cq(b->recv_cq, !first));
		EXCHANGE(a);
		take_cq_event(b, b->recv_cq);
	}
}

CASE(unread_events_do_not_hold_a_destroy, .on = BOTH, .vary = EX)
{
	PAIR(.channel = true);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	EXCHANGE(a);
	CHECK(readable(b->channel->fd, patience()));
	destroy_side(b);
}

static atomic_bool destroyed;

static void *destroy(void *side)
{
	destroy_side(side);
	destroyed = true;
	return NULL;
}

/* `event` is acknowledged, or if null, one completion event of the receive CQ. */
static void check_destroy_waits(struct side *s, struct ibv_async_event *event)
{
	pthread_t thread;
	struct ibv_cq *cq = s->recv_cq;
	OK(pthread_create(&thread, NULL, destroy, s));
	usleep(200000);
	CHECK(!destroyed);
	if (event)
		ibv_ack_async_event(event);
	else
		ibv_ack_cq_events(cq, 1);
	OK(pthread_join(thread, NULL));
}

CASE(cq_destroy_waits_for_a_completion_event, .on = BOTH, .vary = EX)
{
	PAIR(.channel = true);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	EXCHANGE(a);
	take_cq_event(b, b->recv_cq);
	check_destroy_waits(b, NULL);
}

CASE(cq_destroy_waits_for_an_overrun_event, .on = RXE, .vary = EX)
{
	struct side *a = SIDE(), *b = SIDE(.cqe = 1);
	connect_sides(a, b);
	for (int id = 0; id <= b->recv_cq->cqe; id++) {
		RECEIVE(b, id, 0, 100);
		POST(a, IBV_WR_SEND, id, 0, 8);
	}
	struct ibv_async_event event = await_event(b->context, IBV_EVENT_CQ_ERR);
	CHECK(event.element.cq == b->recv_cq);
	check_destroy_waits(b, &event);
}

CASE(qp_destroy_waits_for_a_drained_event, .on = RXE, .vary = EX)
{
	PAIR();
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	OK(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	struct ibv_async_event event = await_event(a->context, IBV_EVENT_SQ_DRAINED);
	CHECK(event.element.qp == a->qp && a->qp->qp_context == a);
	check_destroy_waits(a, &event);
}

CASE(srq_destroy_waits_for_a_limit_event, .on = BOTH, .with = SRQ)
{
	PAIR();
	for (int id = 0; id < 6; id++)
		RECEIVE(b, id, 0, 100);
	OK(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ .srq_limit = 3 }, IBV_SRQ_LIMIT));
	for (int id = 0; id < 5; id++) {
		if (id < 2)
			CHECK(!readable(b->context->async_fd, 0.02));
		POST(a, IBV_WR_SEND, id, 0, 8);
		RECEIVED(b, id);
	}
	struct ibv_async_event event = await_event(b->context, IBV_EVENT_SRQ_LIMIT_REACHED);
	CHECK(event.element.srq == b->srq && b->srq->srq_context == b);
	check_destroy_waits(b, &event);
}
