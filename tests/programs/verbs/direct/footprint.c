/* What the direct device adds to a process and to the machine, and that all of it goes again. */
#include "device.h"

#include <dirent.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>

static void work(struct side *a)
{
	OK(ibv_req_notify_cq(a->peer->recv_cq, 0));
	EXCHANGE(a);
	write_and_read_back(a, 0, LARGE, 1);
	POST(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0, 8);
	SENT(a, 1);
}

DIRECT_CASE(no_thread_handler_timer_or_child, .vary = EX | SRQ)
{
	/* A SIGCHLD would stay pending. */
	sigset_t signals;
	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	OK(sigprocmask(SIG_BLOCK, &signals, NULL));
	const char *masks[] = { "SigCgt", "SigIgn", "SigBlk" };
	long before[LENGTH(masks)];
	for (int i = 0; i < LENGTH(masks); i++)
		before[i] = status_field(getpid(), masks[i]);
	alarm(0);

	PAIR(.channel = true);
	work(a);

	EQUAL(status_field(getpid(), "Threads"), 1);
	for (int i = 0; i < LENGTH(masks); i++)
		EQUAL(status_field(getpid(), masks[i]), before[i]);
	OK(sigpending(&signals));
	CHECK(sigisemptyset(&signals));
	CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
	for (int which = ITIMER_REAL; which <= ITIMER_PROF; which++) {
		struct itimerval timer;
		OK(getitimer(which, &timer));
		CHECK(!timerisset(&timer.it_value));
	}
	/* The kernel numbers a process's timers from 0. */
	timer_t first;
	OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_notify = SIGEV_NONE }, &first));
	CHECK(!first);
}

/* The harness's own waits would be cancellation points. */
static enum ibv_wc_status spin_for(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	while (!poll_some(cq, 1, &wc))
		sched_yield();
	return wc.status;
}

static void *work_while_cancelled(void *side)
{
	struct side *a = side, *b = a->peer;
	OK(pthread_cancel(pthread_self()));
	for (int round = 0; round < 6; round++) {
		OK(ibv_req_notify_cq(b->recv_cq, 0));
		if (round % 3)
			RECEIVE(b, 1, 0, LARGE);
		POST(a, IBV_WR_SEND, 1, 0, round % 2 ? SMALL : LARGE);
		if (!(round % 3))
			RECEIVE(b, 1, 0, LARGE);
		POST(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0, 8);
		OK(spin_for(a->send_cq) | spin_for(a->send_cq) | spin_for(b->recv_cq));
	}
	break_qp(a, 2);
	EQUAL(spin_for(a->send_cq), IBV_WC_LOC_PROT_ERR);
	RECEIVE(a, 3, 0, SMALL);
	EQUAL(spin_for(a->recv_cq), IBV_WC_WR_FLUSH_ERR);
	return side;
}

DIRECT_CASE(no_cancellation_point, .vary = EX)
{
	PAIR(.channel = true);
	pthread_t thread;
	void *result;
	OK(pthread_create(&thread, NULL, work_while_cancelled, a));
	OK(pthread_join(thread, &result));
	CHECK(result == a);
}

static long wake_ups(pid_t pid)
{
	return status_field(pid, "voluntary_ctxt_switches") + status_field(pid, "nonvoluntary_ctxt_switches");
}

static bool sleeps_through_half_a_second(pid_t pid)
{
	clockid_t clock;
	struct timespec before, after;
	OK(clock_getcpuclockid(pid, &clock));
	long count = wake_ups(pid);
	OK(clock_gettime(clock, &before));
	usleep(500000);
	OK(clock_gettime(clock, &after));
	return wake_ups(pid) == count && !memcmp(&before, &after, sizeof before);
}

/* Receives are posted, CQs armed, one QP has failed and one peer has died. */
DIRECT_CASE(idle_it_uses_no_cpu, .vary = SRQ)
{
	bool child = split();
	struct side *widow = meet(SIDE());
	write_and_read_back(widow, child ? 0 : LARGE, LARGE, 1);
	meet_up();
	if (child)
		pause();
	kill_child();
	PAIR(.channel = true);
	work(a);
	work(b);
	RECEIVE(a, 1, 0, SMALL);
	OK(ibv_req_notify_cq(a->recv_cq, 0));
	break_qp(b, 1);
	EXPECT(b->send_cq, 1, IBV_WC_LOC_PROT_ERR);

	pid_t device = device_of(a->context).pid;
	/* Its last timers may still have to run out. */
	usleep(50000);
	for (int tries = 0; !sleeps_through_half_a_second(device); tries++)
		CHECK(tries < 5);
}

static bool is_listed(const char *table, const char *inode)
{
	FILE *file = MADE(fopen(table, "r"));
	bool found = false;
	for (char word[200]; fscanf(file, "%199s", word) == 1;)
		found |= !strcmp(word, inode);
	fclose(file);
	return found;
}

/* Its memory has no name by which another user could open it. */
DIRECT_CASE(no_network_socket_and_no_file)
{
	PAIR(.channel = true);
	work(a);
	char path[40];
	sprintf(path, "/proc/%d/fd", device_of(a->context).pid);
	DIR *folder = MADE(opendir(path));
	int sockets = 0;
	for (struct dirent *entry; (entry = readdir(folder));) {
		char target[200] = "", inode[30];
		if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) < 0)
			continue;
		note("%s", target);
		if (sscanf(target, "socket:[%29[0-9]]", inode) == 1) {
			CHECK(is_listed("/proc/net/unix", inode) || is_listed("/proc/net/netlink", inode));
			sockets++;
		} else if (target[0] == '/') {
			CHECK(strstr(target, "/memfd:") == target || strstr(target, "/proc/") == target ||
			      !strcmp(target, "/dev/null"));
		}
	}
	CHECK(sockets >= 3);
}

DIRECT_CASE(nothing_outlives_its_users)
{
	enum { CLOSES, EXITS, IS_KILLED, EXECS, WAYS };
	long files = entries_in(".");
	for (int way = 0; way < WAYS; way++) {
		note("way %d", way);
		bool child = split();
		struct side *s = meet(SIDE(.channel = true));
		struct device_process device = device_of(s->context);
		write_and_read_back(s, child ? 0 : LARGE, LARGE, 1);
		meet_up();
		if (child) {
			if (way == CLOSES)
				destroy_side(s);
			if (way == EXECS)
				execlp("sleep", "sleep", "1000", NULL);
			while (way != EXITS)
				pause();
			exit(0);
		}
		if (way == IS_KILLED)
			kill_child();
		destroy_side(s);
		EQUAL(mappings_of(getpid(), "/memfd:ferroce", NULL), 0);
		await_device_exit(device);
		if (way != IS_KILLED)
			way == EXITS ? await_exit() : kill_child();
	}
	EQUAL(entries_in("."), files);
}
