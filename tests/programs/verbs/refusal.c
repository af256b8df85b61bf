/* A refused request gets a positive errno and bad_wr. Those before it run; it and the rest never do. */
#include "harness/work.h"

#include <limits.h>
#include <sys/mman.h>

/* Posts `wr` between two good sends, and then alone, which may take a shorter path. */
static void check_refused(struct side *a, struct ibv_send_wr wr)
{
	struct ibv_sge sge = SGE(a, 0, 8);
	struct ibv_send_wr wrs[] = { request(a, IBV_WR_SEND, 1, &sge, 1), wr,
				     request(a, IBV_WR_SEND, 3, &sge, 1) }, *bad = NULL;
	CHAIN(wrs, 3);
	if (!run.ex)
		RECEIVE(a->peer, 1, 0, 100);
	EQUAL(try_post(a, wrs, &bad), EINVAL);
	if (!run.ex) {
		CHECK(bad == &wrs[1]);
		SENT(a, 1);
		RECEIVED(a->peer, 1);
	}
	EQUAL(post_one(a, wr), EINVAL);
	EXCHANGE(a);
}

/* A list of one SGE, after which memory ends. */
static struct ibv_sge *last_sge(struct ibv_sge sge)
{
	uint8_t *end = (uint8_t *)pages(2 * getpagesize()) + getpagesize();
	OK(mprotect(end, getpagesize(), PROT_NONE));
	return memcpy(end - sizeof sge, &sge, sizeof sge);
}

static const int absurd_counts[] = { 100000, -1, INT_MIN, INT_MAX, 1 << 28, 257 };

CASE(one_sge_too_many, .on = BOTH, .vary = EX | UD, .stock_fails = BOTH)
{
	PAIR(.sge = 2, .max_inline = NONE);
	int count = (run.siw ? device_limits(a->context).max_sge : (int)a->cap.max_send_sge) + 1;
	struct ibv_sge list[count];
	for (int i = 0; i < count; i++)
		list[i] = SGE(a, 0, 1);
	check_refused(a, request(a, IBV_WR_SEND, 2, list, count));
}

CASE(absurd_sge_count_is_not_read, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	PAIR();
	for (int i = 0; i < LENGTH(absurd_counts); i++) {
		note("num_sge %d", absurd_counts[i]);
		struct ibv_send_wr wr =
			request(a, IBV_WR_SEND, 2, last_sge(SGE(a, 0, 1)), absurd_counts[i]);
		check_refused(a, wr);
		wr.send_flags |= IBV_SEND_INLINE;
		if (!run.ex)
			check_refused(a, wr);
	}
}

CASE(absurd_count_for_a_setter, .on = BOTH, .with = EX, .stock_fails = RXE)
{
	PAIR();
	static const size_t counts[] = { 100000, (1ull << 32) + 1, 1ull << 60, SIZE_MAX };
	for (int i = 0; i < 2 * LENGTH(counts); i++) {
		struct ibv_sge *list = last_sge(SGE(a, 0, 1));
		ibv_wr_start(a->qpx);
		ibv_wr_send(a->qpx);
		if (i % 2) {
			*(struct ibv_data_buf *)list = (struct ibv_data_buf){ a->buffer, 1 };
			ibv_wr_set_inline_data_list(a->qpx, counts[i / 2], (void *)list);
		} else {
			ibv_wr_set_sge_list(a->qpx, counts[i / 2], list);
		}
		EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	}
	EXCHANGE(a);
}

CASE(null_sge_list, .on = BOTH, .stock_fails = BOTH)
{
	PAIR();
	check_refused(a, request(a, IBV_WR_SEND, 2, NULL, 1));
	EQUAL(receive_list(b, 1, NULL, 1), EINVAL);
	EXCHANGE(a);
}

CASE(one_inline_byte_too_many, .on = BOTH, .vary = EX | UD, .stock_fails = BOTH)
{
	PAIR();
	int over = (run.siw ? 80 : a->cap.max_inline_data) + 1;
	struct ibv_sge whole = SGE(a, 0, over), halves[] = { SGE(a, 0, 9), SGE(a, 0, over - 9) };
	for (int count = 1; count <= 2; count++) {
		struct ibv_send_wr wr = request(a, IBV_WR_SEND, 2, count == 1 ? &whole : halves, count);
		wr.send_flags |= IBV_SEND_INLINE;
		check_refused(a, wr);
	}
}

CASE(unknown_opcode, .on = BOTH, .stock_fails = BOTH)
{
	/*
	 * Flush (14) has no fields in ibv_send_wr; 0x20 is the kernel's own fast registration.
	 * librxe must fail at the first: it would pass a wild opcode on, which crashes Linux 6.1.
	 */
	static const int opcodes[] = { IBV_WR_TSO, IBV_WR_DRIVER1, 12, 13, 14, 16, 0x20, 0x102, -1,
				       1 << 28 };
	PAIR();
	for (int n = 0; n < LENGTH(opcodes); n++) {
		int i = run.siw ? LENGTH(opcodes) - 1 - n : n;
		note("opcode %d", opcodes[i]);
		check_refused(a, request(a, opcodes[i], 2, ONE(a, 0, 8), 1));
	}
}

