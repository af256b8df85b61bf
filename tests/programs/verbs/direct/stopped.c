/* A peer that is passive, stopped or dead, at any instruction, holds up nobody. */
#include "device.h"

enum { SLOT = 8192 };

DIRECT_CASE(a_stopped_peer_is_served, .vary = EX | SRQ)
{
	bool child = split();
	struct side *s = meet(SIDE(.rnr_retry = NONE, .channel = true, .bytes = 2 * HUGE));
	int sizes[] = { SMALL, LARGE, HUGE };
	if (child) {
		for (int i = 0; i < 3; i++)
			RECEIVE(s, i, HUGE - 2 * SLOT + SLOT * i, sizes[i]);
		OK(ibv_req_notify_cq(s->recv_cq, 0));
		raise(SIGSTOP);
		CHECK(readable(s->channel->fd, patience()));
		for (int i = 0; i < 3; i++)
			expect_pattern(s, HUGE - 2 * SLOT + SLOT * i, sizes[i], i);
		exit(*(uint64_t *)s->buffer != 5);
	}
	await_stop();
	for (int i = 0; i < 3; i++)
		write_and_read_back(s, SLOT, sizes[i], 7);
	for (int i = 0; i < 3; i++)
		send_pattern(s, sizes[i], i);
	struct ibv_send_wr add = request(s, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, ONE(s, 0, 8), 1);
	add.wr.atomic.compare_add = 5;
	OK(post_one(s, add));
	SENT(s, 1);
	resume_child();
	await_exit();
}

/* The sender never calls a verb again, and its receives come only after it has stopped. */
DIRECT_CASE(a_request_needs_no_further_call, .vary = EX)
{
	for (int count = 1; count <= 200; count *= 3) {
		note("%d requests", count);
		bool child = split();
		struct side *s = meet(SIDE(.depth = 200, .bytes = 200 * SLOT));
		for (int id = 0; id < count; id++) {
			int bytes = id % 2 ? SMALL : LARGE;
			if (child) {
				fill(s->buffer + SLOT * id, bytes, id);
				POST(s, IBV_WR_SEND, id, SLOT * id, bytes);
			} else if (id < count / 2) {
				RECEIVE(s, id, SLOT * id, SLOT);
			}
		}
		if (child)
			raise(SIGSTOP);
		await_stop();
		for (int id = count / 2; id < count; id++)
			RECEIVE(s, id, SLOT * id, SLOT);
		for (int id = 0; id < count; id++)
			expect_pattern(s, SLOT * id, id % 2 ? SMALL : LARGE, id);
		kill_child();
		destroy_side(s);
	}
}

/* A receiver with an SRQ, and a second sender to it in the same process. */
struct hub {
	struct side *s, *local;
	int posted, completed;
};

static struct hub make_hub(void)
{
	struct hub hub = { .s = SIDE(.bytes = 32 * SLOT), .local = SIDE() };
	connect_sides(hub.local, SIDE(.pd = hub.s->pd, .cq = hub.s->recv_cq, .srq = hub.s->srq));
	return hub;
}

static void replenish(struct hub *hub)
{
	for (; hub->posted < hub->completed + 4; hub->posted++)
		RECEIVE(hub->s, hub->posted, SLOT * (8 + hub->posted % 8), SLOT);
}

/* Checks the next message, and says whether the local sender sent it. No receive may be skipped. */
static bool next_is_local(struct hub *hub, int bytes, unsigned seed)
{
	struct ibv_wc wc = RECEIVED(hub->s, hub->completed);
	bool local = wc.qp_num == hub->local->peer->qp->qp_num;
	EQUAL(wc.byte_len, bytes);
	CHECK(filled(hub->s->buffer + SLOT * (8 + hub->completed++ % 8), bytes, seed + local));
	return local;
}

/* Sends a message when asked, and stops after the number of instructions that it is told, if that is positive. */
static void send_when_asked(struct side *s, int bytes)
{
	for (long steps; (steps = hear());) {
		struct ibv_wc wc;
		fill(s->buffer, bytes, steps);
		stop_after(steps);
		POST(s, IBV_WR_SEND, 1, 0, bytes);
		int count = poll_some(s->send_cq, 1, &wc);
		stop_counting();
		OK((count ? wc : NEXT(s->send_cq)).status);
		say(0);
	}
	exit(0);
}

static void send_without_stopping(struct hub *hub, int bytes)
{
	replenish(hub);
	say(-1);
	hear();
	CHECK(!next_is_local(hub, bytes, -1));
}

