/* Memory windows and invalidation. `b` owns the window; `a` uses its key. */
#include "harness/work.h"

#define WINDOWS .on = RXE, .min_linux = LINUX(5, 14)

static struct ibv_mw_bind_info second_page(struct side *b)
{
	return (struct ibv_mw_bind_info){ b->mr, (uintptr_t)b->buffer + 4096, 4096,
					  IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };
}

static void bind_type_1(struct side *b, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	struct ibv_mw_bind bind = { .wr_id = 5, .send_flags = IBV_SEND_SIGNALED, .bind_info = info };
	OK(ibv_bind_mw(b->qp, mw, &bind));
	EQUAL(SENT(b, 5).opcode, IBV_WC_BIND_MW);
}

/* The program tracks a type 2 window's key. */
static void bind_type_2(struct side *b, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	struct ibv_send_wr wr = request(b, IBV_WR_BIND_MW, 5, NULL, 0);
	wr.bind_mw.mw = mw;
	wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
	wr.bind_mw.bind_info = info;
	OK(post_one(b, wr));
	EQUAL(SENT(b, 5).opcode, IBV_WC_BIND_MW);
	mw->rkey = wr.bind_mw.rkey;
}

static void check_key(struct side *a, uint32_t rkey, bool works)
{
	uint8_t *target = a->peer->buffer + 4096;
	check_remote_write(a, rkey, (uintptr_t)target, target, works);
}

CASE(type_1, WINDOWS, .vary = UC)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1));
	CHECK(mw->context == b->context && mw->pd == b->pd && mw->type == IBV_MW_TYPE_1);
	for (int i = 0; i < 2; i++) {
		uint32_t old_key = mw->rkey;
		bind_type_1(b, mw, second_page(b));
		CHECK(mw->rkey != old_key);
		check_key(a, mw->rkey, true);
	}
	OK(ibv_dealloc_mw(mw));
	destroy_side(b);
}

/* The key's low byte wraps, and each bind builds on one that has not run yet. */
CASE(type_1_binds_back_to_back, WINDOWS)
{
	PAIR(.depth = 300);
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = { .bind_info = second_page(b) };
	for (int i = 0; i < 280; i++)
		OK(ibv_bind_mw(b->qp, mw, &bind));
	bind_type_1(b, mw, second_page(b));
	check_key(a, mw->rkey, true);
}

CASE(type_2_zero_based, WINDOWS, .vary = EX)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
	struct ibv_mw_bind_info info = second_page(b);
	info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	bind_type_2(b, mw, info);
	check_remote_write(a, mw->rkey, 16, b->buffer + 4096 + 16, true);
}

CASE(type_1_unbinds, WINDOWS, .stock_fails = RXE)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1));
	bind_type_1(b, mw, second_page(b));
	uint32_t key = mw->rkey;
	bind_type_1(b, mw, (struct ibv_mw_bind_info){ 0 });
	check_key(a, key, false);
}

CASE(refused_bind_keeps_the_key, WINDOWS)
{
	struct side *b = SIDE();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1));
	uint32_t key = mw->rkey;
	struct ibv_mw_bind bind = { .bind_info = second_page(b) };
	EQUAL(ibv_bind_mw(b->qp, mw, &bind), EINVAL);

	connect_sides(SIDE(), b);
	bind.bind_info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	EQUAL(ibv_bind_mw(b->qp, mw, &bind), EINVAL);
	EQUAL(mw->rkey, key);
}

CASE(unknown_rights, WINDOWS, .stock_fails = RXE)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = { .bind_info = second_page(b) };
	bind.bind_info.mw_access_flags |= 1 << 15;
	REFUSED(ibv_bind_mw(b->qp, mw, &bind));
	EXCHANGE(b);
}

CASE(type_2_local_invalidate, WINDOWS, .vary = EX)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
	for (int i = 0; i < 2; i++) {
		bind_type_2(b, mw, second_page(b));
		check_key(a, mw->rkey, true);
		struct ibv_send_wr wr = request(b, IBV_WR_LOCAL_INV, 6, NULL, 0);
		wr.invalidate_rkey = mw->rkey;
		OK(post_one(b, wr));
		EQUAL(SENT(b, 6).opcode, IBV_WC_LOCAL_INV);
	}
	check_key(a, mw->rkey, false);
	OK(ibv_dealloc_mw(mw));
}

