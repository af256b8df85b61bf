/* Where the direct device follows cards, and rxe does not. Windows are in windows.c. */
#include "device.h"

#include <pthread.h>
#include <sys/mman.h>

enum absence { GONE, IN_RESET, IN_INIT, IN_ERR, OTHER_PSN, ABSENCES };

DIRECT_CASE(an_absent_peer_uses_up_seven_retries, .vary = EX)
{
	for (enum absence absence = 0; absence < ABSENCES; absence++)
		for (int used_before = 0; used_before < 2; used_before++) {
			note("absence %d, used before %d", absence, used_before);
			PAIR(.timeout = 8, .retry_cnt = 7);
			if (used_before)
				EXCHANGE(a);
			struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, 8), 1);
			if (absence == GONE)
				OK(ibv_destroy_qp(b->qp));
			else
				set_state(b, absence == IN_ERR ? IBV_QPS_ERR : IBV_QPS_RESET);
			if (absence == IN_INIT || absence == OTHER_PSN)
				step_to(b, IBV_QPS_INIT, 0);
			if (absence == OTHER_PSN) {
				struct ibv_qp_attr attr;
				int mask = transition(b, IBV_QPS_RTR, a->qp->qp_num, &attr);
				attr.rq_psn = 1000;
				OK(ibv_modify_qp(b->qp, &attr, mask));
			}
			OK(post_one(a, wr));
			EXPECT(a->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
		}
}

DIRECT_CASE(waiting_for_a_receive_uses_up_no_retry, .vary = SRQ)
{
	PAIR(.timeout = 1, .retry_cnt = NONE);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	usleep(100000);
	CHECK(stays_empty(a->send_cq));
	RECEIVE(b, 2, 0, 8);
	SENT(a, 1);
	RECEIVED(b, 2);
}

DIRECT_CASE(a_refused_access_is_an_event_at_the_responder, .vary = EX)
{
	PAIR();
	check_remote_write(a, b->mr->rkey ^ 1, (uintptr_t)b->buffer, b->buffer, false);
	CHECK(await_event(b->context, IBV_EVENT_QP_ACCESS_ERR).element.qp == b->qp);
	EQUAL(query_state(b), IBV_QPS_ERR);
}

DIRECT_CASE(a_shared_receive_is_of_its_srqs_pd, .with = SRQ)
{
	struct side *owner = SIDE(), *a = SIDE();
	struct side *b = SIDE(.pd = MADE(ibv_alloc_pd(owner->context)), .srq = owner->srq);
	connect_sides(a, b);
	RECEIVE(owner, 1, 0, 100);
	RECEIVE(b, 2, 0, 100);
	fill(a->buffer, 100, 7);
	POST(a, IBV_WR_SEND, 1, 0, 100);
	POST(a, IBV_WR_SEND, 2, 0, 100);
	RECEIVED(b, 1);
	CHECK(filled(owner->buffer, 100, 7));
	EXPECT(b->recv_cq, 2, IBV_WC_LOC_PROT_ERR);
}

DIRECT_CASE(a_zero_based_region)
{
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, b->buffer + 4096, 4096, ALL_ACCESS | IBV_ACCESS_ZERO_BASED));
	check_remote_write(a, mr->rkey, 16, b->buffer + 4096 + 16, true);
	check_remote_write(a, mr->rkey, (uintptr_t)b->buffer + 8192, b->buffer + 8192, false);
}

DIRECT_CASE(a_send_completes_before_its_reply, .vary = EX | SRQ)
{
	bool child = split();
	struct side *s = meet(SIDE(.one_cq = true));
	RECEIVE(s, 2, 4096, 4096);
	meet_up();
	for (int i = 0; i < 5000; i++) {
		struct ibv_send_wr wr = request(s, IBV_WR_SEND, 1, ONE(s, 0, i % 2 ? 8 : 4096), 1);
		if (child) {
			RECEIVED(s, 2);
			RECEIVE(s, 2, 4096, 4096);
		}
		OK(post_one(s, wr));
		SENT(s, 1);
		if (!child) {
			RECEIVED(s, 2);
			RECEIVE(s, 2, 4096, 4096);
		}
	}
	if (!child)
		await_exit();
}

