/*
 * Ferroce leaves out the doorbell when the kernel is sure to come to a request anyway. Each case
 * posts bursts with random pauses, and then waits, posting nothing more, for every completion.
 * Where it can, a QP has no retransmission timer, which would hide a lost wake-up.
 */
#include "harness/work.h"

#include <pthread.h>

enum { LONGEST_BURST = 12 };
static uint64_t seed = 1;

/* From nothing up to about the time that the kernel needs for a request. */
static void pause_at_random(void)
{
	int kind = draw(&seed, 16);
	if (kind == 0)
		usleep(draw(&seed, 100));
	else if (kind < 10)
		for (volatile int spins = draw(&seed, 40 << kind); spins > 0; spins--)
			;
}

struct burst {
	const enum ibv_wr_opcode *opcodes;
	int kinds, longest;
	unsigned random_flags;
};

#define BURST(longest, flags, ...)                                       \
	((struct burst){ (const enum ibv_wr_opcode[]){ __VA_ARGS__ },    \
			 LENGTH(((enum ibv_wr_opcode[]){ __VA_ARGS__ })), longest, flags })
#define SENDS BURST(64, 0, IBV_WR_SEND)
#define WRITES BURST(3000, 0, IBV_WR_RDMA_WRITE)

/* Posts requests numbered from `first`, one at a time. Gives the number after the last. */
static int post_burst(struct side *a, int first, struct burst burst)
{
	int end = first + 1 + draw(&seed, LONGEST_BURST);
	for (int id = first; id < end; id++) {
		enum ibv_wr_opcode opcode = burst.opcodes[draw(&seed, burst.kinds)];
		int length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 1 + draw(&seed, burst.longest);
		struct ibv_send_wr wr = request(a, opcode, id, ONE(a, 0, length), 1);
		/* siw cannot fence a read. */
		if (draw(&seed, 2) && !(run.siw && opcode == IBV_WR_RDMA_READ))
			wr.send_flags |= burst.random_flags;
		pause_at_random();
		OK(post_one(a, wr));
	}
	return end;
}

static void await_all(struct ibv_cq *cq, int count)
{
	uint64_t seen = 0;
	for (int id = 0; id < count; id++) {
		struct ibv_wc wc = NEXT(cq);
		OK(wc.status);
		/* siw completes a write before an earlier read. */
		if (!run.siw)
			EQUAL(wc.wr_id, id);
		seen |= 1ull << wc.wr_id;
	}
	EQUAL(seen, (1ull << count) - 1);
}

static void reset_both(struct side *a)
{
	set_state(a, IBV_QPS_RESET);
	set_state(a->peer, IBV_QPS_RESET);
}

static void plain_round(struct side *a)
{
	/* A datagram that finds no receive is dropped, but completes all the same. */
	await_all(a->send_cq, post_burst(a, 0, run.type == IBV_QPT_UD ? SENDS : WRITES));
}

static void fenced_round(struct side *a)
{
	struct burst burst = BURST(3000, IBV_SEND_FENCE, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE);
	await_all(a->send_cq, post_burst(a, 0, burst));
}

static void reading_round(struct side *a)
{
	struct burst burst = BURST(3000, 0, IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE,
				   run.siw ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD);
	await_all(a->send_cq, post_burst(a, 0, burst));
}

/* More packets than may be unacknowledged, or in flight. */
static void bulky_round(struct side *a)
{
	await_all(a->send_cq, post_burst(a, 0, BURST(60000, 0, IBV_WR_RDMA_WRITE)));
}

/* A thread, because on Linux 5.10 the doorbell does not return until there is a receive. */
static void *receive_late(void *side)
{
	struct side *b = side;
	static uint64_t naps = 1;
	for (int id = 0; id < LONGEST_BURST; id++) {
		if (!draw(&naps, 4))
			usleep(draw(&naps, 1000));
		RECEIVE(b, id, 0, 64);
	}
	return NULL;
}

static void rnr_round(struct side *a)
{
	pthread_t receiver;
	OK(pthread_create(&receiver, NULL, receive_late, a->peer));
	for (int id = 0; id < LONGEST_BURST; id++) {
		pause_at_random();
		POST(a, IBV_WR_SEND, id, 0, 64);
	}
	await_all(a->send_cq, LONGEST_BURST);
	await_all(a->peer->recv_cq, LONGEST_BURST);
	OK(pthread_join(receiver, NULL));
}

