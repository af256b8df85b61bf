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
		EQUAL(received.wc_flags, (HEADER ? IBV_WC_GRH : 0));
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
	EQUAL(wc.wc_flags, (HEADER ? IBV_WC_GRH : 0) | IBV_WC_WITH_IMM);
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
	EQUAL(wc.wc_flags, (HEADER ? IBV_WC_GRH : 0) | IBV_WC_WITH_IMM);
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

CASE(atomic_write, .on = RXE, .with = EX, .min_linux = LINUX(6, 2), .min_library = 44)
{
	PAIR(.more_send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE, .sge = 1, .max_inline = NONE);
	uint64_t value = 0x0102030405060708;
	ibv_wr_start(a->qpx);
	a->qpx->wr_id = 1;
	a->qpx->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_atomic_write(a->qpx, b->mr->rkey, (uintptr_t)b->buffer + 8, &value);
	value = 0;
	OK(ibv_wr_complete(a->qpx));
	EQUAL(SENT(a, 1).opcode, IBV_WC_ATOMIC_WRITE);
	EQUAL(((uint64_t *)b->buffer)[1], 0x0102030405060708);
}

/* Either carried out or refused at once: what it must not do is break the connection. */
CASE(atomic_write_by_post_send, .on = RXE, .stock_fails = RXE)
{
	PAIR();
	fill(a->buffer, 8, 1);
	int error = post_one(a, request(a, IBV_WR_ATOMIC_WRITE, 1, ONE(a, 0, 8), 1));
	if (error) {
		REFUSED(error);
	} else {
		SENT(a, 1);
		CHECK(filled(b->buffer, 8, 1));
	}
	EXCHANGE(a);
}

CASE(flush, .on = RXE, .with = EX, .min_linux = LINUX(6, 2), .min_library = 45)
{
	/* Newer than the oldest headers that these cases are built with. */
	enum { WITH_FLUSH = 1 << 11, ACCESS_FLUSH = 1 << 8, GLOBAL = 1, RANGE = 0, WC_FLUSH = 8 };
	typedef void flush(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);

	PAIR(.more_send_ops = WITH_FLUSH);
	flush *wr_flush = *(flush **)((char *)a->qpx + offsetof(struct ibv_qp_ex, wr_abort) +
				      2 * sizeof(void *));
	struct ibv_qp_attr rights = { .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | ACCESS_FLUSH };
	OK(ibv_modify_qp(b->qp, &rights, IBV_QP_ACCESS_FLAGS));
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, ALL_ACCESS | ACCESS_FLUSH));

	uint32_t keys[] = { mr->rkey, b->mr->rkey };
	ibv_wr_start(a->qpx);
	for (int i = 0; i < LENGTH(keys); i++) {
		a->qpx->wr_id = i;
		a->qpx->wr_flags = IBV_SEND_SIGNALED;
		wr_flush(a->qpx, keys[i], (uintptr_t)b->buffer + 64, 512, GLOBAL, RANGE);
	}
	OK(ibv_wr_complete(a->qpx));
	EQUAL(SENT(a, 0).opcode, WC_FLUSH);
	EXPECT(a->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
}

CASE(only_signalled_requests_complete, .on = BOTH, .vary = EX)
{
	for (int sig_all = 0; sig_all < 2; sig_all++) {
		PAIR(.sig_all = sig_all);
		struct ibv_sge sge = SGE(a, 0, 8);
		for (int i = 0; i < 4; i++) {
			struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, i, &sge, 1);
			wr.send_flags = i == 3 ? IBV_SEND_SIGNALED : 0;
			OK(post_one(a, wr));
		}
		for (int i = sig_all ? 0 : 3; i < 4; i++)
			SENT(a, i);
		CHECK(stays_empty(a->send_cq));
	}
}

CASE(fence_waits_for_a_read, .on = BOTH, .vary = EX)
{
	PAIR();
	fill(b->buffer, 20000, 1);
	RECEIVE(b, 3, 30000, 20000);
	struct ibv_send_wr wrs[] = { request(a, IBV_WR_RDMA_READ, 1, ONE(a, 0, 20000), 1),
				     request(a, IBV_WR_SEND, 2, ONE(a, 0, 20000), 1) }, *bad;
	wrs[1].send_flags |= IBV_SEND_FENCE;
	CHAIN(wrs, 2);
	OK(try_post(a, wrs, &bad));
	SENT(a, 1);
	SENT(a, 2);
	RECEIVED(b, 3);
	CHECK(filled(b->buffer + 30000, 20000, 1));
}

/* Each slot is reused by requests of another form, so whatever one leaves behind shows. */
CASE(rings_wrap, .on = BOTH, .vary = EX | SRQ | UD, .stock_fails = RXE)
{
	PAIR(.depth = 3, .cqe = 3);
	for (int i = 0; i < 60; i++) {
		note("message %d", i);
		int pieces = i % 3, length = pieces * 20;
		struct ibv_sge list[] = { SGE(a, 0, 20), SGE(a, 20, 20) };
		struct ibv_sge room[] = { SGE(b, 0, 90), SGE(b, 90, 10) };
		struct ibv_send_wr wr = request(a, IBV_WR_SEND, i, list, pieces);
		if (i % 5 < 2 && pieces)
			wr.send_flags |= IBV_SEND_INLINE;
		fill(a->buffer, length, i);
		OK(receive_list(b, i, room, 1 + i % 7 % 2));
		OK(post_one(a, wr));
		SENT(a, i);
		EQUAL(RECEIVED(b, i).byte_len, HEADER + length);
		CHECK(filled(b->buffer + HEADER, length, i));
	}
}

CASE(rxe_and_siw_in_one_process, .on = SIW, .vary = EX)
{
	PAIR();
	add_rxe_device("beside");
	struct side *c = SIDE(), *d = SIDE();
	connect_sides(c, d);
	EQUAL(a->context->device->transport_type, IBV_TRANSPORT_IWARP);
	EQUAL(c->context->device->transport_type, IBV_TRANSPORT_IB);
	for (int i = 0; i < 40; i++)
		EXCHANGE(i % 2 ? a : c);
	destroy_side(c);
	destroy_side(d);
	EXCHANGE(b);
	OK(pclose(delete_rxe_device("beside")));
}
