#include "stream.h"

/* The buffer's slots. */
enum { WINDOW = 8, SOURCES = 0, RECEIVES = WINDOW, WRITES = 2 * WINDOW, WRITE_SLOTS = 8 };
enum { SCRATCH = WRITES + WRITE_SLOTS, COUNTER, SLOTS };

static enum ibv_wr_opcode opcode_of(uint64_t n)
{
	static const enum ibv_wr_opcode cycle[] = {
		IBV_WR_SEND, IBV_WR_RDMA_WRITE,		 IBV_WR_RDMA_READ, IBV_WR_SEND_WITH_IMM,
		IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND,
	};
	return n % 211 == 100 ? IBV_WR_ATOMIC_FETCH_AND_ADD : cycle[n % LENGTH(cycle)];
}

static int size_of(const struct stream *t, uint64_t n)
{
	switch (opcode_of(n)) {
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_READ:
		return t->slot - 100;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		return 8;
	default:
		return n % 3 ? 1 + n % 256 : t->slot - n % 1500;
	}
}

static uint8_t *slot(const struct stream *t, int index)
{
	return t->s->buffer + t->slot * index;
}

static bool accepted(struct stream *t, int error)
{
	if (error)
		EQUAL(error, t->may_die ? EIO : 0);
	t->died |= error;
	return !error;
}

static void post_next(struct stream *t)
{
	uint64_t n = t->posted;
	enum ibv_wr_opcode opcode = opcode_of(n);
	int source = SOURCES + n % WINDOW, bytes = size_of(t, n);
	fill(slot(t, source), bytes, n);
	struct ibv_send_wr wr = request(t->s, opcode, n, ONE(t->s, t->slot * source, bytes), 1);
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr += t->slot * COUNTER;
		wr.wr.atomic.compare_add = 1;
	} else {
		bool announced = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
		wr.wr.rdma.remote_addr += t->slot * (announced ? WRITES + n / 7 % WRITE_SLOTS : SCRATCH);
	}
	t->posted += accepted(t, post_one(t->s, wr));
}

static void check_sent(struct stream *t, struct ibv_wc wc)
{
	uint64_t n = t->completed++;
	EQUAL(wc.wr_id, n);
	uint8_t *data = slot(t, SOURCES + n % WINDOW);
	if (t->failure)
		EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);
	else if (wc.status)
		t->failure = wc.status;
	else if (opcode_of(n) == IBV_WR_ATOMIC_FETCH_AND_ADD)
		EQUAL(*(uint64_t *)data, t->atomics++);
	else if (opcode_of(n) == IBV_WR_RDMA_READ && opcode_of(n - 1) == IBV_WR_RDMA_WRITE)
		CHECK(filled(data, size_of(t, n), n - 1));
}

static void check_received(struct stream *t, struct ibv_wc wc)
{
	uint64_t id = t->arrived++;
	EQUAL(wc.wr_id, id);
	if (wc.status) {
		EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);
		return;
	}
	uint64_t n = t->next_message;
	while (opcode_of(n) == IBV_WR_RDMA_WRITE || opcode_of(n) >= IBV_WR_RDMA_READ)
		n++;
	t->next_message = n + 1;
	bool written = opcode_of(n) == IBV_WR_RDMA_WRITE_WITH_IMM;
	EQUAL(wc.byte_len, size_of(t, n));
	CHECK(filled(slot(t, written ? WRITES + n / 7 % WRITE_SLOTS : RECEIVES + id % WINDOW), wc.byte_len, n));
}

static void post_receive(struct stream *t)
{
	int offset = t->slot * (RECEIVES + t->receives % WINDOW);
	t->receives += accepted(t, receive_list(t->s, t->receives, ONE(t->s, offset, t->slot), 1));
}

struct stream start_stream(int slot, bool shared)
{
	/* A live peer always answers, however slow the machine, so the shortest timeout will do. */
	struct side *s = SIDE(.depth = WINDOW, .bytes = slot * SLOTS, .timeout = 1, .retry_cnt = NONE);
	struct stream t = { .s = s, .slot = slot, .file = shared ? share_buffer(s) : -1 };
	meet(s);
	for (int i = 0; i < WINDOW; i++)
		post_receive(&t);
	return t;
}

static bool polled(struct stream *t, struct ibv_cq *cq, struct ibv_wc *wc)
{
	int count = ibv_poll_cq(cq, 1, wc);
	return accepted(t, count < 0 ? -count : 0) && count;
}

bool advance(struct stream *t, bool posts)
{
	struct ibv_wc wc;
	bool busy = posts && !t->failure && !t->died && t->posted < t->completed + WINDOW;
	if (busy)
		post_next(t);
	if (polled(t, t->s->send_cq, &wc)) {
		check_sent(t, wc);
		busy = true;
	}
	if (polled(t, t->s->recv_cq, &wc)) {
		check_received(t, wc);
		if (!wc.status && !t->died)
			post_receive(t);
		busy = true;
	}
	return busy;
}

void end_stream(struct stream *t)
{
	destroy_side(t->s);
	close(t->file);
}
