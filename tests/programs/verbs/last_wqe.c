/* A QP with an SRQ says once that it will take no more receives. UCX aborts if told twice. */
#include "harness/work.h"

/* Takes events until none comes for a moment, and counts the QP's IBV_EVENT_QP_LAST_WQE_REACHED. */
static int count_events(struct side *s)
{
	int count = 0;
	while (readable(s->context->async_fd, 0.1)) {
		struct ibv_async_event event;
		OK(ibv_get_async_event(s->context, &event));
		CHECK(event.element.qp == s->qp);
		count += event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED;
		ibv_ack_async_event(&event);
	}
	return count;
}

static void fail_and_hear_of_it(struct side *s)
{
	set_state(s, IBV_QPS_ERR);
	struct ibv_async_event event = await_event(s->context, IBV_EVENT_QP_LAST_WQE_REACHED);
	CHECK(event.element.qp == s->qp);
	ibv_ack_async_event(&event);
}

/* Older kernels never raise the event. */
CASE(last_wqe_is_reached_once, .on = RXE, .with = SRQ, .min_linux = LINUX(6, 12))
{
	PAIR();
	fail_and_hear_of_it(b);

	set_state(b, IBV_QPS_ERR);
	EQUAL(count_events(b), 0);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	EQUAL(count_events(b), 0);
	POST(b, IBV_WR_SEND, 2, 0, 8);
	EXPECT(b->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	EQUAL(count_events(b), 0);

	/* It waits until every event has been acknowledged, those that we changed too. */
	destroy_side(b);
}

CASE(last_wqe_is_reached_again_after_a_reset, .on = RXE, .with = SRQ, .min_linux = LINUX(6, 12))
{
	PAIR();
	for (int round = 0; round < 3; round++) {
		fail_and_hear_of_it(b);
		/* The kernel's repeat is read after the reset, or in the last round never. */
		set_state(b, IBV_QPS_ERR);
		readable(b->context->async_fd, 0.1);
		set_state(b, IBV_QPS_RESET);
		if (round < 2)
			EQUAL(count_events(b), 0);
		connect_to(b, a->qp->qp_num);
	}
	set_state(b, IBV_QPS_ERR);
	CHECK(readable(b->context->async_fd, patience()));
	EQUAL(count_events(b), 1);
}