/* A stream between two such files is the device's own to copy. */
DIRECT_CASE(shared_mappings_of_files, .vary = EX)
{
	enum { COUNT = 64, BYTES = 20000 };
	PAIR(.depth = COUNT, .bytes = COUNT * BYTES);
	int files[2];
	for (int i = 0; i < 2; i++) {
		struct side *s = i ? b : a;
		files[i] = i ? memfd_create("buffer", 0) : fileno(MADE(tmpfile()));
		OK(ftruncate(files[i], COUNT * BYTES));
		CHECK(mmap(s->buffer, COUNT * BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, files[i], 0) == s->buffer);
		s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, COUNT * BYTES, ALL_ACCESS));
	}
	for (int round = 0; round < 20; round++) {
		enum ibv_wr_opcode opcode = round % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
		fill((round % 2 ? b : a)->buffer, COUNT * BYTES, round);
		for (int i = 0; i < COUNT; i++) {
			struct ibv_send_wr wr = request(a, opcode, i, ONE(a, i * BYTES, BYTES), 1);
			wr.wr.rdma.remote_addr += i * BYTES;
			OK(post_one(a, wr));
		}
		for (int i = 0; i < COUNT; i++)
			SENT(a, i);
		CHECK(filled((round % 2 ? a : b)->buffer, COUNT * BYTES, round));
	}

	/* A file that shrinks fails the requests, and nothing else. */
	OK(ftruncate(files[1], 0));
	struct ibv_send_wr wrs[COUNT], *bad;
	struct ibv_sge all = SGE(a, 0, COUNT * BYTES);
	for (int i = 0; i < COUNT; i++)
		wrs[i] = request(a, IBV_WR_RDMA_WRITE, i, &all, 1);
	CHAIN(wrs, COUNT);
	OK(try_post(a, wrs, &bad));
	EXPECT(a->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	struct side *c = SIDE(), *d = SIDE();
	connect_sides(c, d);
	EXCHANGE(c);
}

/* Short sends travel in their CQEs, and later requests for the same bytes must not overtake them. */
DIRECT_CASE(requests_for_the_same_bytes_keep_their_order, .vary = EX | SRQ)
{
	static const enum ibv_wr_opcode later[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND,
						    IBV_WR_ATOMIC_FETCH_AND_ADD };
	PAIR();
	for (int i = 0; i < LENGTH(later); i++) {
		note("opcode %d", later[i]);
		bool fetches = i % 2;
		fill(a->buffer, 64, 10 + i);
		fill(a->buffer + 4096, 1000, 20 + i);
		RECEIVE(b, 1, 0, 1000);
		if (later[i] == IBV_WR_SEND)
			RECEIVE(b, 2, 0, 1000);
		POST(a, IBV_WR_SEND, 1, 0, 64);
		struct ibv_send_wr wr = request(a, later[i], 2, ONE(a, 4096, fetches ? 8 : 1000), 1);
		if (later[i] == IBV_WR_ATOMIC_FETCH_AND_ADD)
			wr.wr.atomic.compare_add = 0;
		OK(post_one(a, wr));
		SENT(a, 1);
		SENT(a, 2);
		RECEIVED(b, 1);
		if (later[i] == IBV_WR_SEND)
			RECEIVED(b, 2);
		CHECK(fetches ? filled(a->buffer + 4096, 8, 10 + i) : filled(b->buffer, 1000, 20 + i));
	}
}

