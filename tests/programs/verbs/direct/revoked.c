/* Once access has ended no byte lands, and until then bytes land in order. */
#include "device.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum way { DEREGISTER, TAKE_RIGHTS, INVALIDATE, FREE_WINDOW, FAIL_QP, RESET_QP, DESTROY_QP, CLOSE_DEVICE, WAYS };

/* One end of a connection whose receiver will end the sender's access. */
struct target {
	struct side *s;
	struct ibv_mw *window;
	enum way way;
};

static struct target connect_target(bool child, enum way way, int bytes, bool shared)
{
	struct target t = { .s = SIDE(.bytes = bytes, .timeout = 1, .retry_cnt = NONE), .way = way };
	struct side *s = t.s;
	if (shared)
		share_buffer(s);
	meet(s);
	if (way != INVALIDATE && way != FREE_WINDOW)
		return t;
	if (child) {
		s->peer->mr->rkey = hear();
		return t;
	}
	t.window = MADE(ibv_alloc_mw(s->pd, IBV_MW_TYPE_2));
	struct ibv_send_wr bind = request(s, IBV_WR_BIND_MW, 1, NULL, 0);
	bind.bind_mw.mw = t.window;
	bind.bind_mw.rkey = t.window->rkey = ibv_inc_rkey(t.window->rkey);
	bind.bind_mw.bind_info = (struct ibv_mw_bind_info){ s->mr, (uintptr_t)s->buffer, bytes, IBV_ACCESS_REMOTE_WRITE };
	OK(post_one(s, bind));
	SENT(s, 1);
	say(t.window->rkey);
	return t;
}

