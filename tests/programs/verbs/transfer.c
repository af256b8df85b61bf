/* Every opcode moves the right bytes and completes with the right fields. */
#include "harness/work.h"

#include <arpa/inet.h>

static int largest_message(void)
{
	return run.type == IBV_QPT_UD ? 1024 : 60000;
}

CASE(send_of_each_size, .on = BOTH, .vary = EX | SRQ | UC | UD)
{
	static const int sizes[] = { 0, 1, 3, 64, 1023, 1024, 1025, 4096, 4097, 60000 };
	PAIR();
	for (int i = 0; i < LENGTH(sizes) && sizes[i] <= largest_message(); i++) {
		int size = sizes[i];
		note("%d bytes", size);
		fill(a->buffer + 1, size, i);
		RECEIVE(b, ~0ull - i, 3, 61000);
		POST(a, IBV_WR_SEND, 1ull << 63 | i, 1, size);

		struct ibv_wc sent = SENT(a, 1ull << 63 | i), received = RECEIVED(b, ~0ull - i);
		EQUAL(sent.opcode, IBV_WC_SEND);
		EQUAL(sent.qp_num, a->qp->qp_num);
		EQUAL(received.opcode, IBV_WC_RECV);
		EQUAL(received.qp_num, b->qp->qp_num);
		EQUAL(received.byte_len, HEADER + size);
		EQUAL(received.wc_flags & ~IBV_WC_GRH, 0);
		CHECK(filled(b->buffer + 3 + HEADER, size, i));
		CHECK(zeroed(b->buffer + 3 + HEADER + size, 100));
	}
	EXCHANGE(b);
	destroy_side(a);
	destroy_side(b);
}

CASE(send_with_immediate, .on = RXE, .vary = EX | UC | UD)
{
	PAIR();
	fill(a->buffer, 100, 1);
	struct ibv_send_wr wr = request(a, IBV_WR_SEND_WITH_IMM, 1, ONE(a, 0, 100), 1);
	wr.imm_data = htonl(0x81020304);
	RECEIVE(b, 2, 0, 200);
	OK(post_one(a, wr));
	EQUAL(SENT(a, 1).opcode, IBV_WC_SEND);
	struct ibv_wc wc = RECEIVED(b, 2);
	EQUAL(wc.wc_flags & ~IBV_WC_GRH, IBV_WC_WITH_IMM);
	EQUAL(ntohl(wc.imm_data), 0x81020304);
	CHECK(filled(b->buffer + HEADER, 100, 1));
}

CASE(write, .on = BOTH, .vary = EX | UC)
{
	PAIR();
	fill(a->buffer + 5, 9000, 1);
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 5, 9000), 1);
	wr.wr.rdma.remote_addr += 4093;
	OK(post_one(a, wr));
	EQUAL(SENT(a, 1).opcode, IBV_WC_RDMA_WRITE);
	WRITES_LANDED(a);
	CHECK(zeroed(b->buffer, 4093));
	CHECK(filled(b->buffer + 4093, 9000, 1));
	CHECK(zeroed(b->buffer + 4093 + 9000, 100));
	CHECK(stays_empty(b->recv_cq));
}

CASE(write_with_immediate, .on = RXE, .vary = EX | SRQ | UC)
{
	PAIR();
	fill(a->buffer, 3000, 1);
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE_WITH_IMM, 1, ONE(a, 0, 3000), 1);
	wr.imm_data = htonl(77);
	OK(receive_list(b, 2, NULL, 0));
	OK(post_one(a, wr));
	EQUAL(SENT(a, 1).opcode, IBV_WC_RDMA_WRITE);
	struct ibv_wc wc = RECEIVED(b, 2);
	EQUAL(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
	EQUAL(wc.byte_len, 3000);
	EQUAL(wc.wc_flags & ~IBV_WC_GRH, IBV_WC_WITH_IMM);
	EQUAL(ntohl(wc.imm_data), 77);
	CHECK(filled(b->buffer, 3000, 1));
}

CASE(read, .on = BOTH, .vary = EX)
{
	PAIR();
	fill(b->buffer + 11, 9000, 1);
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_READ, 1, ONE(a, 7, 9000), 1);
	wr.wr.rdma.remote_addr += 11;
	OK(post_one(a, wr));
	struct ibv_wc wc = SENT(a, 1);
	EQUAL(wc.opcode, IBV_WC_RDMA_READ);
	EQUAL(wc.byte_len, 9000);
	CHECK(filled(a->buffer + 7, 9000, 1));
	CHECK(zeroed(a->buffer + 9007, 100));
}

CASE(atomics, .on = RXE, .vary = EX)
{
	PAIR();
	uint64_t *old = (uint64_t *)a->buffer, *target = (uint64_t *)b->buffer + 1;
	*target = 5ull << 32;

	struct ibv_send_wr wr = request(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, ONE(a, 0, 8), 1);
	wr.wr.atomic.remote_addr += 8;
	wr.wr.atomic.compare_add = 2ull << 32;
	OK(post_one(a, wr));
	EQUAL(SENT(a, 1).opcode, IBV_WC_FETCH_ADD);
	EQUAL(*old, 5ull << 32);
	EQUAL(*target, 7ull << 32);

	wr.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
	wr.wr.atomic.swap = 9ull << 40;
	OK(post_one(a, wr));
	EQUAL(SENT(a, 1).opcode, IBV_WC_COMP_SWAP);
	EQUAL(*old, 7ull << 32);
	EQUAL(*target, 7ull << 32);

	wr.wr.atomic.compare_add = 7ull << 32;
	OK(post_one(a, wr));
	SENT(a, 1);
	EQUAL(*target, 9ull << 40);
}
