/* A CQ larger than the kernel's loses nothing, however late it is polled. */
#include "harness/probes.h"
#include "harness/work.h"

#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>

enum { KERNELS = 32767, LARGE = 262144, LARGEST = 4194303 };

/* Linux 5.10 has no queue of more than 16,384 entries. */
#define DEEP_QUEUES .min_linux = LINUX(6, 1)

struct large {
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
};

static struct large make_large(int cqe)
{
	struct side *s = SIDE(.cqe = cqe, .one_cq = true, .channel = true);
	CHECK(s->send_cq->cqe >= cqe);
	OK(ibv_destroy_qp(s->qp));
	return (struct large){ s->pd, s->channel, s->send_cq };
}

#define MEMBER(large, ...) \
	SIDE(.pd = (large).pd, .cq = (large).cq, .sge = 1, .max_inline = NONE, .bytes = 4096, __VA_ARGS__)

/* A QP in INIT. Its receives are numbered from `queue << 32`. */
static struct side *loaded_member(struct large large, uint64_t queue, int receives)
{
	struct side *s = MEMBER(large, .depth = receives);
	step_to(s, IBV_QPS_INIT, 0);
	for (int i = 0; i < receives; i++)
		RECEIVE(s, queue << 32 | i, 0, 8);
	return s;
}

static void expect_in_order(struct ibv_cq *cq, int queues, int each, enum ibv_wc_status status)
{
	int *next = MADE(calloc(queues, sizeof *next));
	for (int left = queues * each, count; left; left -= count) {
		struct ibv_wc wc[100];
		note("%d completions to come", left);
		EVENTUALLY((count = poll_some(cq, LENGTH(wc), wc)));
		for (int i = 0; i < count; i++) {
			EQUAL(wc[i].status, status);
			CHECK(wc[i].wr_id >> 32 < (unsigned)queues);
			EQUAL((uint32_t)wc[i].wr_id, next[wc[i].wr_id >> 32]++);
		}
	}
	CHECK(stays_empty(cq));
	CHECK(!readable(cq->context->async_fd, 0));
	free(next);
}

static long threads(void)
{
	long count = 0;
	char line[200];
	FILE *status = MADE(fopen("/proc/self/status", "r"));
	while (fgets(line, sizeof line, status))
		sscanf(line, "Threads: %ld", &count);
	fclose(status);
	return count;
}

CASE(the_largest_is_reported, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	EQUAL(device_limits(open_device()).max_cqe, LARGEST);
	struct side *a = SIDE(), *b = SIDE(.cqe = LARGEST, .one_cq = true);
	CHECK(b->recv_cq->cqe >= LARGEST);
	connect_sides(a, b);
	EXCHANGE(a);
	EXCHANGE(b);
	destroy_side(b);
}

static long heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();
	return heap.uordblks + heap.hblkhd;
}

CASE(forty_qps_flush_before_the_first_poll, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	long before = heap_bytes();
	struct large large = make_large(LARGEST);
	struct side *sides[40];
	for (int i = 0; i < LENGTH(sides); i++)
		sides[i] = loaded_member(large, i, 1000);
	for (int i = 0; i < LENGTH(sides); i++)
		set_state(sides[i], IBV_QPS_ERR);
	CHECK(heap_bytes() - before < 4 << 20);
	expect_in_order(large.cq, LENGTH(sides), 1000, IBV_WC_WR_FLUSH_ERR);
	CHECK(heap_bytes() - before < 1 << 20);
}

/* Only kernel CQs that can hold all of it could pass this. */
CASE(needs_no_thread, .on = RXE, .kernel_path = true)
{
	struct large large = make_large(LARGE);
	for (int i = 0; i < 40; i++)
		MEMBER(large, .depth = 1000);
	EQUAL(threads(), 1);
}

CASE(one_deep_queue_flushes, .on = RXE, DEEP_QUEUES, .kernel_path = true)
{
	struct large large = make_large(LARGE);
	struct side *s = loaded_member(large, 0, 100000);
	set_state(s, IBV_QPS_ERR);
	expect_in_order(large.cq, 1, 100000, IBV_WC_WR_FLUSH_ERR);
	destroy_side(s);
	EVENTUALLY(threads() == 1);
}

