/* A client is killed or stopped, or the device is killed, at a random moment of a checked stream. */
#include "stream.h"

#include <sys/syscall.h>
#include <time.h>

static int victim, blow;
static volatile sig_atomic_t struck;

static void strike(int signal)
{
	(void)signal;
	int saved = errno;
	struck = !syscall(SYS_pidfd_send_signal, victim, blow, NULL, 0);
	errno = saved;
}

/* From a timer, so that this process is at a random point too. */
static void strike_soon(int pidfd, int signal, uint64_t *seed)
{
	static timer_t timer;
	static pid_t timer_owner;
	victim = pidfd;
	blow = signal;
	struck = false;
	if (timer_owner != getpid()) {
		OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = strike, .sa_flags = SA_RESTART }, NULL));
		OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = SIGUSR1 }, &timer));
		timer_owner = getpid();
	}
	OK(timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 1 + draw(seed, 4000000) }, NULL));
}

static struct stream start_random_stream(uint64_t *seed)
{
	int slot = draw(seed, 4) ? 4096 : 300 << 10;
	return start_stream(slot, !draw(seed, 3));
}

static void strike_a_client(int stops, uint64_t *seed)
{
	bool child = split();
	struct stream stream = start_random_stream(seed), *t = &stream;
	if (child)
		RUN_UNTIL(t, true, t->failure);
	CHECK(!child);
	int pidfd = syscall(SYS_pidfd_open, other, 0);
	RUN_UNTIL(t, true, t->arrived > 10);
	for (int i = 0; i < stops; i++) {
		strike_soon(pidfd, SIGSTOP, seed);
		RUN_UNTIL(t, true, struck);
		await_stop();
		/* Ends whatever the peer was in the middle of. */
		OK(ibv_dereg_mr(MADE(ibv_reg_mr(t->s->pd, t->s->buffer, 1, 0))));
		for (int step = 0; step < 100; step++)
			advance(t, true);
		uint64_t goal = t->arrived + 24;
		resume_child();
		RUN_UNTIL(t, true, t->arrived > goal);
	}
	OK(t->failure);
	strike_soon(pidfd, SIGKILL, seed);
	RUN_UNTIL(t, true, struck);
	kill_child();
	RUN_UNTIL(t, true, t->failure);
	EQUAL(t->failure, IBV_WC_RETRY_EXC_ERR);
	/* Every request completes. An SRQ's receives stay. */
	RUN_UNTIL(t, false, t->completed == t->posted && (run.srq || t->arrived == t->receives));
	end_stream(t);
	close(pidfd);
}

static void strike_clients(int runs)
{
	/* Keeps one device through all the runs, so that whatever they leave in it adds up. */
	struct ibv_context *keeper = open_device();
	struct device_process device = device_of(keeper);
	long descriptors = entries_in("/proc/%d/fd", device.pid), own = entries_in("/proc/self/fd");
	long mappings = mappings_of(device.pid, "/memfd:", NULL), heap = 0;
	uint64_t seed = 1 + run.srq;
	for (int i = 0; i < runs; i++) {
		note("run %d", i);
		strike_a_client(i % 2 * 3, &seed);
		heap = i == 10 ? status_field(device.pid, "RssAnon") : heap;
	}
	EVENTUALLY(entries_in("/proc/%d/fd", device.pid) <= descriptors);
	EVENTUALLY(mappings_of(device.pid, "/memfd:", NULL) == mappings);
	/* In KiB. */
	CHECK(status_field(device.pid, "RssAnon") < heap + 400);
	/* One is the line to the last child. */
	EQUAL(entries_in("/proc/self/fd"), own + 1);
	OK(ibv_close_device(keeper));
	EQUAL(mappings_of(getpid(), "/memfd:ferroce", NULL), 0);
	await_device_exit(device);
}

static void strike_the_device(uint64_t *seed)
{
	bool child = split();
	struct stream stream = start_random_stream(seed), *t = &stream;
	struct device_process device = device_of(t->s->context);
	t->may_die = true;
	meet_up();
	if (!child) {
		RUN_UNTIL(t, true, t->arrived > 10);
		CHECK(!t->failure && !t->died);
		strike_soon(device.pidfd, SIGKILL, seed);
	}
	RUN_UNTIL(t, true, t->died);
	await_device_exit(device);
	/* What completed before is still right, and then both CQs give the error. */
	while (advance(t, false))
		;
	EQUAL(ibv_poll_cq(t->s->send_cq, 1, &(struct ibv_wc){ 0 }), -EIO);
	EQUAL(ibv_poll_cq(t->s->recv_cq, 1, &(struct ibv_wc){ 0 }), -EIO);
	OK(t->failure);
	EQUAL(NOT_MADE(ibv_alloc_pd(t->s->context)), EIO);
	meet_up();
	end_stream(t);
	if (child)
		exit(0);
	await_exit();
	EQUAL(mappings_of(getpid(), "/memfd:ferroce", NULL), 0);
}

static void strike_devices(int runs)
{
	uint64_t seed = 3 + run.srq;
	for (int i = 0; i < runs; i++) {
		note("run %d", i);
		strike_the_device(&seed);
	}
}

/* libibverbs reads it once. Without it a destroy on a device that has gone gives EIO, and frees nothing. */
static void allow_destroying(void)
{
	OK(setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1));
}

DIRECT_CASE(clients_are_killed_and_stopped, .vary = SRQ)
{
	strike_clients(30);
}

DIRECT_CASE(the_device_is_killed, .vary = SRQ)
{
	allow_destroying();
	strike_devices(20);
}

DIRECT_CASE(a_thousand_clients_are_killed_and_stopped, .vary = SRQ, .slow = true)
{
	strike_clients(500);
}

DIRECT_CASE(a_thousand_devices_are_killed, .vary = SRQ, .slow = true)
{
	allow_destroying();
	strike_devices(500);
}

/* A program that sleeps on either kind of event is woken, and one that only polls gets an error. */
DIRECT_CASE(sleepers_learn_of_the_devices_death, .vary = EX)
{
	PAIR(.channel = true);
	EXCHANGE(a);
	RECEIVE(b, 1, 0, SMALL);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	struct device_process device = device_of(a->context);
	signal_device(device, SIGKILL);
	await_device_exit(device);

	struct ibv_cq *cq;
	struct ibv_async_event event;
	EQUAL(ibv_get_cq_event(b->channel, &cq, &(void *){ NULL }), -1);
	CHECK(ibv_get_async_event(b->context, &event) || event.event_type == IBV_EVENT_DEVICE_FATAL);
	EQUAL(run.ex ? ibv_start_poll((struct ibv_cq_ex *)b->recv_cq, &(struct ibv_poll_cq_attr){ 0 }) :
		       -ibv_poll_cq(b->recv_cq, 1, &(struct ibv_wc){ 0 }), EIO);
	EQUAL(post_one(a, request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, 8), 1)), EIO);
	EQUAL(receive_list(b, 2, ONE(b, 0, 8), 1), EIO);

	/* The next open starts a new device. */
	struct side *c = SIDE(), *d = SIDE();
	connect_sides(c, d);
	EXCHANGE(c);
}
