/* The cost inside the calls that post and poll. Every request is completed and checked. */
#include "bench.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { GRH = 40, EMPTY_POLLS = 200000, SETTLE_US = 5000 };

/* QEMU is slow to jump between pages, which would add to both sides of a ratio. */
#define TIMED static __attribute__((aligned(4096), noinline))

static void split(struct ibv_sge *sges, size_t offset, uint32_t bytes)
{
	uint32_t part = bytes / options.sges;

	for (int i = 0; i < options.sges; i++)
		sges[i] = (struct ibv_sge){ (uintptr_t)rig.mr->addr + offset + i * part, part, rig.mr->lkey };
}

TIMED double post_receives(int count)
{
	struct ibv_sge sges[MAX_SGES];
	struct ibv_recv_wr list[MAX_LIST], *bad;
	struct ibv_srq *srq = rig.receiver.srq;
	struct ibv_qp *qp = rig.receiver.qp;
	int length = options.list, failed = 0;

	split(sges, 1024, GRH + MESSAGE);
	for (int i = 0; i < length; i++)
		list[i] = (struct ibv_recv_wr){
			.sg_list = sges, .num_sge = options.sges, .next = i + 1 < length ? &list[i + 1] : NULL,
		};

	double start = now_ns();
	if (srq)
		for (int i = 0; i < count; i += length)
			failed |= ibv_post_srq_recv(srq, list, &bad);
	else
		for (int i = 0; i < count; i += length)
			failed |= ibv_post_recv(qp, list, &bad);
	double time = now_ns() - start;
	CHECK(!failed);
	return time;
}

TIMED double post_classic(int count)
{
	struct ibv_sge sges[MAX_SGES];
	struct ibv_send_wr list[MAX_LIST], *bad;
	struct ibv_qp *qp = rig.sender.qp;
	int length = options.list, failed = 0;

	split(sges, 0, MESSAGE);
	for (int i = 0; i < length; i++) {
		struct ibv_send_wr *wr = &list[i];

		*wr = (struct ibv_send_wr){
			.sg_list = sges, .num_sge = options.sges, .next = i + 1 < length ? wr + 1 : NULL,
			.opcode = options.write ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (options.inlined ? IBV_SEND_INLINE : 0),
			.wr.rdma = { (uintptr_t)rig.mr->addr + 1024, rig.mr->rkey },
		};
		if (options.ud)
			wr->wr.ud = (typeof(wr->wr.ud)){ rig.ah, rig.receiver.qp->qp_num, QKEY };
	}

	double start = now_ns();
	for (int i = 0; i < count; i += length)
		failed |= ibv_post_send(qp, list, &bad);
	double time = now_ns() - start;
	CHECK(!failed);
	return time;
}

TIMED double post_extended(int count)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(rig.sender.qp);
	const bool inlined = options.inlined;
	int length = options.list, failed = 0;
	struct ibv_sge sge;

	CHECK(qp && options.sges == 1 && !options.ud && !options.write);
	split(&sge, 0, MESSAGE);
	/* Stock needs the flag as well as the setter. */
	qp->wr_flags = IBV_SEND_SIGNALED | (inlined ? IBV_SEND_INLINE : 0);

	double start = now_ns();
	for (int i = 0; i < count; i += length) {
		ibv_wr_start(qp);
		for (int j = 0; j < length; j++) {
			ibv_wr_send(qp);
			if (inlined)
				ibv_wr_set_inline_data(qp, rig.mr->addr, MESSAGE);
			else
				ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
		}
		failed |= ibv_wr_complete(qp);
	}
	double time = now_ns() - start;
	CHECK(!failed);
	return time;
}

static inline int poll_classic(const struct end *end, int most)
{
	struct ibv_wc entries[MAX_LIST];
	int got = ibv_poll_cq(end->cq, most, entries);

	CHECK(got >= 0);
	for (int i = 0; i < got; i++)
		CHECK(entries[i].status == IBV_WC_SUCCESS);
	return got;
}

static inline int poll_extended(const struct end *end, int most)
{
	struct ibv_poll_cq_attr attr = { 0 };
	int got = 0, error = ibv_start_poll(end->cq_ex, &attr);

	if (error == ENOENT)
		return 0;
	CHECK(!error);
	do
		CHECK(end->cq_ex->status == IBV_WC_SUCCESS);
	while (++got < most && !ibv_next_poll(end->cq_ex));
	ibv_end_poll(end->cq_ex);
	return got;
}

TIMED double drain(const struct end *end)
{
	const int most = options.list;
	double start = now_ns();

	if (options.extended)
		for (int got = 0; got < BURST;)
			got += poll_extended(end, most);
	else
		for (int got = 0; got < BURST;)
			got += poll_classic(end, most);
	return now_ns() - start;
}

TIMED double poll_empty(int count)
{
	const struct end end = rig.receiver;
	struct ibv_poll_cq_attr attr = { 0 };
	struct ibv_wc entry;
	int got = 0;
	double start = now_ns();

	if (options.extended)
		for (int i = 0; i < count; i++)
			got |= ibv_start_poll(end.cq_ex, &attr) ^ ENOENT;
	else
		for (int i = 0; i < count; i++)
			got |= ibv_poll_cq(end.cq, 1, &entry);
	double time = now_ns() - start;
	CHECK(!got);
	return time;
}

struct share {
	double (*work)(int count);
	int count;
	atomic_int *ready;
	double time;
};

static void *do_share(void *argument)
{
	struct share *share = argument;

	for (++*share->ready; *share->ready < options.threads;)
		;
	share->time = share->work(share->count);
	return NULL;
}

/* Splits the work between the threads, which share the queue, and gives a thread's time for each. */
static double per_item(double (*work)(int count), int count)
{
	atomic_int ready = 0;
	struct share mine = { work, count / options.threads, &ready, 0 }, other = mine;
	pthread_t thread;

	if (options.threads == 1)
		return work(count) / count;
	CHECK(!pthread_create(&thread, NULL, do_share, &other));
	do_share(&mine);
	CHECK(!pthread_join(thread, NULL));
	return (mine.time + other.time) / count;
}

struct times {
	double recv, send, poll;
};

static struct times burst(void)
{
	struct times times = { 0 };

	if (!options.write)
		times.recv = per_item(post_receives, BURST);
	times.send = per_item(options.extended ? post_extended : post_classic, BURST);
	drain(&rig.sender);
	/* The kernel is to be idle, and every entry waiting, when the next call is timed. */
	usleep(SETTLE_US);
	if (!options.write)
		times.poll = drain(&rig.receiver) / BURST;
	return times;
}

double time_send(void)
{
	return burst().send;
}

double time_recv(void)
{
	return burst().recv;
}

double time_poll(void)
{
	return burst().poll;
}

double time_empty_poll(void)
{
	return per_item(poll_empty, EMPTY_POLLS);
}
