/* SGE lists and inline data: which bytes go, and how many. */
#include "harness/work.h"

/* Sends the pieces, and checks that they arrive end to end. */
static void check_gathered(struct side *a, struct ibv_sge *list, int count, unsigned flags)
{
	struct side *b = a->peer;
	struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, list, count);
	wr.send_flags |= flags;
	fill(a->buffer, 8192, count);
	RECEIVE(b, 2, 0, 8192);
	OK(post_one(a, wr));
	SENT(a, 1);

	uint32_t arrived = RECEIVED(b, 2).byte_len, offset = HEADER;
	for (int i = 0; i < count; offset += list[i++].length)
		OK(memcmp(b->buffer + offset, (void *)(uintptr_t)list[i].addr, list[i].length));
	EQUAL(arrived, offset);
}

CASE(unequal_sges, .on = BOTH, .vary = EX | UC | UD, .stock_fails = RXE)
{
	PAIR();
	check_gathered(a, (struct ibv_sge[]){ SGE(a, 500, 10), SGE(a, 0, 100) }, 2, 0);
	check_gathered(a, (struct ibv_sge[]){ SGE(a, 9, 100), SGE(a, 700, 1), SGE(a, 3, 9) }, 3, 0);
}

CASE(empty_sges_among_others, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_sge list[] = { SGE(a, 0, 0), SGE(a, 100, 7), SGE(a, 50, 0), SGE(a, 300, 9) };
	check_gathered(a, list, 4, 0);
	check_gathered(a, list, 4, IBV_SEND_INLINE);
}

CASE(inline_list, .on = BOTH, .vary = EX | UC | UD, .stock_fails = RXE)
{
	PAIR();
	check_gathered(a, (struct ibv_sge[]){ SGE(a, 500, 12), SGE(a, 0, 20) }, 2, IBV_SEND_INLINE);
}

CASE(most_sges, .on = BOTH, .vary = EX, .stock_fails = RXE)
{
	int most = device_limits(open_device()).max_sge;
	PAIR(.sge = most);
	struct ibv_sge list[most];
	for (int i = 0; i < most; i++)
		list[i] = SGE(a, 200 * (most - i), 3 * i + 1);
	check_gathered(a, list, most, 0);
}

/* Fills the whole queue, so that an entry that spilt into the next one would show. */
CASE(inline_up_to_what_was_granted, .on = BOTH, .vary = EX)
{
	static const int asked[] = { 1, 17, 64, 80, 200, 512 };
	for (int i = 0; i < LENGTH(asked) && asked[i] <= (run.siw ? 80 : 512); i++) {
		note("max_inline_data %d", asked[i]);
		PAIR(.max_inline = asked[i], .sge = 1, .depth = 3);
		int granted = a->cap.max_inline_data;
		CHECK(granted >= asked[i]);
		struct ibv_sge sges[3];
		struct ibv_send_wr wrs[3], *bad;
		for (int n = 0; n < 3; n++) {
			fill(a->buffer + 1024 * n, granted, n);
			sges[n] = SGE(a, 1024 * n, granted);
			wrs[n] = request(a, IBV_WR_SEND, n, &sges[n], 1);
			wrs[n].send_flags |= IBV_SEND_INLINE;
			RECEIVE(b, n, 1024 * n, 1024);
		}
		CHAIN(wrs, 3);
		OK(try_post(a, wrs, &bad));
		for (int n = 0; n < 3; n++) {
			EQUAL(RECEIVED(b, n).byte_len, granted);
			CHECK(filled(b->buffer + 1024 * n, granted, n));
		}
	}
}

