/* Requests that have to be sent again still complete. */
#include "harness/clock.h"
#include "harness/work.h"

#include <pthread.h>
#include <semaphore.h>
#include <sys/stat.h>

static void post_fenced(struct side *a, enum ibv_wr_opcode opcode, uint64_t id, int offset)
{
	struct ibv_send_wr wr = request(a, opcode, id, ONE(a, offset, 8), 1);
	wr.send_flags |= IBV_SEND_FENCE;
	OK(post_one(a, wr));
}

CASE(fenced_send_then_read, .on = RXE, .vary = EX, SENDS_CAN_WAIT, .stock_fails = RXE)
{
	PAIR(.channel = true, .rnr_timer = 14);
	OK(ibv_req_notify_cq(a->send_cq, 0));
	post_fenced(a, IBV_WR_SEND, 1, 0);
	POST(a, IBV_WR_RDMA_READ, 2, 100, 8);
	usleep(30000);
	RECEIVE(b, 1, 0, 100);
	CHECK(readable(a->channel->fd, patience()));
	SENT(a, 1);
	SENT(a, 2);
}

CASE(read_then_fenced_send_then_read, .on = RXE, .vary = EX, SENDS_CAN_WAIT, .stock_fails = RXE)
{
	PAIR(.rnr_timer = 14);
	for (int round = 1; round <= 8; round++) {
		enum ibv_wr_opcode last = round % 2 ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD;
		fill(b->buffer, 30000, round);
		struct ibv_send_wr *bad, wrs[] = {
			request(a, IBV_WR_RDMA_READ, 0, ONE(a, 0, 30000), 1),
			request(a, IBV_WR_SEND, 1, ONE(a, 0, 30000), 1),
			request(a, last, 2, ONE(a, 40000, 8), 1),
		};
		wrs[1].send_flags |= IBV_SEND_FENCE;
		CHAIN(wrs, 3);
		OK(try_post(a, wrs, &bad));
		usleep(20000);
		RECEIVE(b, 1, 30000, 30000);
		for (int id = 0; id < 3; id++)
			SENT(a, id);
		RECEIVED(b, 1);
		CHECK(filled(b->buffer + 30000, 30000, round));
	}
}

/* Nothing is called until the last request has completed, so no call can lift the fence. */
CASE(fence_is_lifted_while_the_program_sleeps, .on = RXE, .vary = EX, SENDS_CAN_WAIT, .stock_fails = RXE)
{
	PAIR(.channel = true, .rnr_timer = 14);
	for (int round = 0; round < 4; round++) {
		struct ibv_send_wr *bad, wrs[] = {
			request(a, IBV_WR_SEND, 0, ONE(a, 0, 8), 1),
			request(a, IBV_WR_RDMA_READ, 1, ONE(a, 0, 8), 1),
			request(a, IBV_WR_SEND, 2, ONE(a, 0, 8), 1),
			request(a, IBV_WR_RDMA_READ, 3, ONE(a, 100, 8), 1),
		};
		wrs[0].send_flags = wrs[1].send_flags = 0;
		wrs[2].send_flags = IBV_SEND_FENCE;
		OK(ibv_req_notify_cq(a->send_cq, 0));
		if (round % 2) {
			for (int i = 0; i < LENGTH(wrs); i++)
				OK(post_one(a, wrs[i]));
		} else {
			CHAIN(wrs, LENGTH(wrs));
			OK(try_post(a, wrs, &bad));
		}
		for (int id = 0; id < 2; id++) {
			usleep(30000);
			RECEIVE(b, id, 1000, 100);
			RECEIVED(b, id);
		}
		CHECK(readable(a->channel->fd, patience()));
		struct ibv_cq *cq;
		OK(ibv_get_cq_event(a->channel, &cq, &(void *){ 0 }));
		ibv_ack_cq_events(cq, 1);
		SENT(a, 3);
	}
}

static int thread_count(void)
{
	struct stat tasks;
	OK(stat("/proc/self/task", &tasks));
	return tasks.st_nlink - 2;
}

CASE(a_thread_runs_only_while_a_read_is_behind_a_fence, .on = RXE, .vary = EX, .kernel_path = true)
{
	PAIR();
	set_state(b, IBV_QPS_RESET);
	POST(a, IBV_WR_RDMA_READ, 1, 0, 8);
	post_fenced(a, IBV_WR_SEND, 2, 0);
	EQUAL(thread_count(), 1);
	POST(a, IBV_WR_RDMA_READ, 3, 0, 8);
	EQUAL(thread_count(), 2);
	destroy_side(a);
	EVENTUALLY(thread_count() == 1);
}