/* The kernel flushes both queues by itself, at the bad request. */
CASE(deep_queues_fail_unseen, .on = RXE, DEEP_QUEUES, .kernel_path = true)
{
	enum { EACH = 40000 };
	struct large large = make_large(LARGE);
	struct side *s = MEMBER(large, .depth = EACH + 1);
	connect_sides(s, SIDE());
	set_state(s, IBV_QPS_SQD);
	break_qp(s, 1ull << 32);
	struct ibv_sge sge = SGE(s, 0, 8);
	for (int first = 0; first < EACH; first += 100) {
		struct ibv_send_wr wrs[100], *bad;
		for (int i = 0; i < 100; i++) {
			wrs[i] = request(s, IBV_WR_SEND, 1ull << 32 | (first + i + 1), &sge, 1);
			RECEIVE(s, first + i, 0, 8);
		}
		CHAIN(wrs, 100);
		OK(try_post(s, wrs, &bad));
	}
	set_state(s, IBV_QPS_RTS);
	usleep(300000);
	int next[2] = { 0 };
	while (next[0] + next[1] <= 2 * EACH) {
		struct ibv_wc wc = NEXT(large.cq);
		CHECK(wc.status != IBV_WC_SUCCESS);
		EQUAL((uint32_t)wc.wr_id, next[wc.wr_id >> 32]++);
	}
}

CASE(a_deep_queue_is_reset, .on = RXE, DEEP_QUEUES, .kernel_path = true)
{
	struct side *s = loaded_member(make_large(LARGE), 7, 40000), *peer = SIDE();
	set_state(s, IBV_QPS_RESET);
	connect_sides(s, peer);
	CHECK(stays_empty(s->recv_cq));
	EXCHANGE(s);
	EXCHANGE(peer);
}

/* rxe frees a queue's slot when its request completes, polled or not. */
CASE(a_short_queue_is_never_polled, .on = RXE, .kernel_path = true)
{
	struct large large = make_large(LARGE);
	struct side *s = MEMBER(large, .depth = 1000);
	step_to(s, IBV_QPS_INIT, 0);
	for (int id = 0; id < 50000; id++) {
		EVENTUALLY(receive_list(s, id, ONE(s, 0, 8), 1) == 0);
		if (id % 1000 == 999)
			set_state(s, IBV_QPS_ERR);
	}
	EQUAL(threads(), 1);
	expect_in_order(large.cq, 1, 50000, IBV_WC_WR_FLUSH_ERR);
}

/* Sends `count` messages from each side, whose peers have receives for them. */
static void stream(struct side **senders, int sender_count, int count)
{
	for (int first = 0; first < count; first += 100)
		for (int i = 0; i < sender_count; i++) {
			struct ibv_send_wr wrs[100], *bad;
			for (int j = 0; j < 100; j++) {
				wrs[j] = request(senders[i], IBV_WR_SEND_WITH_IMM, 1, NULL, 0);
				wrs[j].imm_data = first + j;
				wrs[j].send_flags = j == 99 ? IBV_SEND_SIGNALED : 0;
			}
			CHAIN(wrs, 100);
			OK(try_post(senders[i], wrs, &bad));
			SENT(senders[i], 1);
		}
}

CASE(an_srq_fills_it_while_nothing_polls, .on = RXE, DEEP_QUEUES)
{
	enum { QPS = 8, EACH = 5000 };
	struct large large = make_large(LARGE);
	struct ibv_srq_init_attr attr = { .attr = { QPS * EACH, 1, 0 } };
	struct ibv_srq *srq = MADE(ibv_create_srq(large.pd, &attr));
	struct side *senders[QPS];
	for (int i = 0; i < QPS; i++)
		connect_sides(senders[i] = SIDE(.depth = 100), MEMBER(large, .srq = srq));
	for (int id = 0; id < QPS * EACH; id++)
		RECEIVE(senders[0]->peer, id, 0, 8);
	stream(senders, QPS, EACH);
	uint32_t next[QPS] = { 0 };
	for (int id = 0; id < QPS * EACH; id++) {
		struct ibv_wc wc = EXPECT(large.cq, id, IBV_WC_SUCCESS);
		int i = id / 100 % QPS;
		EQUAL(wc.qp_num, senders[i]->peer->qp->qp_num);
		EQUAL(wc.imm_data, next[i]++);
	}
}