CASE(opcode_that_the_transport_lacks, .on = RXE, .vary = UC | UD, .stock_fails = RXE)
{
	PAIR();
	if (run.type == IBV_QPT_RC) {
		check_refused(a, request(a, IBV_WR_TSO, 2, ONE(a, 0, 8), 1));
		return;
	}
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD,
		IBV_WR_ATOMIC_WRITE, /* UC has the rest */ IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND_WITH_INV, IBV_WR_BIND_MW,
	};
	for (int i = 0; i < (run.type == IBV_QPT_UC ? 4 : LENGTH(opcodes)); i++) {
		note("opcode %d", opcodes[i]);
		check_refused(a, request(a, opcodes[i], 2, ONE(a, 0, 8), 1));
	}
}

CASE(unknown_send_flag, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	PAIR();
	static const int bits[] = { 5, 8, 16, 26, 31 };
	for (int i = 0; i < LENGTH(bits); i++) {
		struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 2, ONE(a, 0, 8), 1);
		wr.send_flags |= 1u << bits[i];
		check_refused(a, wr);
	}
}

CASE(malformed_atomic, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	PAIR();
	for (int opcode = IBV_WR_ATOMIC_CMP_AND_SWP; opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD; opcode++) {
		check_refused(a, request(a, opcode, 2, ONE(a, 0, 4), 1));
		check_refused(a, request(a, opcode, 2, NULL, 0));
		struct ibv_send_wr wr = request(a, opcode, 2, ONE(a, 0, 8), 1);
		wr.wr.atomic.remote_addr += 4;
		check_refused(a, wr);
	}
}

CASE(null_address_handle, .on = RXE, .with = UD, .vary = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_send_wr wr = request(a, IBV_WR_SEND, 2, ONE(a, 0, 8), 1);
	wr.wr.ud.ah = NULL;
	check_refused(a, wr);
}

CASE(null_window_or_region, .on = RXE, .vary = EX, .min_linux = LINUX(5, 14), .stock_fails = RXE)
{
	PAIR();
	struct ibv_send_wr wr = request(a, IBV_WR_BIND_MW, 2, NULL, 0);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){ a->mr, (uintptr_t)a->buffer, 64, 0 };
	check_refused(a, wr);
	wr.bind_mw.mw = MADE(ibv_alloc_mw(a->pd, IBV_MW_TYPE_2));
	wr.bind_mw.bind_info.mr = NULL;
	check_refused(a, wr);
}

static void check_write_refused(struct side *a)
{
	EQUAL(post_one(a, request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, 64), 1)), EINVAL);
}

CASE(send_before_rts_never_runs, .on = RXE, .vary = EX | UC, .stock_fails = RXE)
{
	struct side *a = SIDE(), *b = SIDE();
	a->peer = b;
	fill(a->buffer, 64, 1);
	connect_to(b, a->qp->qp_num);
	for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
		note("before state %d", next);
		check_write_refused(a);
		step_to(a, next, b->qp->qp_num);
	}
	EXCHANGE(a);
	CHECK(zeroed(b->buffer, 64));

	set_state(a, IBV_QPS_RESET);
	check_write_refused(a);
}

/* Only the kernel knows that an iWARP QP is not connected yet. */
CASE(send_before_connecting_never_runs, .on = SIW, .vary = EX, .stock_fails = SIW)
{
	struct side *a = SIDE(), *b = SIDE();
	a->peer = b;
	fill(a->buffer, 64, 1);
	for (int i = 0; i < 40; i++) {
		struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, 64), 1), *bad = NULL;
		int error = try_post(a, &wr, &bad);
		CHECK((error == EINVAL || error == ENOTCONN) && bad == &wr);
	}
	connect_sides(a, b);
	EXCHANGE(a);
	CHECK(zeroed(b->buffer, 64));
}

CASE(receive_in_reset, .on = RXE, .vary = UD, .stock_fails = RXE)
{
	struct side *a = SIDE(), *b = SIDE();
	EQUAL(receive_list(b, 1, ONE(b, 0, 100), 1), EINVAL);
	connect_sides(a, b);
	EXCHANGE(a);
	set_state(b, IBV_QPS_RESET);
	EQUAL(receive_list(b, 1, ONE(b, 0, 100), 1), EINVAL);
}

CASE(receive_on_a_qp_with_an_srq, .on = BOTH, .with = SRQ, .stock_fails = BOTH)
{
	PAIR();
	struct ibv_recv_wr wr = { .sg_list = ONE(b, 0, 100), .num_sge = 1 }, *bad = NULL;
	EQUAL(ibv_post_recv(b->qp, &wr, &bad), EINVAL);
	CHECK(bad == &wr);
	EXCHANGE(a);
}