/* The second read holds the credit that its own fence waits for. */
CASE(fenced_read_behind_a_send, .on = RXE, .vary = EX, SENDS_CAN_WAIT, .stock_fails = RXE)
{
	PAIR(.rnr_timer = 14);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	post_fenced(a, IBV_WR_RDMA_READ, 2, 100);
	usleep(30000);
	RECEIVE(b, 1, 0, 100);
	SENT(a, 1);
	SENT(a, 2);
}

/* Threads that take every processor from the kernel's workers as a message arrives. */
static int hogs;
static sem_t arrived;

static void outrank(int priority)
{
	OK(pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){ priority }));
}

static void *hog(void *unused)
{
	outrank(1);
	while (!sem_wait(&arrived))
		for (uint64_t end = nanoseconds(CLOCK_MONOTONIC) + 6000000; nanoseconds(CLOCK_MONOTONIC) < end;)
			;
	return unused;
}

static void *receive_and_disconnect(void *side)
{
	struct side *b = side;
	struct ibv_cq *cq;
	void *unused;
	if (hogs)
		outrank(2);
	OK(ibv_get_cq_event(b->channel, &cq, &unused));
	for (int i = 0; i < hogs; i++)
		OK(sem_post(&arrived));
	RECEIVED(b, 1);
	static int round;
	if (round++ % 4 < 3) {
		set_state(b, round % 4 == 1 ? IBV_QPS_RESET : IBV_QPS_ERR);
	} else {
		OK(ibv_destroy_qp(b->qp));
		struct ibv_qp_init_attr_ex wanted = qp_request(b);
		b->qp = MADE(ibv_create_qp_ex(b->context, &wanted));
	}
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

/* Gives the number of rounds whose send was not acknowledged. */
static int lost_acknowledgements(int rounds)
{
	PAIR(.channel = true, .retry_cnt = 2, .timeout = 16);
	int lost = 0;
	for (int round = 0; round < rounds; round++) {
		pthread_t receiver;
		RECEIVE(b, 1, 0, 100);
		OK(ibv_req_notify_cq(b->recv_cq, 0));
		OK(pthread_create(&receiver, NULL, receive_and_disconnect, b));
		/* Long enough for the waits of one round to be allowed again. */
		usleep(hogs ? 200000 : 20000);
		POST(a, IBV_WR_SEND, 1, 0, 8);
		OK(pthread_join(receiver, NULL));
		lost += NEXT(a->send_cq).status != IBV_WC_SUCCESS;
		set_state(a, IBV_QPS_RESET);
		set_state(b, IBV_QPS_RESET);
		connect_sides(a, b);
	}
	return lost;
}

CASE(receiver_disconnects_at_once, .on = RXE)
{
	EQUAL(lost_acknowledgements(30), 0);
}

CASE(receiver_disconnects_at_once_at_length, .on = RXE, .slow = true)
{
	EQUAL(lost_acknowledgements(500), 0);
}

CASE(receiver_disconnects_while_the_responder_is_held_up, .on = RXE, .kernel_path = true)
{
	pthread_t thread;
	OK(sem_init(&arrived, 0, 0));
	for (; hogs < sysconf(_SC_NPROCESSORS_ONLN); hogs++)
		OK(pthread_create(&thread, NULL, hog, NULL));
	EQUAL(lost_acknowledgements(20), 0);
}

/* MPICH's ranks end this way over UCX, and the slower one finds its peer gone. */
CASE(an_empty_write_finds_that_the_peer_is_gone, .on = RXE, .vary = EX, SENDS_CAN_WAIT)
{
	PAIR(.timeout = 14);
	OK(post_one(a, request(a, IBV_WR_RDMA_WRITE, 1, NULL, 0)));
	SENT(a, 1);
	set_state(b, IBV_QPS_ERR);
	OK(post_one(a, request(a, IBV_WR_RDMA_WRITE, 2, NULL, 0)));
	POST(a, IBV_WR_SEND, 3, 0, 8);
	EXPECT(a->send_cq, 2, IBV_WC_RETRY_EXC_ERR);
	EXPECT(a->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
}

CASE(an_empty_write_waits_behind_a_send_with_no_receive, .on = RXE, SENDS_CAN_WAIT, .slow = true)
{
	struct ibv_wc wc;
	PAIR(.timeout = 14, .rnr_timer = 24);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	OK(post_one(a, request(a, IBV_WR_RDMA_WRITE, 2, NULL, 0)));
	for (int tenths = 0; tenths < 70; tenths++, usleep(100000))
		EQUAL(poll_some(a->send_cq, 1, &wc), 0);
	RECEIVE(b, 1, 0, 100);
	SENT(a, 1);
	SENT(a, 2);
}
