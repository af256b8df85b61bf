/* The direct path under a peer that is killed or stopped at a random moment, or writes garbage. */
#include "direct/path.h"

#include <sched.h>
#include <time.h>

enum { WINDOW = 8, SLOT = 4096, SOURCES = 0, RECEIVES = WINDOW, WRITES = 2 * WINDOW, WRITE_SLOTS = 32 };
enum { SCRATCH = WRITES + WRITE_SLOTS, COUNTER = SCRATCH + 2, SLOTS };

/* Both processes run the same checked stream at each other. */
struct stream {
	struct side *s;
	uint64_t posted, completed, atomics, arrived, next_message;
	bool failed;
	enum ibv_wc_status failure;
};

static enum ibv_wr_opcode opcode_of(uint64_t n)
{
	if (n % 211 == 100)
		return IBV_WR_ATOMIC_FETCH_AND_ADD;
	static const enum ibv_wr_opcode cycle[] = {
		IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND_WITH_IMM, IBV_WR_SEND,
		IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND,
	};
	return cycle[n % LENGTH(cycle)];
}

static int size_of(uint64_t n)
{
	enum ibv_wr_opcode opcode = opcode_of(n);
	if (opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_READ)
		return 700;
	return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : n % 3 ? 1 + n % 190 : 200 + n % 1500;
}

static uint8_t *slot(struct stream *t, int index)
{
	return t->s->buffer + SLOT * index;
}

static void post_next(struct stream *t)
{
	uint64_t n = t->posted++;
	enum ibv_wr_opcode opcode = opcode_of(n);
	fill(slot(t, SOURCES + n % WINDOW), size_of(n), n);
	struct ibv_send_wr wr = request(t->s, opcode, n, ONE(t->s, SLOT * (SOURCES + n % WINDOW), size_of(n)), 1);
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr += SLOT * COUNTER;
		wr.wr.atomic.compare_add = 1;
	} else {
		/* Two scratch slots, since the kernel may repeat a read after the next write. */
		bool announced = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
		wr.wr.rdma.remote_addr += SLOT * (announced ? WRITES + n / 7 % WRITE_SLOTS : SCRATCH + n / 7 % 2);
	}
	OK(post_one(t->s, wr));
}

static void check_sent(struct stream *t, struct ibv_wc wc)
{
	uint64_t n = t->completed++;
	EQUAL(wc.wr_id, n);
	uint8_t *data = slot(t, SOURCES + n % WINDOW);
	if (wc.status || t->failed) {
		CHECK(wc.status && (!t->failed || wc.status == IBV_WC_WR_FLUSH_ERR));
		t->failure = t->failed ? t->failure : wc.status;
		t->failed = true;
	} else if (opcode_of(n) == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		EQUAL(*(uint64_t *)data, t->atomics++);
	} else if (opcode_of(n) == IBV_WR_RDMA_READ && opcode_of(n - 1) == IBV_WR_RDMA_WRITE) {
		CHECK(filled(data, size_of(n), n - 1));
	}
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
	EQUAL(wc.byte_len, size_of(n));
	CHECK(filled(slot(t, written ? WRITES + n / 7 % WRITE_SLOTS : RECEIVES + id % WINDOW), size_of(n), n));
}

static void post_receive(struct stream *t, uint64_t id)
{
	RECEIVE(t->s, id, SLOT * (RECEIVES + id % WINDOW), SLOT);
}

/* True if anything happened. */
static bool advance(struct stream *t, bool posts)
{
	struct ibv_wc wc;
	bool busy = false;
	if (posts && !t->failed && t->posted < t->completed + WINDOW) {
		post_next(t);
		busy = true;
	}
	if (poll_some(t->s->send_cq, 1, &wc)) {
		check_sent(t, wc);
		busy = true;
	}
	if (poll_some(t->s->recv_cq, 1, &wc)) {
		check_received(t, wc);
		if (!wc.status)
			post_receive(t, wc.wr_id + WINDOW);
		busy = true;
	}
	return busy;
}

#define RUN_UNTIL(t, posts, condition)                      \
	for (int idle_ = 0; !(condition);)                  \
		if (advance(t, posts))                      \
			idle_ = 0;                          \
		else if (!wait_longer(idle_++))             \
			FAIL("%s never held", #condition)

static volatile sig_atomic_t blow, struck;

static void strike(int signal)
{
	(void)signal;
	kill(other, blow);
	struck = true;
}

static void strike_soon(int signal, uint64_t *seed)
{
	blow = signal;
	struck = false;
	OK(sigaction(SIGVTALRM, &(struct sigaction){ .sa_handler = strike, .sa_flags = SA_RESTART }, NULL));
	static timer_t timer;
	static bool made;
	if (!made)
		OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGVTALRM }, &timer));
	made = true;
	OK(timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 1 + draw(seed, 8000000) }, NULL));
}