CASE(inline_needs_no_key_and_no_lasting_buffer, .on = BOTH, .vary = EX)
{
	PAIR();
	uint8_t stack[40];
	struct ibv_sge sge = { (uintptr_t)stack, sizeof stack, 0xdeadbeef };
	enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_SEND };
	RECEIVE(b, 2, 100, 100);
	for (int i = 0; i < 2; i++) {
		struct ibv_send_wr wr = request(a, opcodes[i], i, &sge, 1);
		wr.send_flags |= IBV_SEND_INLINE;
		fill(stack, sizeof stack, i);
		OK(post_one(a, wr));
		explicit_bzero(stack, sizeof stack);
	}
	RECEIVED(b, 2);
	CHECK(filled(b->buffer, sizeof stack, 0));
	CHECK(filled(b->buffer + 100, sizeof stack, 1));
}

CASE(receive_scatters, .on = BOTH, .vary = SRQ | UC)
{
	PAIR();
	struct ibv_sge room[] = { SGE(b, 5000, 10), SGE(b, 0, 2000), SGE(b, 3000, 1000) };
	fill(a->buffer, 2500, 1);
	OK(receive_list(b, 2, room, 3));
	POST(a, IBV_WR_SEND, 1, 0, 2500);
	EQUAL(RECEIVED(b, 2).byte_len, 2500);
	OK(memcmp(b->buffer + 5000, a->buffer, 10));
	OK(memcmp(b->buffer, a->buffer + 10, 2000));
	OK(memcmp(b->buffer + 3000, a->buffer + 2010, 490));
	CHECK(zeroed(b->buffer + 3490, 510));
}

CASE(read_scatters, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	PAIR();
	fill(b->buffer, 2010, 1);
	struct ibv_sge room[] = { SGE(a, 5000, 10), SGE(a, 0, 2000) };
	OK(post_one(a, request(a, IBV_WR_RDMA_READ, 1, room, 2)));
	EQUAL(SENT(a, 1).byte_len, 2010);
	OK(memcmp(a->buffer + 5000, b->buffer, 10));
	OK(memcmp(a->buffer, b->buffer + 10, 2000));
}

static void start_send(struct side *a, unsigned flags)
{
	fill(a->buffer, 32, 1);
	RECEIVE(a->peer, 2, 0, 200);
	ibv_wr_start(a->qpx);
	a->qpx->wr_id = 1;
	a->qpx->wr_flags = IBV_SEND_SIGNALED | flags;
	ibv_wr_send(a->qpx);
	if (a->ah)
		ibv_wr_set_ud_addr(a->qpx, a->ah, a->peer->qp->qp_num, QKEY);
}

static void finish_send(struct side *a)
{
	OK(ibv_wr_complete(a->qpx));
	SENT(a, 1);
	EQUAL(RECEIVED(a->peer, 2).byte_len, HEADER + 32);
	CHECK(filled(a->peer->buffer + HEADER, 32, 1));
	memset(a->peer->buffer, 0, 200);
}

CASE(inline_setter_needs_no_flag, .on = BOTH, .with = EX, .vary = UD, .stock_fails = RXE)
{
	PAIR();
	start_send(a, 0);
	ibv_wr_set_inline_data(a->qpx, a->buffer, 32);
	memset(a->buffer, 0, 32);
	finish_send(a);

	start_send(a, 0);
	ibv_wr_set_inline_data_list(a->qpx, 2, (struct ibv_data_buf[]){ { a->buffer, 5 },
									{ a->buffer + 5, 27 } });
	finish_send(a);
}

CASE(sge_setter_overrides_the_inline_flag, .on = BOTH, .with = EX, .vary = UD, .stock_fails = RXE)
{
	PAIR();
	start_send(a, IBV_SEND_INLINE);
	ibv_wr_set_sge(a->qpx, a->mr->lkey, (uintptr_t)a->buffer, 32);
	finish_send(a);

	start_send(a, IBV_SEND_INLINE);
	ibv_wr_set_sge_list(a->qpx, 2, (struct ibv_sge[]){ SGE(a, 0, 5), SGE(a, 5, 27) });
	finish_send(a);
}