/* The child sends through its parent's QPs, while the parent and any thread of it stand still. */
CASE(filled_while_the_program_is_stopped, .on = RXE, .kernel_path = true, .slow = true)
{
	enum { QPS = 10, EACH = 4000 };
	struct large large = make_large(LARGE);
	struct side *senders[QPS];
	for (uint64_t i = 0; i < QPS; i++) {
		connect_sides(senders[i] = SIDE(.depth = 100), MEMBER(large, .depth = EACH));
		for (int j = 0; j < EACH; j++)
			RECEIVE(senders[i]->peer, i << 32 | j, 0, 8);
	}
	pid_t parent = getpid(), child = fork();
	if (!child) {
		OK(kill(parent, SIGSTOP));
		stream(senders, QPS, EACH);
		_exit(kill(parent, SIGCONT));
	}
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	OK(status);
	expect_in_order(large.cq, QPS, EACH, IBV_WC_SUCCESS);
}

static void take_event(struct large large)
{
	struct ibv_cq *cq;
	void *context;
	CHECK(readable(large.channel->fd, patience()));
	OK(ibv_get_cq_event(large.channel, &cq, &context));
	CHECK(cq == large.cq);
	ibv_ack_cq_events(cq, 1);
}

/* Each QP is created after the arming, and is too deep to share the kernel's CQ with the others. */
CASE(every_qp_raises_events, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	struct large large = make_large(LARGE);
	struct side *senders[3];
	for (int round = 0; round < 2; round++)
		for (int i = 0; i < LENGTH(senders); i++) {
			OK(ibv_req_notify_cq(large.cq, 0));
			if (round == 0)
				connect_sides(senders[i] = SIDE(), MEMBER(large, .depth = 8000));
			CHECK(!readable(large.channel->fd, 0.01));
			complete_receives(senders[i], i, 1);
			take_event(large);
			EXPECT(large.cq, i, IBV_WC_SUCCESS);
		}
}

CASE(destroyed_only_after_its_last_qp, .on = RXE, .kernel_path = true)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	destroy_side(SIDE(.pd = pd));
	struct footprint before = footprint(pd->context);
	struct large large = { .pd = pd, .cq = make_cq(pd->context, LARGE) };
	struct side *sides[4];
	for (int i = 0; i < LENGTH(sides); i++)
		set_state(sides[i] = loaded_member(large, i != 2, 5000), IBV_QPS_ERR);
	for (int i = 0; i < LENGTH(sides); i++)
		if (i != 2)
			destroy_side(sides[i]);
	EQUAL(ibv_destroy_cq(large.cq), EBUSY);
	expect_in_order(large.cq, 1, 5000, IBV_WC_WR_FLUSH_ERR);
	destroy_side(sides[2]);
	OK(ibv_destroy_cq(large.cq));
	struct footprint after = footprint(pd->context);
	EQUAL(after.kernel_objects, before.kernel_objects);
	EQUAL(after.device_mappings, before.device_mappings);
}

CASE(resized_across_the_kernels_limit, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	struct large large = make_large(2000);
	struct side *sides[40];
	for (int i = 0; i < LENGTH(sides); i++)
		sides[i] = loaded_member(large, i, 1000);
	set_state(sides[0], IBV_QPS_ERR);
	OK(ibv_resize_cq(large.cq, LARGE));
	CHECK(large.cq->cqe >= LARGE);
	for (int i = 1; i < LENGTH(sides); i++)
		set_state(sides[i], IBV_QPS_ERR);
	EQUAL(ibv_resize_cq(large.cq, KERNELS), EINVAL);
	expect_in_order(large.cq, LENGTH(sides), 1000, IBV_WC_WR_FLUSH_ERR);

	RECEIVE(sides[0], 0, 0, 8);
	OK(ibv_resize_cq(large.cq, 100));
	CHECK(large.cq->cqe >= 100 && large.cq->cqe < KERNELS);
	expect_in_order(large.cq, 1, 1, IBV_WC_WR_FLUSH_ERR);
}