static void send_with_invalidate(struct side *a, uint32_t key)
{
	struct ibv_send_wr wr = request(a, IBV_WR_SEND_WITH_INV, 1, ONE(a, 0, 8), 1);
	wr.invalidate_rkey = key;
	RECEIVE(a->peer, 2, 0, 100);
	OK(post_one(a, wr));
	EQUAL(SENT(a, 1).opcode, IBV_WC_SEND);
	struct ibv_wc wc = RECEIVED(a->peer, 2);
	EQUAL(wc.wc_flags, IBV_WC_WITH_INV);
	EQUAL(wc.invalidated_rkey, key);
}

CASE(type_2_remote_invalidate, WINDOWS, .vary = EX | SRQ, .stock_fails = RXE)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
	bind_type_2(b, mw, second_page(b));
	send_with_invalidate(a, mw->rkey);
	check_key(a, mw->rkey, false);
}

/* iWARP has no windows; it invalidates a region. */
CASE(region_remote_invalidate, .on = SIW, .vary = EX, .stock_fails = SIW)
{
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, ALL_ACCESS));
	struct ibv_send_wr wr = request(a, IBV_WR_SEND_WITH_INV, 1, ONE(a, 0, 8), 1);
	wr.invalidate_rkey = mr->rkey;
	RECEIVE(b, 2, 0, 100);
	OK(post_one(a, wr));
	SENT(a, 1);
	RECEIVED(b, 2);
	EXCHANGE(a);

	wr = request(a, IBV_WR_RDMA_READ, 3, ONE(a, 0, 8), 1);
	wr.wr.rdma.rkey = mr->rkey;
	OK(post_one(a, wr));
	CHECK(NEXT(a->send_cq).status != IBV_WC_SUCCESS);
}

CASE(unknown_type, WINDOWS, .stock_fails = RXE)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	static const int types[] = { 0, 3, 0x101 };
	for (int i = 0; i < LENGTH(types); i++)
		REFUSED(NOT_MADE(ibv_alloc_mw(pd, types[i])));
	OK(ibv_dealloc_pd(pd));
}

/* The rest hold on cards and on the direct device. rxe differs. */

CASE(an_access_stays_within_the_window, .on = DIRECT, .vary = EX)
{
	static const int offsets[] = { 4096 - 1, 8192 - 99, 8192 };
	for (int i = 0; i < LENGTH(offsets); i++) {
		PAIR();
		struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_1));
		bind_type_1(b, mw, second_page(b));
		uint8_t *last = b->buffer + 8192 - 100, *outside = b->buffer + offsets[i];
		check_remote_write(a, mw->rkey, (uintptr_t)last, last, true);
		check_remote_write(a, mw->rkey, (uintptr_t)outside, outside, false);
	}
}

static enum ibv_wc_status try_bind(struct side *b, struct ibv_mw *mw, uint32_t key,
				   struct ibv_mw_bind_info info)
{
	struct ibv_send_wr wr = request(b, IBV_WR_BIND_MW, 5, NULL, 0);
	wr.bind_mw = (__typeof__(wr.bind_mw)){ mw, key, info };
	OK(post_one(b, wr));
	return NEXT(b->send_cq).status;
}

CASE(a_window_stays_within_its_region, .on = DIRECT, .vary = EX)
{
	for (int side = 0; side < 2; side++) {
		PAIR(.bytes = 8192);
		struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
		struct ibv_mw_bind_info info = second_page(b);
		info.addr += side ? 1 : -4097;
		EQUAL(try_bind(b, mw, ibv_inc_rkey(mw->rkey), info), IBV_WC_MW_BIND_ERR);
	}
}

CASE(a_bind_takes_only_the_low_byte, .on = DIRECT, .vary = EX)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
	EQUAL(mw->rkey & 0xff, 0);
	OK(try_bind(b, mw, 0xabcdef5a, second_page(b)));
	check_key(a, mw->rkey | 0x5a, true);
	EQUAL(try_bind(b, mw, 0x5b, second_page(b)), IBV_WC_MW_BIND_ERR);
}

CASE(type_2_serves_one_qp, .on = DIRECT)
{
	PAIR();
	struct side *stranger = SIDE(), *sibling = SIDE(.pd = b->pd);
	connect_sides(stranger, sibling);
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
	bind_type_2(b, mw, second_page(b));
	check_remote_write(stranger, mw->rkey, (uintptr_t)b->buffer + 4096, b->buffer + 4096, false);
	check_key(a, mw->rkey, true);

	send_with_invalidate(a, mw->rkey);
	bind_type_2(b, mw, second_page(b));
	check_key(a, mw->rkey, true);
}