static void hold_sender(int stride, bool kills)
{
	for (int bytes = SMALL; bytes <= LARGE; bytes += LARGE - SMALL) {
		struct hub hub = make_hub();
		bool held = true;
		long steps;
		for (steps = 1; held; steps += stride) {
			note("%d bytes, %ld instructions", bytes, steps);
			if (steps == 1 || kills) {
				if (split())
					send_when_asked(meet(SIDE()), bytes);
				set_state(hub.s, IBV_QPS_RESET);
				meet(hub.s);
				send_without_stopping(&hub, bytes);
			}
			replenish(&hub);
			say(steps);
			held = stops_or_speaks();
			if (held && kills)
				kill_child();
			else
				write_and_read_back(hub.s, 2 * SLOT, LARGE, steps);
			OK(ibv_dereg_mr(MADE(ibv_reg_mr(hub.s->pd, hub.s->buffer, 1, 0))));
			send_pattern(hub.local, bytes, steps + 1);
			bool arrived = !next_is_local(&hub, bytes, steps);
			CHECK(!arrived || next_is_local(&hub, bytes, steps));
			if (held && kills) {
				/* Its message comes whole or not at all, and then no later than this. */
				set_state(hub.s, IBV_QPS_ERR);
				send_pattern(hub.local, bytes, steps + 1);
				CHECK(next_is_local(&hub, bytes, steps) || (!arrived && next_is_local(&hub, bytes, steps)));
				continue;
			}
			resume_child();
			hear();
			CHECK(arrived || !next_is_local(&hub, bytes, steps));
		}
		CHECK(steps > 100 && stays_empty(hub.s->recv_cq));
		say(0);
		await_exit();
	}
}

DIRECT_CASE(a_sender_is_held, .with = SRQ)
{
	hold_sender(127, false);
}

DIRECT_CASE(a_sender_is_held_at_more_instructions, .with = SRQ, .slow = true)
{
	hold_sender(11, false);
}

DIRECT_CASE(a_sender_is_killed, .with = SRQ)
{
	hold_sender(131, true);
}

DIRECT_CASE(a_sender_is_killed_at_more_instructions, .with = SRQ, .slow = true)
{
	hold_sender(11, true);
}

/* The receiver is held as it polls one message and posts the next receive. */
static void hold_receiver(int stride)
{
	bool child = split();
	struct side *s = meet(SIDE());
	for (long steps = 1;; steps += stride) {
		note("%ld instructions", steps);
		if (child) {
			for (int i = 0; i < 3; i++)
				RECEIVE(s, steps + i, SLOT * i, SLOT);
			say(0);
			if (!hear())
				exit(0);
			stop_after(steps);
			RECEIVED(s, steps);
			RECEIVE(s, steps + 3, SLOT * 3, SLOT);
			stop_counting();
			say(0);
			CHECK(filled(s->buffer, SMALL, steps));
			for (int i = 1; i < 4; i++)
				expect_pattern(s, SLOT * i, i % 2 ? LARGE : SMALL, steps + i);
			continue;
		}
		hear();
		send_pattern(s, SMALL, steps);
		say(1);
		bool held = stops_or_speaks();
		send_pattern(s, LARGE, steps + 1);
		send_pattern(s, SMALL, steps + 2);
		write_and_read_back(s, 5 * SLOT, LARGE, steps);
		resume_child();
		hear();
		send_pattern(s, LARGE, steps + 3);
		if (!held) {
			CHECK(steps > 100);
			break;
		}
	}
	hear();
	say(0);
	await_exit();
}

DIRECT_CASE(a_receiver_is_held, .vary = EX | SRQ)
{
	hold_receiver(41);
}

DIRECT_CASE(a_receiver_is_held_at_more_instructions, .vary = EX | SRQ, .slow = true)
{
	hold_receiver(3);
}

static void add_one(struct side *s)
{
	struct ibv_send_wr add = request(s, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, ONE(s, 0, 8), 1);
	add.wr.atomic.compare_add = 1;
	OK(post_one(s, add));
}

/* Another QP adds to the same word meanwhile. Each add counts once, and sees a value of its own. */
static void hold_atomic(int stride)
{
	if (split()) {
		struct side *s = meet(SIDE());
		for (long steps; (steps = hear()); say(*(long *)s->buffer)) {
			stop_after(steps);
			add_one(s);
			stop_counting();
			SENT(s, 1);
		}
		exit(0);
	}
	struct side *s = meet(SIDE()), *local = SIDE(.pd = s->pd), *twin = SIDE(.pd = s->pd);
	twin->buffer = s->buffer;
	twin->mr = s->mr;
	connect_sides(local, twin);
	say(-1);
	EQUAL(hear(), 0);
	bool held = true;
	long steps;
	for (steps = 1; held; steps += stride) {
		note("%ld instructions", steps);
		long before = *(long *)s->buffer;
		say(steps);
		held = stops_or_speaks();
		add_one(local);
		SENT(local, 1);
		if (held)
			resume_child();
		EQUAL(hear() + *(long *)local->buffer, 2 * before + 1);
		EQUAL(*(long *)s->buffer, before + 2);
	}
	CHECK(steps > 300);
}

DIRECT_CASE(an_atomic_is_held)
{
	hold_atomic(23);
}

DIRECT_CASE(an_atomic_is_held_at_every_instruction, .slow = true)
{
	hold_atomic(1);
}