/* Adds 1 to each of a few words of the peer's, many times, and gives the sum of the old values. */
enum { WORDS = 20, ADDS = 500, ADDERS = 4 };
static long add_many(struct side *s)
{
	long sum = 0;
	for (int round = 0; round < ADDS; round++) {
		for (int i = 0; i < WORDS; i++) {
			struct ibv_send_wr wr = request(s, IBV_WR_ATOMIC_FETCH_AND_ADD, i, ONE(s, 8 * i, 8), 1);
			wr.wr.atomic.remote_addr += 8 * i;
			wr.wr.atomic.compare_add = 1;
			OK(post_one(s, wr));
		}
		for (int i = 0; i < WORDS; i++) {
			SENT(s, i);
			sum += ((long *)s->buffer)[i];
		}
	}
	return sum;
}

static void *add_on_a_thread(void *side)
{
	return (void *)add_many(side);
}

/* Each way of reaching the words has its own executor, or its own lock. */
DIRECT_CASE(atomics_from_many_qps_lose_nothing)
{
	for (int way = 0; way < 3; way++) {
		note("way %d", way);
		bool child = split(), two_contexts = way == 1, shared = way == 2;
		struct side *sides[ADDERS], peers[ADDERS];
		struct ibv_mr regions[ADDERS];
		for (int i = 0; i < ADDERS; i++) {
			bool own_context = child || !i || (two_contexts && i == 1);
			struct side *s = sides[i] = SIDE(.depth = WORDS, .pd = own_context ? NULL : sides[0]->pd);
			if (!child && !i && shared)
				share_buffer(s);
			if (!child && i) {
				s->buffer = sides[0]->buffer;
				s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, 4096, ALL_ACCESS));
			}
			/* `meet` remembers only the last peer. */
			peers[i] = *meet(s)->peer;
			regions[i] = *peers[i].mr;
			peers[i].mr = &regions[i];
			s->peer = &peers[i];
		}
		if (child) {
			pthread_t threads[ADDERS];
			long sum = 0, part;
			for (int i = 0; i < ADDERS; i++)
				OK(pthread_create(&threads[i], NULL, add_on_a_thread, sides[i]));
			for (int i = 0; i < ADDERS; sum += part, i++)
				OK(pthread_join(threads[i], (void **)&part));
			EQUAL(sum, WORDS * (ADDERS * ADDS * (ADDERS * ADDS - 1L) / 2));
			exit(0);
		}
		await_exit();
		for (int i = 0; i < WORDS; i++)
			EQUAL(((long *)sides[0]->buffer)[i], ADDERS * ADDS);
		struct ibv_context *first = sides[0]->context, *second = sides[1]->context;
		OK(ibv_close_device(first));
		if (two_contexts)
			OK(ibv_close_device(second));
	}
}

DIRECT_CASE(a_cq_fills_without_a_poll, .vary = EX)
{
	enum { COUNT = 20000 };
	PAIR(.depth = COUNT, .cqe = COUNT);
	for (int i = 0; i < COUNT; i++) {
		RECEIVE(b, i, i % 8192 * 8, 8);
		POST(a, IBV_WR_SEND, i, 0, 8);
	}
	for (int i = 0; i < COUNT; i++)
		SENT(a, i);
	for (int i = 0; i < COUNT; i++)
		RECEIVED(b, i);
}

/* The sender's polls keep trying, while only the device can deliver to a receiver that does not poll. */
DIRECT_CASE(a_polling_sender_outruns_its_receiver, .vary = EX)
{
	enum { COUNT = 1000 };
	PAIR(.depth = COUNT, .cqe = COUNT);
	struct ibv_wc wc;
	for (int round = 0; round < 100; round++) {
		for (int i = 0; i < COUNT; i++)
			RECEIVE(b, i, i * 8, 8);
		for (int i = 0; i < COUNT; i++)
			POST(a, IBV_WR_SEND, i, 0, 8);
		for (int done = 0; done < COUNT;)
			done += poll_some(a->send_cq, 1, &wc);
		for (int i = 0; i < COUNT; i++)
			RECEIVED(b, i);
	}
}