/* Ends the sender's access, and then clears the buffer. */
static void revoke_access(struct target *t)
{
	struct side *s = t->s;
	struct ibv_send_wr invalidate = request(s, IBV_WR_LOCAL_INV, 1, NULL, 0);
	switch (t->way) {
	case DEREGISTER:
		OK(ibv_dereg_mr(s->mr));
		s->mr = NULL;
		break;
	case TAKE_RIGHTS:
		OK(ibv_rereg_mr(s->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
		break;
	case INVALIDATE:
		invalidate.invalidate_rkey = t->window->rkey;
		OK(post_one(s, invalidate));
		SENT(s, 1);
		break;
	case FREE_WINDOW:
		OK(ibv_dealloc_mw(t->window));
		t->window = NULL;
		break;
	case FAIL_QP:
	case RESET_QP:
		set_state(s, t->way == FAIL_QP ? IBV_QPS_ERR : IBV_QPS_RESET);
		break;
	case DESTROY_QP:
		OK(ibv_destroy_qp(s->qp));
		s->qp = NULL;
		break;
	default:
		OK(ibv_close_device(s->context));
	}
	/* From the end, which a copy that was still running would reach last. */
	for (int at = s->shape.bytes; at; at -= 4096)
		memset(s->buffer + at - 4096, 0, 4096);
}

static void check_and_destroy(struct target *t)
{
	struct side *s = t->s;
	/* A poll may not bring a message in either. */
	if (t->way != CLOSE_DEVICE && t->way != FAIL_QP)
		poll_some(s->recv_cq, 4, (struct ibv_wc[4]){ { 0 } });
	CHECK(zeroed(s->buffer, s->shape.bytes));
	if (t->window)
		OK(ibv_dealloc_mw(t->window));
	if (t->way != CLOSE_DEVICE)
		destroy_side(s);
}

static void write_until_refused(struct side *s, enum way way, int bytes)
{
	memset(s->buffer, 1, bytes);
	struct ibv_wc wc;
	for (int i = 0; i < 3; i++)
		POST(s, IBV_WR_RDMA_WRITE, 1, 0, bytes);
	do
		POST(s, IBV_WR_RDMA_WRITE, 1, 0, bytes);
	while (!(wc = NEXT(s->send_cq)).status);
	EQUAL(wc.status, way < FAIL_QP ? IBV_WC_REM_ACCESS_ERR : IBV_WC_RETRY_EXC_ERR);
	exit(0);
}

static void revoke_under_a_stream(enum way way, int round, void (*once_connected)(void))
{
	uint64_t seed = round * WAYS + way;
	note("way %d, round %d", way, round);
	bool child = split();
	struct target t = connect_target(child, way, HUGE, round / 2 % 2);
	if (once_connected)
		once_connected();
	if (child)
		write_until_refused(t.s, way, round % 2 ? HUGE : 3000);
	EVENTUALLY(*(volatile uint8_t *)t.s->buffer);
	usleep(draw(&seed, 2000));
	revoke_access(&t);
	await_exit();
	check_and_destroy(&t);
}

DIRECT_CASE(under_a_stream)
{
	for (int round = 0; round < 8; round++)
		for (enum way way = 0; way < WAYS; way++)
			revoke_under_a_stream(way, round, NULL);
}

static void enter_an_empty_root(void)
{
	enter_namespaces(0);
	OK(chroot("empty"));
	OK(chdir("/"));
}

DIRECT_CASE(under_a_stream_after_chroot)
{
	OK(mkdir("empty", 0700));
	for (int round = 0; round < 12; round++) {
		if (split()) {
			revoke_under_a_stream(DEREGISTER, round, enter_an_empty_root);
			exit(0);
		}
		await_exit();
	}
	OK(rmdir("empty"));
}

/* False once the sender gets through its post in fewer instructions. */
static bool revoke_from_a_held_sender(enum way way, enum ibv_wr_opcode opcode, int bytes, long steps)
{
	note("way %d, opcode %d, %d bytes, %ld instructions", way, opcode, bytes, steps);
	bool child = split();
	struct target t = connect_target(child, way, 8192, false);
	struct side *s = t.s;
	if (child) {
		fill(s->buffer, bytes, 1);
		hear();
		POST(s, opcode, 1, 0, bytes);
		SENT(s, 1);
		stop_after(steps);
		POST(s, opcode, 2, 0, bytes);
		stop_counting();
		say(0);
		EQUAL(NEXT(s->send_cq).wr_id, 2);
		exit(0);
	}
	RECEIVE(s, 1, 0, bytes);
	RECEIVE(s, 2, 0, bytes);
	say(0);
	bool held = stops_or_speaks();
	if (opcode == IBV_WR_SEND)
		RECEIVED(s, 1);
	revoke_access(&t);
	resume_child();
	await_exit();
	check_and_destroy(&t);
	return held;
}

static void from_a_held_sender(int stride)
{
	const enum way for_sends[] = { DEREGISTER, TAKE_RIGHTS, RESET_QP, DESTROY_QP };
	int n = 0;
	while (revoke_from_a_held_sender(n % WAYS, IBV_WR_RDMA_WRITE, LARGE, 1 + n * stride))
		n++;
	CHECK(n >= WAYS);
	for (int bytes = SMALL; bytes <= LARGE; bytes += LARGE - SMALL)
		for (n = 0; revoke_from_a_held_sender(for_sends[n % 4], IBV_WR_SEND, bytes, 1 + n * stride);)
			n++;
}

DIRECT_CASE(from_a_held_sender)
{
	from_a_held_sender(101);
}

DIRECT_CASE(from_a_sender_held_at_more_instructions, .slow = true)
{
	from_a_held_sender(11);
}

/* This process keeps the context open, so the device is not told of the peer's end. */
static void write_to_a_replaced_peer(void (*replace)(uint8_t *target))
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	uint8_t *target = pages(LARGE);
	bool child = split();
	struct side *s = meet(SIDE(.pd = child ? pd : NULL, .timeout = 1, .retry_cnt = NONE));
	if (child) {
		say(MADE(ibv_reg_mr(pd, target, LARGE, ALL_ACCESS))->rkey);
		hear();
		execlp("sleep", "sleep", "1000", NULL);
		FAIL("cannot run sleep");
	}
	s->peer->buffer = target;
	s->peer->mr->rkey = hear();
	for (int i = 0; i < 3; i++)
		write_and_read_back(s, 0, LARGE, i);
	replace(target);
	POST(s, IBV_WR_RDMA_WRITE, 1, 0, LARGE);
	EXPECT(s->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
}

static void give_its_id_to_a_bystander(uint8_t *target)
{
	pid_t peer = other;
	char last[20];
	kill_child();
	sprintf(last, "%d", peer - 1);
	write_file("/proc/sys/kernel/ns_last_pid", last);
	if (split()) {
		hear();
		exit(!zeroed(target, LARGE));
	}
	EQUAL(other, peer);
}

DIRECT_CASE(a_bystander_takes_the_peers_id)
{
	/* A network namespace has a device of its own, which then shares these process ids. */
	enter_namespaces(CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET);
	if (!split())
		return await_exit();
	OK(mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL));
	write_to_a_replaced_peer(give_its_id_to_a_bystander);
	say(0);
	await_exit();
}

static void have_it_exec(uint8_t *target)
{
	(void)target;
	say(0);
	EVENTUALLY(mappings_of(other, "bin/sleep", NULL));
}

DIRECT_CASE(the_peer_runs_another_program)
{
	write_to_a_replaced_peer(have_it_exec);
	kill_child();
}

/* The receiver watches the last byte of a write, or of a second write behind it. */
DIRECT_CASE(the_last_byte_lands_last)
{
	const int sizes[] = { 9, 63, SMALL, 2049, LARGE, 65536, 300001, HUGE };
	for (int shared = 0; shared < 2; shared++) {
		bool child = split();
		struct side *s = SIDE(.bytes = HUGE + 4096);
		if (shared)
			share_buffer(s);
		meet(s);
		for (int round = 0; round < 160; round++) {
			int bytes = sizes[round % LENGTH(sizes)], parts = 1 + round / LENGTH(sizes) % 2;
			uint8_t mark = 1 + round;
			note("%d bytes in %d writes, shared %d", bytes, parts, shared);
			memset(s->buffer, child ? mark : 0, bytes);
			meet_up();
			if (child) {
				struct ibv_sge sges[] = { SGE(s, 0, bytes - (parts - 1)), SGE(s, bytes - 1, 1) };
				struct ibv_send_wr wrs[2], *bad;
				for (int i = 0; i < parts; i++)
					wrs[i] = request(s, IBV_WR_RDMA_WRITE, i, &sges[i], 1);
				wrs[1].wr.rdma.remote_addr += bytes - 1;
				CHAIN(wrs, parts);
				OK(try_post(s, wrs, &bad));
				for (int i = 0; i < parts; i++)
					SENT(s, i);
				continue;
			}
			for (int spins = 1; __atomic_load_n(&s->buffer[bytes - 1], __ATOMIC_ACQUIRE) != mark; spins++)
				if (spins % 100000 == 0)
					sched_yield();
			for (int at = bytes - 1; at >= 0; at -= at > bytes - 64 ? 1 : 61)
				EQUAL(((volatile uint8_t *)s->buffer)[at], mark);
		}
		meet_up();
		if (child)
			exit(0);
		await_exit();
	}
}