/* Refused, or done as if the flag were absent. The buffer's old bytes look like an SGE. */
static void check_inline_fetch(enum ibv_wr_opcode opcode, int length)
{
	PAIR();
	fill(b->buffer, length, 1);
	*(struct ibv_sge *)a->buffer = SGE(a, 4096, length);
	struct ibv_send_wr wr = request(a, opcode, 1, ONE(a, 0, length), 1);
	wr.send_flags |= IBV_SEND_INLINE;
	int error = post_one(a, wr);
	if (error) {
		EQUAL(error, EINVAL);
	} else {
		SENT(a, 1);
		CHECK(filled(a->buffer, length, 1));
	}
	EXCHANGE(a);
	CHECK(zeroed(a->buffer + 4096, length));
}

CASE(inline_read, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	check_inline_fetch(IBV_WR_RDMA_READ, 32);
}

CASE(inline_atomic, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	check_inline_fetch(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	check_inline_fetch(IBV_WR_ATOMIC_CMP_AND_SWP, 8);
}

static const uint32_t wrapping[][2] = {
	{ 1u << 31, 1u << 31 }, { UINT32_MAX, 1 }, { 8, UINT32_MAX }, { UINT32_MAX, UINT32_MAX }
};

CASE(send_lengths_cannot_wrap, .on = BOTH, .vary = EX | UD, .stock_fails = BOTH)
{
	PAIR();
	for (int i = 0; i < LENGTH(wrapping); i++) {
		struct ibv_sge list[] = { SGE(a, 0, wrapping[i][0]), SGE(a, 0, wrapping[i][1]) };
		EQUAL(post_one(a, request(a, IBV_WR_SEND, 1, list, 2)), EINVAL);
		if (run.type == IBV_QPT_RC) {
			EQUAL(post_one(a, request(a, IBV_WR_RDMA_WRITE, 1, list, 2)), EINVAL);
			EQUAL(post_one(a, request(a, IBV_WR_RDMA_READ, 1, list, 2)), EINVAL);
		}
	}
	EXCHANGE(a);
}

CASE(one_sge_longer_than_any_message, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	PAIR();
	EQUAL(post_one(a, request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, (1u << 31) + 1), 1)), EINVAL);
	EQUAL(post_one(a, request(a, IBV_WR_SEND, 1, ONE(a, 0, UINT32_MAX), 1)), EINVAL);
	EXCHANGE(a);
}

CASE(inline_lengths_cannot_wrap, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	PAIR();
	for (int i = 0; i < LENGTH(wrapping); i++) {
		struct ibv_sge list[] = { SGE(a, 0, wrapping[i][0]), SGE(a, 0, wrapping[i][1]) };
		struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, list, 2);
		wr.send_flags |= IBV_SEND_INLINE;
		EQUAL(post_one(a, wr), EINVAL);
	}
	EXCHANGE(a);
}

CASE(inline_sizes_cannot_wrap, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	start_send(a, 0);
	ibv_wr_set_inline_data(a->qpx, a->buffer, (1ull << 32) + 8);
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);

	start_send(a, 0);
	ibv_wr_set_inline_data_list(a->qpx, 2, (struct ibv_data_buf[]){ { a->buffer, 8 },
									{ a->buffer, SIZE_MAX - 3 } });
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	CHECK(stays_empty(b->recv_cq));
}

/* So much room is no fault in a receive. Either it is refused, or a message fits in it. */
CASE(receive_lengths_cannot_wrap, .on = BOTH, .vary = SRQ, .stock_fails = BOTH)
{
	PAIR();
	struct ibv_sge room[] = { SGE(b, 0, 4096), SGE(b, 4096, -4096u) };
	int error = receive_list(b, 2, room, 2);
	if (error) {
		EQUAL(error, EINVAL);
	} else {
		POST(a, IBV_WR_SEND, 1, 0, 64);
		EQUAL(RECEIVED(b, 2).byte_len, 64);
		SENT(a, 1);
	}
	EXCHANGE(a);
}
