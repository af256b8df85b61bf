/* Both ways of polling give each completion once, in order, whatever the order of the calls. */
#include "harness/work.h"

#include <pthread.h>
#include <stdatomic.h>

static int start(struct ibv_cq *cq)
{
	return ibv_start_poll((struct ibv_cq_ex *)cq, &(struct ibv_poll_cq_attr){ 0 });
}

CASE(in_portions, .on = BOTH, .vary = EX, .stock_fails = RXE)
{
	PAIR(.cqe = 15);
	for (int first = 0; first < 60; first += 10) {
		struct ibv_wc wc[16];
		complete_receives(a, first, 10);
		EQUAL(poll_some(b->recv_cq, 3, wc), 3);
		EQUAL(poll_some(b->recv_cq, 13, wc + 3), 7);
		for (int i = 0; i < 10; i++)
			EQUAL(wc[i].wr_id, first + i);
		EQUAL(poll_some(b->recv_cq, 16, wc), 0);
	}
}

CASE(no_room_takes_nothing, .on = BOTH, .stock_fails = SIW)
{
	PAIR();
	struct ibv_wc wc[2] = { 0 };
	complete_receives(a, 1, 1);
	EQUAL(ibv_poll_cq(b->recv_cq, 0, NULL), 0);
	CHECK(ibv_poll_cq(b->recv_cq, -1, wc) <= 0);
	CHECK(zeroed(wc, sizeof wc));
	RECEIVED(b, 1);
}

CASE(writes_only_the_entries_it_returns, .on = BOTH)
{
	PAIR();
	struct ibv_wc wc[3];
	fill(&wc[2], sizeof *wc, 1);
	complete_receives(a, 1, 3);
	EQUAL(ibv_poll_cq(b->recv_cq, 2, wc), 2);
	CHECK(filled(&wc[2], sizeof *wc, 1));
}

CASE(next_past_the_last_entry, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)b->recv_cq;
	EQUAL(start(b->recv_cq), ENOENT);
	complete_receives(a, 1, 1);
	OK(start(b->recv_cq));
	EQUAL(cq->wr_id, 1);
	for (int i = 0; i < 3; i++)
		EQUAL(ibv_next_poll(cq), ENOENT);

	/* The batch is still open, and sees what comes later. */
	complete_receives(a, 2, 1);
	OK(ibv_next_poll(cq));
	EQUAL(cq->wr_id, 2);
	ibv_end_poll(cq);
	EQUAL(start(b->recv_cq), ENOENT);
	EXCHANGE(a);
}

static atomic_bool rival_polled;

static void *poll_classically(void *cq)
{
	struct ibv_wc wc;
	EQUAL(ibv_poll_cq(cq, 1, &wc), 1);
	rival_polled = true;
	EQUAL(wc.wr_id, 2);
	return NULL;
}

CASE(lock_is_held_until_end, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)b->recv_cq;
	complete_receives(a, 1, 1);
	OK(start(b->recv_cq));
	EQUAL(ibv_next_poll(cq), ENOENT);
	complete_receives(a, 2, 1);

	pthread_t rival;
	OK(pthread_create(&rival, NULL, poll_classically, cq));
	usleep(50000);
	CHECK(!rival_polled);
	ibv_end_poll(cq);
	OK(pthread_join(rival, NULL));
	EXCHANGE(a);
}

CASE(calls_without_start, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)b->recv_cq;
	EQUAL(start(b->recv_cq), ENOENT);
	ibv_end_poll(cq);
	ibv_wc_read_byte_len(cq);
	complete_receives(a, 1, 3);
	CHECK(ibv_next_poll(cq) > 0);
	ibv_end_poll(cq);
	RECEIVED(b, 1);
	ibv_end_poll(cq);
	RECEIVED(b, 2);
	RECEIVED(b, 3);
	EXCHANGE(a);
}

