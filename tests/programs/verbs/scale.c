/* Many threads, many objects, many cycles and the deepest rings. */
#include "harness/probes.h"
#include "harness/work.h"

#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 8, QPS = 3, SLOTS = 64 };

struct message {
	uint64_t serial, check;
};

static struct {
	struct side *senders[QPS];
	struct ibv_cq *send_cq, *recv_cq;
	struct message inbox[SLOTS];
	uint32_t inbox_key;
	atomic_bool slot_taken[SLOTS];
	long total;
	atomic_long next_serial, sends_in_flight, completions;
	atomic_uchar *times_sent, *times_received;
} traffic;

static uint64_t check_of(uint64_t serial)
{
	return ~serial * 0x9e3779b97f4a7c15;
}

static bool send_message(int slot)
{
	if (atomic_exchange(&traffic.slot_taken[slot], true))
		return false;
	long serial = traffic.sends_in_flight++ < SLOTS ? traffic.next_serial++ : traffic.total;
	if (serial >= traffic.total) {
		traffic.sends_in_flight--;
		traffic.slot_taken[slot] = false;
		return false;
	}
	struct side *s = traffic.senders[serial % QPS];
	struct message message = { serial, check_of(serial) };
	struct ibv_sge room = { (uintptr_t)&traffic.inbox[slot], sizeof message, traffic.inbox_key };
	struct ibv_sge sge = { (uintptr_t)&message, sizeof message, 0 };
	struct ibv_send_wr wr = request(s, IBV_WR_SEND, serial, &sge, 1);
	wr.send_flags |= IBV_SEND_INLINE;
	OK(receive_list(s->peer, slot, &room, 1));
	OK(post_one(s, wr));
	return true;
}

static int take_completions(void)
{
	struct ibv_wc wc[8];
	int sends = poll_some(traffic.send_cq, LENGTH(wc), wc);
	for (int i = 0; i < sends; i++) {
		OK(wc[i].status);
		OK(traffic.times_sent[wc[i].wr_id]++);
		traffic.sends_in_flight--;
	}
	int receives = poll_some(traffic.recv_cq, LENGTH(wc), wc);
	for (int i = 0; i < receives; i++) {
		struct message message = traffic.inbox[wc[i].wr_id];
		CHECK(!wc[i].status && wc[i].byte_len == sizeof message);
		EQUAL(message.check, check_of(message.serial));
		EQUAL(wc[i].qp_num, traffic.senders[message.serial % QPS]->peer->qp->qp_num);
		OK(traffic.times_received[message.serial]++);
		traffic.slot_taken[wc[i].wr_id] = false;
	}
	traffic.completions += sends + receives;
	return sends + receives;
}

static void *work(void *number)
{
	uint64_t seed = (uintptr_t)number;
	long seen = 0;
	for (int idle = 0; traffic.completions < 2 * traffic.total; idle++) {
		int progress = 0;
		for (int i = 0; i < 4; i++)
			progress += send_message(draw(&seed, SLOTS));
		if (take_completions() + progress)
			continue;
		if (traffic.completions != seen)
			idle = 20;
		seen = traffic.completions;
		CHECK(wait_longer(idle));
	}
	return NULL;
}

/* Every thread posts to every QP and polls both CQs. */
static void move_messages(long total)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_srq *srq = NULL;
	traffic.total = total;
	traffic.times_sent = MADE(calloc(total, 1));
	traffic.times_received = MADE(calloc(total, 1));
	traffic.send_cq = make_cq(pd->context, SLOTS);
	traffic.recv_cq = make_cq(pd->context, SLOTS);
	traffic.inbox_key = MADE(ibv_reg_mr(pd, traffic.inbox, sizeof traffic.inbox, ALL_ACCESS))->lkey;
	for (int i = 0; i < QPS; i++) {
		traffic.senders[i] = SIDE(.pd = pd, .cq = traffic.send_cq, .depth = SLOTS);
		struct side *b = SIDE(.pd = pd, .cq = traffic.recv_cq, .depth = SLOTS, .srq = srq);
		srq = b->srq;
		connect_sides(traffic.senders[i], b);
	}
	pthread_t threads[THREADS];
	for (uintptr_t i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, work, (void *)i));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	CHECK(!memchr(traffic.times_sent, 0, total) && !memchr(traffic.times_received, 0, total));
	CHECK(stays_empty(traffic.send_cq) && stays_empty(traffic.recv_cq));
}

CASE(eight_threads, .on = BOTH, .vary = EX | SRQ)
{
	move_messages(4000);
}

CASE(eight_threads_a_million_messages, .on = BOTH, .vary = EX, .slow = true)
{
	run.srq = run.ex;
	move_messages(1000000);
}

static long anonymous_kib(void)
{
	char line[200];
	long kib = -1;
	FILE *file = MADE(fopen("/proc/self/smaps_rollup", "r"));
	while (fgets(line, sizeof line, file))
		sscanf(line, "Anonymous: %ld", &kib);
	fclose(file);
	CHECK(kib > 0);
	return kib;
}

static void cycle(struct ibv_context *context, struct ibv_cq *lasting_cq, int number)
{
	run.ex = number & 1 && !(run.stock && run.siw);
	run.srq = number & 2;
	run.type = number & 4 && !run.siw ? IBV_QPT_UD : IBV_QPT_RC;
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	struct side *s = SIDE(.pd = pd, .cq = number & 8 ? lasting_cq : NULL, .one_cq = true,
			      .channel = true, .bytes = 4096, .depth = 2);
	if (run.siw)
		step_to(s, IBV_QPS_INIT, 0);
	else
		connect_to(s, s->qp->qp_num);
	RECEIVE(s, 1, 0, 100);
	destroy_side(s);
	OK(ibv_dealloc_pd(pd));
	if (number % 16 == 0)
		OK(ibv_close_device(MADE(ibv_open_device(context->device))));
}