/* False if the connection timed out too early to show anything, as it may on a loaded machine. */
static bool survive(bool stops, uint64_t *seed)
{
	bool child = split();
	struct side *s = meet(SIDE(.depth = WINDOW + 1, .bytes = SLOT * SLOTS, .timeout = 13, .retry_cnt = 2));
	struct stream stream = { .s = s }, *t = &stream;
	for (int id = 0; id < WINDOW; id++)
		post_receive(t, id);
	meet_up();
	while (child)
		if (!advance(t, true))
			sched_yield();

	RUN_UNTIL(t, true, t->arrived > 10 || t->failed);
	for (int i = 0; stops && i < 3; i++) {
		strike_soon(SIGSTOP, seed);
		RUN_UNTIL(t, true, struck);
		await_stop();
		/* Waits for whatever the peer was in the middle of. */
		OK(ibv_dereg_mr(MADE(ibv_reg_mr(s->pd, s->buffer, 1, 0))));
		for (int step = 0; step < 100; step++)
			advance(t, true);
		uint64_t goal = t->arrived + 3 * WINDOW;
		OK(kill(other, SIGCONT));
		RUN_UNTIL(t, true, t->arrived > goal || t->failed);
	}
	bool in_time = !t->failed;
	strike_soon(SIGKILL, seed);
	RUN_UNTIL(t, true, struck);
	kill_child();
	RUN_UNTIL(t, true, t->failed && t->completed == t->posted);
	EQUAL(t->failure, IBV_WC_RETRY_EXC_ERR);
	if (!run.srq) {
		while (advance(t, false))
			;
		post_receive(t, ~0ull);
		struct ibv_wc wc;
		while ((wc = NEXT(s->recv_cq)).wr_id != ~0ull)
			check_received(t, wc);
	}
	destroy_side(s);
	return in_time;
}

static void storm(int runs)
{
	set_direct(true);
	uint64_t seed = 1;
	long shared = proc_field("/proc/meminfo", "Shmem:");
	int telling = 0;
	for (int i = 0; i < runs; i++) {
		note("run %d", i);
		telling += survive(i % 2, &seed);
	}
	CHECK(telling > runs / 2);
	EQUAL(shared_mappings(NULL), 0);
	/* In KiB. The kernel's count lags a little. */
	EVENTUALLY(proc_field("/proc/meminfo", "Shmem:") - shared < 200);
	OK(system("! grep OFDLCK /proc/locks && [ -z \"$(ls -A /dev/shm)\" ]"));
}

DIRECT_CASE(kills_and_stops, .vary = SRQ)
{
	storm(6);
}

DIRECT_CASE(a_thousand_kills_and_stops, .slow = true, .vary = SRQ)
{
	storm(500);
}

static uint64_t garbage_seed;

/* Aims at the words that are in use, since most of the memory never is. */
static void scribble(uint8_t *start, size_t length)
{
	uint64_t *words = (uint64_t *)start, *seed = &garbage_seed;
	uint32_t style = draw(seed, 24);
	if (style < 2)
		memset(start, style ? 0xff : 0, length);
	for (size_t i = 0; i < length / 8 && style >= 2 && style < 12; i++) {
		if (style > 2 && ((!words[i] && i >= 64) || draw(seed, 40)))
			continue;
		uint64_t any = (uint64_t)draw(seed, ~0u) << 33 ^ draw(seed, ~0u);
		words[i] = style % 2 ? words[i] ^ 1ull << draw(seed, style == 3 ? 64 : 20) : any;
	}
}

/* Completions mean nothing here, so neither side looks at them. */
static void churn(struct side *s, uint64_t *seed)
{
	struct ibv_wc wc[4];
	for (int i = 0; i < 24; i++) {
		receive_list(s, 0, ONE(s, 0, SLOT), 1);
		enum ibv_wr_opcode opcode = i % 12 == 11 ? IBV_WR_ATOMIC_FETCH_AND_ADD : draw(seed, IBV_WR_RDMA_READ + 1);
		int size = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : draw(seed, 2) ? 64 : SLOT;
		post_one(s, request(s, opcode, 0, ONE(s, 0, size), 1));
		CHECK(poll_some(s->send_cq, 4, wc) >= 0);
		if (draw(seed, 2))
			CHECK(poll_some(s->recv_cq, 4, wc) >= 0);
	}
}

static void garbage(int rounds)
{
	enum { MOAT = 1 << 20 };
	set_direct(true);
	uint8_t *land = pages(2 * MOAT + SLOT);
	for (int round = 0; round < rounds; round++) {
		note("round %d", round);
		uint64_t seed = garbage_seed = round;
		bool child = split();
		struct side *s = SIDE(.channel = true, .timeout = 8, .retry_cnt = 1);
		OK(ibv_dereg_mr(s->mr));
		uint8_t *buffer = s->buffer;
		s->buffer = memset(land + MOAT, 0xaa, SLOT);
		s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, SLOT, ALL_ACCESS));
		meet(s);
		for (int step = 0; step < 5; step++) {
			OK(ibv_req_notify_cq(s->recv_cq, 0));
			churn(s, &seed);
			if (child)
				CHECK(shared_mappings(scribble));
			meet_up();
		}
		churn(s, &seed);
		meet_up();
		s->buffer = buffer;
		destroy_side(s);
		CHECK(zeroed(land, MOAT) && zeroed(land + MOAT + SLOT, MOAT));
		if (child)
			exit(0);
		await_exit();
	}
}

DIRECT_CASE(garbage, .vary = SRQ)
{
	garbage(4);
}

DIRECT_CASE(much_garbage, .slow = true, .vary = SRQ)
{
	garbage(200);
}