/* The peer drops everything until it reaches RTR. */
static void retry_round(struct side *a)
{
	/*
	 * The kernel enters RTR before it stores the PSN, and meanwhile goes by the last that it had.
	 * With one far behind it takes no packet then, and so acknowledges none that it will forget.
	 */
	struct ibv_qp_attr attr;
	reset_both(a);
	step_to(a->peer, IBV_QPS_INIT, 0);
	int mask = transition(a->peer, IBV_QPS_RTR, a->qp->qp_num, &attr);
	attr.rq_psn = (attr.rq_psn - 10000) & 0xffffff;
	OK(ibv_modify_qp(a->peer->qp, &attr, mask));
	connect_to(a, a->peer->qp->qp_num);
	set_state(a->peer, IBV_QPS_RESET);
	step_to(a->peer, IBV_QPS_INIT, 0);
	/* Linux 7.2 also pauses the responder then, and both ends stop if 65 packets wait for it. */
	struct burst single_packets = BURST(200, 0, IBV_WR_RDMA_WRITE);
	int count = post_burst(a, 0, single_packets);
	usleep(draw(&seed, 40000));
	count = post_burst(a, count, single_packets);
	step_to(a->peer, IBV_QPS_RTR, a->qp->qp_num);
	await_all(a->send_cq, post_burst(a, count, WRITES));
}

static void drained_round(struct side *a)
{
	int count = draw(&seed, 2) ? post_burst(a, 0, WRITES) : 0;
	set_state(a, IBV_QPS_SQD);
	count = post_burst(a, count, WRITES);
	struct ibv_async_event event = await_event(a->context, IBV_EVENT_SQ_DRAINED);
	ibv_ack_async_event(&event);
	set_state(a, IBV_QPS_RTS);
	await_all(a->send_cq, draw(&seed, 2) ? post_burst(a, count, WRITES) : count);
}

static void error_round(struct side *a)
{
	int count = post_burst(a, 0, WRITES);
	if (draw(&seed, 2))
		set_state(a, IBV_QPS_ERR);
	else
		break_qp(a, count++);
	count = post_burst(a, count, WRITES);
	bool failed = false;
	for (int id = 0; id < count; id++) {
		struct ibv_wc wc = NEXT(a->send_cq);
		EQUAL(wc.wr_id, id);
		CHECK(wc.status || !failed);
		failed = wc.status;
	}
	CHECK(failed);
	reset_both(a);
	connect_sides(a, a->peer);
	plain_round(a);
}

/* The peer answers nothing, so the reset finds the requests in the ring. */
static void reset_round(struct side *a)
{
	struct ibv_wc wc;
	set_state(a->peer, IBV_QPS_RESET);
	post_burst(a, 0, WRITES);
	reset_both(a);
	while (poll_some(a->send_cq, 1, &wc))
		EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);
	connect_sides(a, a->peer);
	plain_round(a);
}

static void stress(void (*round)(struct side *), int rounds, struct shape shape)
{
	shape.depth = 3 * LONGEST_BURST;
	struct side *a = make_side(shape);
	connect_sides(a, make_side(shape));
	for (int i = 0; i < rounds; i++) {
		note("round %d", i);
		round(a);
	}
	CHECK(stays_empty(a->send_cq));
}

#define STRESS(name, rounds, shape_, ...)                            \
	CASE(name, __VA_ARGS__)                                      \
	{                                                            \
		stress(name##_round, rounds, shape_);                \
	}                                                            \
	CASE(name##_at_length, .slow = true, __VA_ARGS__)            \
	{                                                            \
		stress(name##_round, 20 * (rounds), shape_);         \
	}
#define UNTIMED(...) ((struct shape){ .timeout = NONE, __VA_ARGS__ })

STRESS(plain, 150, UNTIMED(), .on = BOTH, .vary = EX | UC | UD)
STRESS(fenced, 150, UNTIMED(), .on = BOTH)
STRESS(reading, 150, UNTIMED(.rd_atomic = 1), .on = BOTH)
STRESS(bulky, 15, UNTIMED(), .on = BOTH)
STRESS(rnr, 50, UNTIMED(), .on = RXE)
STRESS(retry, 20, (struct shape){ .timeout = 13 }, .on = RXE)
STRESS(drained, 50, UNTIMED(), .on = RXE, .stock_fails = RXE)
STRESS(error, 50, UNTIMED(), .on = RXE, .vary = EX)
STRESS(reset, 50, UNTIMED(), .on = RXE)