static void check_cycles_are_flat(int count)
{
	struct ibv_context *context = open_device();
	struct ibv_cq *lasting_cq = make_cq(context, 16);
	for (int i = 0; i < 16; i++)
		cycle(context, lasting_cq, i);
	struct footprint before = footprint(context);
	long memory = anonymous_kib();
	for (int i = 0; i < count; i++)
		cycle(context, lasting_cq, i);
	SAME_FOOTPRINT(context, before);
	CHECK(anonymous_kib() - memory < 100);
}

CASE(some_cycles, .on = BOTH)
{
	check_cycles_are_flat(64);
}

CASE(ten_thousand_cycles, .on = BOTH, .slow = true)
{
	check_cycles_are_flat(10000);
}

static void check_many_qps(int count)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_cq *cq = make_cq(pd->context, count);
	struct side **sides = MADE(calloc(count, sizeof *sides));
	for (int i = 0; i < count; i++) {
		sides[i] = SIDE(.pd = pd, .cq = cq, .depth = 2, .bytes = 4096);
		if (i % 2)
			connect_sides(sides[i - 1], sides[i]);
	}
	for (int i = 1; i < count; i += 2)
		RECEIVE(sides[i], i, 0, 100);
	for (int i = 0; i < count; i += 2) {
		fill(sides[i]->buffer, 100, i + 1);
		POST(sides[i], IBV_WR_SEND, i, 0, 100);
	}
	for (int i = 0; i < count; i++) {
		struct ibv_wc wc = NEXT(cq);
		struct side *s = MADE(sides[wc.wr_id]);
		CHECK(!wc.status && wc.qp_num == s->qp->qp_num);
		CHECK(filled(s->buffer, 100, wc.wr_id | 1));
		s->buffer[0] = 0;
	}
	for (int i = 0; i < count; i++)
		destroy_side(sides[i]);
	OK(ibv_destroy_cq(cq));
}

CASE(a_hundred_qps, .on = BOTH, .stock_fails = SIW)
{
	check_many_qps(100);
}

CASE(a_thousand_qps, .on = BOTH, .slow = true)
{
	check_many_qps(1000);
}

CASE(deepest_cq_of_the_kernel, .on = RXE, .vary = EX)
{
	enum { PER_QP = 8191 };
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	int depth = 32767;
	struct ibv_cq *cq = make_cq(pd->context, depth);
	for (int id = 0; id < depth;) {
		struct side *s = SIDE(.pd = pd, .cq = cq, .depth = PER_QP, .sge = 1, .max_inline = NONE);
		step_to(s, IBV_QPS_INIT, 0);
		for (int i = 0; i < PER_QP && id < depth; i++)
			RECEIVE(s, id++, 0, 8);
		set_state(s, IBV_QPS_ERR);
		usleep(20000);
	}
	/* The kernel may flush the QPs side by side. */
	uint8_t *times_seen = MADE(calloc((unsigned)depth, 1));
	for (int i = 0; i < depth; i++) {
		struct ibv_wc wc = NEXT(cq);
		CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && !times_seen[wc.wr_id]++);
	}
	CHECK(stays_empty(cq));
}

/* Fills the deepest receive queue, and moves a message through each of its entries. */
CASE(deepest_queues, .on = BOTH, .vary = SRQ, .slow = true)
{
	struct ibv_device_attr limits = device_limits(open_device());
	int depth = run.srq ? limits.max_srq_wr : limits.max_qp_wr;
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_srq *srq = NULL;
	if (run.srq)
		srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { depth, 1, 0 } }));
	struct side *b = SIDE(.pd = pd, .srq = srq, .depth = srq ? 1 : depth, .cqe = 1024, .sge = 1,
			      .max_inline = NONE);
	run.srq = false;
	struct side *a = SIDE(.cqe = 1024, .depth = 512);
	connect_sides(a, b);
	for (int id = 0; id < depth; id++)
		RECEIVE(b, id, 0, 8);
	for (int first = 0; first < depth; first += 512) {
		int end = first + 512 < depth ? first + 512 : depth;
		for (int id = first; id < end; id++)
			POST(a, IBV_WR_SEND, id, 0, 8);
		for (int id = first; id < end; id++) {
			SENT(a, id);
			RECEIVED(b, id);
		}
	}
	EXCHANGE(a);
	EXCHANGE(b);
}

/* SQD holds the sends back until the queue is full. */
CASE(deepest_send_queue, .on = RXE, .min_linux = LINUX(6, 1), .slow = true)
{
	enum { SIGNAL_EVERY = 1024, WORDS = 4096 };
	struct side *a = SIDE(.depth = device_limits(open_device()).max_qp_wr, .cqe = 4096, .sge = 1, .max_inline = NONE);
	connect_sides(a, SIDE());
	int depth = a->cap.max_send_wr;
	fill(a->buffer, 8 * WORDS, 1);
	set_state(a, IBV_QPS_SQD);
	for (int id = 0; id <= depth; id++) {
		struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, id, ONE(a, id % WORDS * 8, 8), 1);
		wr.wr.rdma.remote_addr += id % WORDS * 8;
		if (id % SIGNAL_EVERY && id != depth - 1)
			wr.send_flags = 0;
		EQUAL(post_one(a, wr), id < depth ? 0 : ENOMEM);
	}
	set_state(a, IBV_QPS_RTS);
	for (int id = 0; id < depth - 1; id += SIGNAL_EVERY)
		SENT(a, id);
	SENT(a, depth - 1);
	CHECK(filled(a->peer->buffer, 8 * WORDS, 1));
	EXCHANGE(a);
}