/* A second start or a classic poll inside one's own batch must not hang, lose or repeat. */
CASE(polling_inside_ones_own_batch, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)b->recv_cq;
	struct ibv_wc wc;
	uint64_t id = 1;
	complete_receives(a, 1, 4);
	OK(start(b->recv_cq));
	EQUAL(cq->wr_id, id++);
	if (!start(b->recv_cq))
		EQUAL(cq->wr_id, id++);
	if (ibv_poll_cq(b->recv_cq, 1, &wc) == 1)
		EQUAL(wc.wr_id, id++);
	ibv_end_poll(cq);
	for (; id <= 4; id++)
		RECEIVED(b, id);
	EXCHANGE(a);
}

CASE(posting_and_arming_inside_a_batch, .on = BOTH, .with = EX)
{
	PAIR(.one_cq = true, .channel = true);
	complete_receives(a, 1, 1);
	OK(start(b->recv_cq));
	RECEIVE(b, 2, 0, 100);
	POST(b, IBV_WR_RDMA_WRITE, 3, 0, 8);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	ibv_end_poll((struct ibv_cq_ex *)b->recv_cq);
	SENT(b, 3);
}

CASE(unknown_poll_attribute, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	complete_receives(a, 1, 1);
	REFUSED(ibv_start_poll((struct ibv_cq_ex *)b->recv_cq,
			       &(struct ibv_poll_cq_attr){ .comp_mask = 1 }));
	RECEIVED(b, 1);
}

/* Leaves completions 0 to 11 in one CQ, from the receivers in turn. */
static struct ibv_cq *three_receivers_share_a_cq(struct side *senders[3])
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_cq *cq = make_cq(pd->context, 15);
	for (int i = 0; i < 3; i++)
		connect_sides(senders[i] = SIDE(), SIDE(.pd = pd, .cq = cq));
	/* Moves the entries across the ring's end. */
	for (int i = 0; i < 9; i++)
		EXCHANGE(senders[0]);
	for (int id = 0; id < 12; id++)
		complete_receives(senders[id % 3], id, 1);
	return cq;
}

CASE(destroying_a_qp_purges_its_entries, .on = BOTH, .vary = EX | SRQ, .stock_fails = BOTH)
{
	struct side *senders[3];
	struct ibv_cq *cq = three_receivers_share_a_cq(senders);
	POST(senders[1]->peer, IBV_WR_RDMA_WRITE, 50, 0, 8);
	if (!run.srq)
		RECEIVE(senders[1]->peer, 51, 0, 8);
	OK(ibv_destroy_qp(senders[1]->peer->qp));
	for (int id = 0; id < 12; id++)
		if (id % 3 != 1)
			EXPECT(cq, id, IBV_WC_SUCCESS);
	CHECK(stays_empty(cq));
	for (int i = 0; i < 20; i++)
		EXCHANGE(senders[2]);
}

CASE(resetting_a_qp_purges_its_entries, .on = RXE, .vary = EX | SRQ, .stock_fails = RXE)
{
	struct side *senders[3];
	struct ibv_cq *cq = three_receivers_share_a_cq(senders);
	struct side *reset = senders[1]->peer;
	POST(reset, IBV_WR_RDMA_WRITE, 50, 0, 8);
	set_state(reset, IBV_QPS_ERR);
	set_state(reset, IBV_QPS_RESET);
	for (int id = 0; id < 12; id++)
		if (id % 3 != 1)
			EXPECT(cq, id, IBV_WC_SUCCESS);
	CHECK(stays_empty(cq));
	set_state(senders[1], IBV_QPS_RESET);
	connect_sides(senders[1], reset);
	EXCHANGE(reset);
}

CASE(purged_entries_free_their_room, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	struct side *senders[3];
	struct ibv_cq *cq = three_receivers_share_a_cq(senders);
	OK(ibv_destroy_qp(senders[1]->peer->qp));
	OK(ibv_destroy_qp(senders[2]->peer->qp));
	complete_receives(senders[0], 100, 11);
	for (int id = 0; id < 12; id += 3)
		EXPECT(cq, id, IBV_WC_SUCCESS);
	for (int id = 100; id < 111; id++)
		EXPECT(cq, id, IBV_WC_SUCCESS);
}

CASE(purge_covers_both_cqs, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	PAIR();
	complete_receives(b, 1, 2);
	POST(a, IBV_WR_RDMA_WRITE, 3, 0, 8);
	RECEIVE(a, 4, 0, 8);
	set_state(a, IBV_QPS_ERR);
	OK(ibv_destroy_qp(a->qp));
	CHECK(stays_empty(a->send_cq) && stays_empty(a->recv_cq));
}