CASE(bad_receive_in_a_list, .on = BOTH, .vary = SRQ, .stock_fails = SIW)
{
	PAIR();
	for (int i = 0; i <= LENGTH(absurd_counts); i++) {
		int count = i ? absurd_counts[i - 1] : device_limits(b->context).max_sge + 1;
		note("num_sge %d", count);
		struct ibv_sge sge = SGE(b, 0, 100);
		struct ibv_recv_wr wrs[] = { { 1, NULL, &sge, 1 }, { 2, NULL, last_sge(sge), count },
					     { 3, NULL, &sge, 1 } }, *bad = NULL;
		CHAIN(wrs, 3);
		EQUAL(try_receive(b, wrs, &bad), EINVAL);
		CHECK(bad == &wrs[1]);
		POST(a, IBV_WR_SEND, 1, 0, 8);
		SENT(a, 1);
		RECEIVED(b, 1);
		EXCHANGE(a);
	}
}

CASE(list_longer_than_the_send_queue, .on = BOTH, .stock_fails = SIW)
{
	PAIR(.depth = 10, .cqe = 100);
	struct ibv_sge sge = SGE(a, 0, 1);
	struct ibv_send_wr wrs[64], *bad = NULL;
	a->buffer[0] = 1;
	for (int i = 0; i < LENGTH(wrs); i++) {
		wrs[i] = request(a, IBV_WR_RDMA_WRITE, i, &sge, 1);
		wrs[i].wr.rdma.remote_addr += i;
	}
	CHAIN(wrs, LENGTH(wrs));
	EQUAL(ibv_post_send(a->qp, wrs, &bad), ENOMEM);
	int taken = bad - wrs;
	CHECK(taken >= (int)a->cap.max_send_wr && taken >= 10 && taken < LENGTH(wrs));
	for (int i = 0; i < taken; i++)
		SENT(a, i);
	EXCHANGE(a);
	CHECK(!memchr(b->buffer, 0, taken));
	CHECK(zeroed(b->buffer + taken, LENGTH(wrs)));
}

/* The sends wait for receives, so the queue stays full while more are tried. */
CASE(full_send_queue_keeps_its_requests, .on = RXE, SENDS_CAN_WAIT, .vary = EX, .stock_fails = RXE)
{
	PAIR(.depth = 7, .rnr_timer = 14);
	int taken = 0, error;
	for (;; taken++) {
		a->buffer[taken] = taken + 1;
		if ((error = post_one(a, request(a, IBV_WR_SEND, taken, ONE(a, taken, 1), 1))))
			break;
	}
	EQUAL(error, ENOMEM);
	CHECK(taken >= (int)a->cap.max_send_wr);
	for (int i = 0; i < taken; i++) {
		RECEIVE(b, i, i, 1);
		SENT(a, i);
		RECEIVED(b, i);
		EQUAL(b->buffer[i], i + 1);
	}
	EXCHANGE(a);
}

CASE(full_receive_queue, .on = BOTH, .vary = SRQ, .stock_fails = SIW)
{
	PAIR(.depth = 10);
	struct ibv_sge sge = SGE(b, 0, 100);
	struct ibv_recv_wr wrs[64], *bad = NULL;
	for (int i = 0; i < LENGTH(wrs); i++)
		wrs[i] = (struct ibv_recv_wr){ i, NULL, &sge, 1 };
	CHAIN(wrs, LENGTH(wrs));
	EQUAL(try_receive(b, wrs, &bad), ENOMEM);
	int taken = bad - wrs;
	CHECK(taken >= (int)b->cap.max_recv_wr && taken >= 10 && taken < LENGTH(wrs));
	EQUAL(receive_list(b, 99, &sge, 1), ENOMEM);
	for (int i = 0; i < taken; i++) {
		POST(a, IBV_WR_SEND, i, 0, 8);
		SENT(a, i);
		RECEIVED(b, i);
	}
	EXCHANGE(a);
}

CASE(destroying_what_is_in_use, .on = BOTH, .vary = EX | SRQ, .stock_fails = SIW)
{
	PAIR(.channel = true);
	EQUAL(ibv_destroy_cq(a->send_cq), EBUSY);
	EQUAL(ibv_destroy_cq(b->recv_cq), EBUSY);
	EQUAL(ibv_dealloc_pd(a->pd), EBUSY);
	EQUAL(ibv_destroy_comp_channel(a->channel), EBUSY);
	if (b->srq)
		EQUAL(ibv_destroy_srq(b->srq), EBUSY);
	EXCHANGE(a);
	destroy_side(a);
	destroy_side(b);
}

/* libsiw keeps the refused entry, and then skips the doorbell for those behind it. */
CASE(refused_doorbell_leaves_nothing_queued, .on = SIW, .stock_fails = SIW)
{
	struct side *a = SIDE(), *b = SIDE();
	struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, ONE(a, 0, 8), 1), *bad;
	CHECK(ibv_post_send(a->qp, &wr, &bad));
	connect_sides(a, b);
	EXCHANGE(a);
}
