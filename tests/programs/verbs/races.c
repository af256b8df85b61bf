/* One thread's verbs against another's. */
#include "harness/work.h"

#include <pthread.h>
#include <stdatomic.h>

static atomic_bool stop, about_to_fail;

static void *post_while_cancelled(void *side)
{
	struct side *a = side;
	OK(pthread_cancel(pthread_self()));
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, 8), 1), *bad;
	wr.send_flags = 0;
	try_post(a, &wr, &bad);
	pthread_testcancel();
	return NULL;
}

/* A thread that died in its doorbell would leave a lock held, or a request that nobody rings for. */
CASE(poster_is_cancelled, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	PAIR(.timeout = NONE);
	pthread_t poster;
	void *result;
	OK(pthread_create(&poster, NULL, post_while_cancelled, a));
	OK(pthread_join(poster, &result));
	CHECK(result == PTHREAD_CANCELED);
	EXCHANGE(a);
}

static void *fail_soon(void *side)
{
	static uint64_t seed;
	struct side *b = side;
	about_to_fail = true;
	if (draw(&seed, 2)) {
		set_state(b, IBV_QPS_ERR);
		return NULL;
	}
	break_qp(b, 1);
	return b;
}

CASE(receives_posted_as_the_qp_fails, .on = BOTH, .vary = EX)
{
	enum { COUNT = 200 };
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	for (int round = 0; round < 30; round++) {
		note("round %d", round);
		PAIR(.pd = pd, .depth = COUNT, .one_cq = round % 2);
		pthread_t breaker;
		about_to_fail = false;
		OK(pthread_create(&breaker, NULL, fail_soon, b));
		while (!about_to_fail)
			sched_yield();
		for (int id = 0; id < COUNT; id++) {
			RECEIVE(b, 100 + id, 0, 100);
			for (volatile int spins = 20 * round; spins; spins--)
				;
		}
		void *sent;
		OK(pthread_join(breaker, &sent));
		/* On Linux 6.1 this completion may be all that tells of a siw QP's failure. */
		if (sent && run.siw && b->send_cq != b->recv_cq)
			CHECK(NEXT(b->send_cq).status);
		for (uint64_t id = 100; id < 100 + COUNT;) {
			struct ibv_wc wc = NEXT(b->recv_cq);
			CHECK(wc.status);
			if (wc.wr_id != 1)
				EQUAL(wc.wr_id, id++);
		}
		destroy_side(a);
		destroy_side(b);
	}
}

static void *come_and_go(void *side)
{
	struct side *resident = side;
	while (!stop) {
		struct side *s = SIDE(.pd = resident->pd, .cq = resident->recv_cq, .bytes = 4096);
		step_to(s, IBV_QPS_INIT, 0);
		for (int i = 0; i < 5; i++)
			RECEIVE(s, -1, 0, 100);
		set_state(s, IBV_QPS_ERR);
		destroy_side(s);
	}
	return NULL;
}

/* Each purge moves the resident's entries while the kernel adds more. */
CASE(qps_come_and_go_on_a_busy_cq, .on = BOTH, .vary = EX)
{
	enum { WINDOW = 12 };
	PAIR(.cqe = run.stock ? 30000 : 64);
	pthread_t visitor;
	OK(pthread_create(&visitor, NULL, come_and_go, b));
	for (int first = 0; first < 3000; first += WINDOW) {
		for (int id = first; id < first + WINDOW; id++) {
			RECEIVE(b, id, 0, 100);
			POST(a, IBV_WR_SEND, id, 0, id % 100);
		}
		for (int id = first; id < first + WINDOW; id++) {
			struct ibv_wc wc;
			do
				wc = NEXT(b->recv_cq);
			while (wc.wr_id == -1ull);
			CHECK(wc.wr_id == (uint64_t)id && !wc.status && wc.qp_num == b->qp->qp_num);
			EQUAL(wc.byte_len, id % 100);
			SENT(a, id);
		}
	}
	stop = true;
	OK(pthread_join(visitor, NULL));
}
