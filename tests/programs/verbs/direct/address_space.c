/* Nothing is pinned: a private region follows the address space that registered it. */
#include "device.h"

#include <sys/mman.h>
#include <sys/resource.h>

DIRECT_CASE(no_memory_is_locked)
{
	enum { BYTES = 1 << 30 };
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, 0 }));
	PAIR(.bytes = BYTES);
	write_and_read_back(a, BYTES - LARGE, LARGE, 1);
	CHECK(filled(b->buffer + BYTES - LARGE, LARGE, 1));
	EQUAL(status_field(getpid(), "VmLck") + status_field(getpid(), "VmPin"), 0);
	CHECK(status_field(getpid(), "VmRSS") < 64 << 10);
}

DIRECT_CASE(a_region_follows_new_pages)
{
	PAIR();
	for (int replaced = 0; replaced < 2; replaced++) {
		write_and_read_back(a, 0, LARGE, 1);
		if (replaced)
			CHECK(mmap(b->buffer, b->shape.bytes, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == b->buffer);
		else
			OK(madvise(b->buffer, b->shape.bytes, MADV_DONTNEED));
		CHECK(zeroed(b->buffer, LARGE));
		write_and_read_back(a, 0, LARGE, 2);
		CHECK(filled(b->buffer, LARGE, 2));
	}
}

/* Whoever posts or polls, the bytes are the parent's. */
DIRECT_CASE(a_private_region_stays_with_its_registrar, .vary = SRQ)
{
	PAIR();
	EXCHANGE(a);
	for (int bytes = SMALL; bytes <= LARGE; bytes += LARGE - SMALL)
		for (int child_posts = 0; child_posts < 2; child_posts++) {
			note("%d bytes, the %s posts", bytes, child_posts ? "child" : "parent");
			memset(a->buffer, 0, LARGE);
			memset(b->buffer, 0, LARGE);
			RECEIVE(b, 1, 0, LARGE);
			bool child = split();
			if (!child)
				fill(a->buffer, bytes, 1);
			meet_up();
			if (child == child_posts) {
				POST(a, IBV_WR_SEND, 1, 0, bytes);
				SENT(a, 1);
			}
			meet_up();
			if (child) {
				RECEIVED(b, 1);
				exit(!zeroed(b->buffer, LARGE));
			}
			await_exit();
			CHECK(filled(b->buffer, bytes, 1));
		}
	EXCHANGE(a);
}

DIRECT_CASE(a_child_disturbs_nothing)
{
	PAIR(.channel = true);
	EXCHANGE(a);
	RECEIVE(b, 1, 0, SMALL);
	if (split()) {
		struct side *c = SIDE(.pd = a->pd), *d = SIDE(.pd = b->pd);
		connect_sides(c, d);
		EXCHANGE(c);
		write_and_read_back(c, 0, LARGE, 1);
		destroy_side(c);
		destroy_side(d);
		OK(ibv_close_device(a->context));
		OK(ibv_close_device(b->context));
		exit(0);
	}
	await_exit();
	send_pattern(a, SMALL, 1);
	expect_pattern(b, 0, SMALL, 1);
	write_and_read_back(b, 0, LARGE, 2);
}

enum damage { UNMAPPED, NO_RIGHTS, READ_ONLY, TRUNCATED, DAMAGES };

static const struct access {
	enum ibv_wr_opcode opcode;
	int bytes;
	bool at_responder, is_written;
	enum ibv_wc_status status;
} accesses[] = {
	{ IBV_WR_SEND, 257, false, false, IBV_WC_LOC_PROT_ERR },
	{ IBV_WR_SEND, 257, true, true, IBV_WC_REM_OP_ERR },
	{ IBV_WR_RDMA_WRITE, LARGE, false, false, IBV_WC_LOC_PROT_ERR },
	{ IBV_WR_RDMA_WRITE, 8, true, true, IBV_WC_REM_ACCESS_ERR },
	{ IBV_WR_RDMA_WRITE, HUGE, true, true, IBV_WC_REM_ACCESS_ERR },
	{ IBV_WR_RDMA_READ, LARGE, false, true, IBV_WC_LOC_PROT_ERR },
	{ IBV_WR_RDMA_READ, LARGE, true, false, IBV_WC_REM_ACCESS_ERR },
	{ IBV_WR_ATOMIC_FETCH_AND_ADD, 8, false, true, IBV_WC_LOC_PROT_ERR },
	{ IBV_WR_ATOMIC_FETCH_AND_ADD, 8, true, true, IBV_WC_REM_ACCESS_ERR },
};

/* Only the last page that the request uses is damaged. */
static void access_damaged_memory(const struct access *access, enum damage damage)
{
	bool responder = split();
	struct side *s = SIDE(.bytes = HUGE);
	int file = damage == TRUNCATED ? share_buffer(s) : -1, last = (access->bytes - 1) & ~4095;
	meet(s);
	if (responder)
		RECEIVE(s, 1, 0, HUGE);
	else
		write_and_read_back(s, 0, LARGE, 1);
	meet_up();
	if (responder == access->at_responder)
		OK(damage == UNMAPPED  ? munmap(s->buffer + last, 4096) :
		   damage == TRUNCATED ? ftruncate(file, last) :
					 mprotect(s->buffer + last, 4096, damage == READ_ONLY ? PROT_READ : PROT_NONE));
	meet_up();
	if (!responder) {
		struct ibv_send_wr wr = request(s, access->opcode, 1, ONE(s, 0, access->bytes), 1);
		if (access->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
			wr.wr.atomic.compare_add = 1;
		OK(post_one(s, wr));
		EXPECT(s->send_cq, 1, access->status);
	} else if (access->status == IBV_WC_REM_OP_ERR) {
		EXPECT(s->recv_cq, 1, IBV_WC_LOC_PROT_ERR);
	}
	meet_up();
	destroy_side(s);
	if (responder)
		exit(0);
	await_exit();
}

DIRECT_CASE(missing_memory_gives_an_error_completion)
{
	for (int i = 0; i < LENGTH(accesses); i++)
		for (enum damage damage = 0; damage < DAMAGES; damage++) {
			note("access %d, damage %d", i, damage);
			if (damage != READ_ONLY || accesses[i].is_written)
				access_damaged_memory(&accesses[i], damage);
		}
}