/* A program that meets an error completion tears the connection down there and then. */
CASE(destroying_a_qp_inside_a_batch, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	struct side *senders[3];
	struct ibv_cq *cq = three_receivers_share_a_cq(senders);
	struct ibv_cq_ex *cqx = (struct ibv_cq_ex *)cq;
	OK(start(cq));
	EQUAL(cqx->wr_id, 0);
	OK(ibv_destroy_qp(senders[0]->peer->qp));
	EQUAL(ibv_wc_read_byte_len(cqx), 8);
	OK(ibv_next_poll(cqx));
	EQUAL(cqx->wr_id, 1);
	ibv_end_poll(cqx);
	for (int id = 2; id < 12; id++)
		if (id % 3)
			EXPECT(cq, id, IBV_WC_SUCCESS);
	CHECK(stays_empty(cq));
}

CASE(resize_keeps_entries, .on = RXE, .vary = EX)
{
	PAIR(.cqe = 7);
	for (int i = 0; i < 5; i++)
		EXCHANGE(a);
	complete_receives(a, 0, 6);
	OK(ibv_resize_cq(b->recv_cq, 100));
	CHECK(b->recv_cq->cqe >= 100);
	complete_receives(a, 6, 40);
	for (int id = 0; id < 41; id++)
		RECEIVED(b, id);
	OK(ibv_resize_cq(b->recv_cq, 6));
	CHECK(b->recv_cq->cqe >= 6 && b->recv_cq->cqe < 100);
	for (int id = 41; id < 46; id++)
		RECEIVED(b, id);
	for (int i = 0; i < 20; i++)
		EXCHANGE(a);
}

CASE(refused_resize_keeps_entries, .on = BOTH, .vary = EX)
{
	PAIR();
	complete_receives(a, 0, 10);
	int size = b->recv_cq->cqe;
	int sizes[] = { 0, -1, 2, device_limits(b->context).max_cqe + 1 };
	for (int i = 0; i < LENGTH(sizes); i++)
		REFUSED(ibv_resize_cq(b->recv_cq, sizes[i]));
	EQUAL(b->recv_cq->cqe, size);
	for (int id = 0; id < 10; id++)
		RECEIVED(b, id);
	EXCHANGE(a);
}

static void *poll_once(void *cq)
{
	struct ibv_wc wc;
	EQUAL(ibv_poll_cq(cq, 1, &wc), 0);
	rival_polled = true;
	return NULL;
}

/* The open batch holds the lock, so a poll that wanted it would not return. */
CASE(an_empty_poll_takes_no_lock_after_a_resize, .on = RXE, .with = EX, .stock_fails = RXE)
{
	PAIR();
	OK(ibv_resize_cq(b->recv_cq, 1000));
	complete_receives(a, 1, 1);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	OK(start(b->recv_cq));
	pthread_t rival;
	OK(pthread_create(&rival, NULL, poll_once, b->recv_cq));
	EVENTUALLY(rival_polled);
	ibv_end_poll((struct ibv_cq_ex *)b->recv_cq);
}

static atomic_bool stop_resizing;

static void *keep_resizing(void *cq)
{
	for (int i = 0; !stop_resizing; i++) {
		OK(ibv_resize_cq(cq, i % 2 ? 40 : 64 << (i / 20 % 12)));
		usleep(200);
	}
	return NULL;
}

CASE(resize_under_a_poller, .on = RXE, .vary = EX)
{
	PAIR();
	pthread_t resizer;
	OK(pthread_create(&resizer, NULL, keep_resizing, b->recv_cq));
	for (int first = 0; first < 600; first += 4) {
		struct ibv_wc wc;
		for (int i = 0; i < 2000; i++)
			EQUAL(poll_some(b->recv_cq, 1, &wc), 0);
		complete_receives(a, first, 4);
		for (int id = first; id < first + 4; id++)
			RECEIVED(b, id);
	}
	stop_resizing = true;
	OK(pthread_join(resizer, NULL));
}
