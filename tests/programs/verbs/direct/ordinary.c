/* Things that ordinary programs do, and that a device in user space could get wrong. */
#include "device.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>

/* Both processes call it. Each sends, writes and reads, with every size. */
static void converse(struct side *s)
{
	RECEIVE(s, 1, 10000, SMALL);
	RECEIVE(s, 2, 20000, LARGE);
	meet_up();
	send_pattern(s, SMALL, 1);
	send_pattern(s, LARGE, 2);
	expect_pattern(s, 10000, SMALL, 1);
	expect_pattern(s, 20000, LARGE, 2);
	write_and_read_back(s, getpid() < other ? 30000 : 40000, LARGE, 3);
	meet_up();
}

static void end_both(bool child)
{
	if (child)
		exit(0);
	await_exit();
}

static void reconnect(struct side *s)
{
	set_state(s, IBV_QPS_RESET);
	connect_to(s, s->peer->qp->qp_num);
}

DIRECT_CASE(one_end_reconnects_and_then_the_other, .vary = EX | SRQ)
{
	bool child = split();
	struct side *s = meet(SIDE());
	for (int round = 0; round < 4; round++) {
		bool is_first = child == round % 2, posts_early = round / 2;
		converse(s);
		if (is_first) {
			reconnect(s);
			fill(s->buffer, SMALL, 9);
			if (posts_early)
				POST(s, IBV_WR_SEND, 9, 0, SMALL);
		}
		meet_up();
		if (!is_first) {
			reconnect(s);
			RECEIVE(s, 9, 0, SMALL);
		}
		meet_up();
		if (is_first && !posts_early)
			POST(s, IBV_WR_SEND, 9, 0, SMALL);
		is_first ? (void)SENT(s, 9) : expect_pattern(s, 0, SMALL, 9);
	}
	converse(s);
	end_both(child);
}

DIRECT_CASE(frees_its_buffer_under_an_unpolled_message, .vary = SRQ)
{
	enum { DESTROY, RESET, DEREGISTER, WAYS };
	for (int way = 0; way < WAYS; way++) {
		PAIR();
		EXCHANGE(a);
		RECEIVE(b, 1, 0, SMALL);
		send_pattern(a, SMALL, 1);
		OK(mprotect(b->buffer, b->shape.bytes, PROT_NONE));
		if (way == RESET) {
			set_state(b, IBV_QPS_RESET);
			CHECK(stays_empty(b->recv_cq));
		} else if (way == DEREGISTER) {
			OK(ibv_dereg_mr(b->mr));
			b->mr = NULL;
			EQUAL(NEXT(b->recv_cq).wr_id, 1);
		}
		destroy_side(b);
		destroy_side(a);
	}
}

DIRECT_CASE(closes_every_descriptor_but_the_devices)
{
	enum { DESCRIPTORS = 64, BYTES = 4 << 20 };
	struct side *a = SIDE(), *b = SIDE();
	connect_sides(a, b);
	EXCHANGE(a);
	int kept[] = { a->context->cmd_fd, a->context->async_fd, b->context->cmd_fd, b->context->async_fd };
	for (int fd = 3; fd < 1024; fd++)
		if (fd != kept[0] && fd != kept[1] && fd != kept[2] && fd != kept[3])
			close(fd);
	int file = fileno(MADE(tmpfile()));
	uint8_t *bytes = pages(BYTES + 1);
	fill(bytes, BYTES, 1);
	EQUAL(pwrite(file, bytes, BYTES, 0), BYTES);
	/* Whatever number the provider had, the file now has it. */
	for (int i = 0; i < DESCRIPTORS; i++)
		CHECK(dup(file) >= 0);
	long descriptors = entries_in("/proc/self/fd");

	struct side *c = SIDE(.pd = a->pd), *d = SIDE(.pd = b->pd);
	connect_sides(c, d);
	EXCHANGE(d);
	write_and_read_back(c, 0, LARGE, 2);
	destroy_side(c);
	destroy_side(d);
	EXCHANGE(a);

	EQUAL(entries_in("/proc/self/fd"), descriptors);
	EQUAL(pread(file, memset(bytes, 0, BYTES), BYTES + 1, 0), BYTES);
	CHECK(filled(bytes, BYTES, 1));
}

static pthread_t main_thread;

static void *work_after_main(void *side)
{
	OK(pthread_join(main_thread, NULL));
	converse(side);
	converse(meet(SIDE()));
	while (hear())
		say(0);
	return NULL;
}

DIRECT_CASE(ends_main_with_pthread_exit)
{
	for (int terminated = 0; terminated < 2; terminated++) {
		bool child = split();
		struct side *s = meet(SIDE());
		converse(s);
		if (child) {
			main_thread = pthread_self();
			OK(pthread_create(&(pthread_t){ 0 }, NULL, work_after_main, s));
			pthread_exit(NULL);
		}
		converse(s);
		converse(meet(SIDE()));
		terminated ? OK(kill(other, SIGTERM)) : say(0);
		int status;
		EQUAL(waitpid(other, &status, 0), other);
		EQUAL(status, terminated ? SIGTERM : 0);
	}
}

static void take_event(struct side *s)
{
	struct ibv_cq *cq;
	void *context;
	CHECK(readable(s->channel->fd, patience()));
	OK(ibv_get_cq_event(s->channel, &cq, &context));
	CHECK(cq == s->recv_cq);
	ibv_ack_cq_events(cq, 1);
}

/* The parent waits for its child, or leaves as a daemon's does. */
DIRECT_CASE(leaves_the_work_to_a_child, .vary = SRQ)
{
	enum { WAITS, LEAVES };
	OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
	for (int round = 0; round < 4; round++) {
		bool has_file = round / 2, child = split();
		note("round %d", round);
		struct side *s = SIDE(.channel = true);
		if (has_file) {
			share_buffer(s);
		} else {
			OK(ibv_dereg_mr(s->mr));
			s->buffer = mmap(NULL, s->shape.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
			s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, s->shape.bytes, ALL_ACCESS));
		}
		converse(meet(s));
		pid_t worker = child ? fork() : 0;
		int status = 0;
		if (worker && round % 2 == WAITS)
			EQUAL(waitpid(worker, &status, 0), worker);
		if (worker)
			_exit(status != 0);
		if (!child && round % 2 == LEAVES)
			await_exit();
		OK(ibv_req_notify_cq(s->recv_cq, 0));
		/* Keeps the roles that `converse` takes from the process ids. */
		other = child ? INT32_MAX : 0;
		converse(s);
		take_event(s);
		if (child)
			exit(0);
		CHECK(wait(&status) > 0);
		OK(status);
	}
}

static void connect_and_destroy(struct side *a)
{
	struct side *c = SIDE(.pd = a->pd, .cq = a->send_cq), *d = SIDE(.pd = a->peer->pd);
	connect_sides(c, d);
	POST(c, IBV_WR_RDMA_WRITE, 1, 0, LARGE);
	destroy_side(c);
	destroy_side(d);
}

static void *connect_for_ever(void *a)
{
	for (;;) {
		connect_and_destroy(a);
		pthread_testcancel();
	}
	return NULL;
}

DIRECT_CASE(cancels_a_thread_that_is_connecting)
{
	PAIR(.cqe = 1000);
	struct side *c = SIDE(.pd = a->pd), *d = SIDE(.pd = b->pd);
	connect_sides(c, d);
	uint64_t seed = 1;
	for (int round = 0; round < 50; round++) {
		pthread_t thread;
		void *result;
		OK(pthread_create(&thread, NULL, connect_for_ever, a));
		usleep(draw(&seed, 4000));
		OK(pthread_cancel(thread));
		OK(pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED);
		connect_and_destroy(a);
		EXCHANGE(c);
	}
}

static volatile sig_atomic_t forks;

static void fork_and_wait(int signal)
{
	(void)signal;
	int saved = errno;
	pid_t child = _Fork();
	if (!child)
		_exit(0);
	forks += waitpid(child, NULL, 0) == child;
	setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 100 + forks * 37 % 900 }, NULL);
	errno = saved;
}

DIRECT_CASE(forks_in_a_signal_handler)
{
	/* The harness's own alarm watches the parent. */
	if (!split())
		return await_exit();
	PAIR();
	OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = fork_and_wait }, NULL));
	raise(SIGALRM);
	while (forks < 300) {
		connect_and_destroy(a);
		EXCHANGE(a);
		write_and_read_back(a, 0, LARGE, forks);
	}
	_exit(0);
}

DIRECT_CASE(has_no_spare_descriptor, .vary = SRQ)
{
	bool child = split();
	struct side *first = SIDE(.rnr_retry = NONE);
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 64, 64 }));
	while (dup(STDERR_FILENO) >= 0)
		;
	EQUAL(errno, EMFILE);
	converse(meet(first));
	converse(meet(SIDE(.pd = first->pd, .rnr_retry = NONE)));
	destroy_side(SIDE(.pd = first->pd));
	end_both(child);
}

/* A post that waited for the peer, or for the device to get through the queue, would never return. */
DIRECT_CASE(posts_behind_an_atomic_and_64_mib)
{
	enum { BYTES = 64 << 20 };
	bool child = split();
	struct side *s = meet(SIDE(.bytes = BYTES + 4096));
	converse(s);
	if (child) {
		RECEIVE(s, 3, BYTES, SMALL);
		raise(SIGSTOP);
		expect_pattern(s, BYTES, SMALL, 3);
		exit(!filled(s->buffer, BYTES, 2));
	}
	await_stop();
	fill(s->buffer, BYTES, 2);
	fill(s->buffer + BYTES + 8, SMALL, 3);
	struct device_process device = device_of(s->context);
	stop_device(device);
	POST(s, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, BYTES, 8);
	POST(s, IBV_WR_RDMA_WRITE, 2, 0, BYTES);
	POST(s, IBV_WR_SEND, 3, BYTES + 8, SMALL);
	/* Neither the posts nor a poll stayed to copy it all, or waited for the device. */
	struct ibv_wc wcs[3];
	EQUAL(poll_some(s->send_cq, 3, wcs), 1);
	EQUAL(wcs[0].wr_id, 1);
	signal_device(device, SIGCONT);
	for (int id = 2; id <= 3; id++)
		SENT(s, id);
	resume_child();
	await_exit();
}

DIRECT_CASE(posts_to_a_stopped_peer_with_a_full_cq)
{
	enum { HOLDS = 7, POSTS = 12 };
	bool child = split();
	struct side *s = meet(SIDE(.cqe = child ? HOLDS : 100));
	converse(s);
	if (child) {
		EQUAL(s->recv_cq->cqe, HOLDS);
		for (int id = 0; id < POSTS; id++)
			RECEIVE(s, id, SMALL * id, SMALL);
		raise(SIGSTOP);
		for (int id = 0; id < HOLDS; id++)
			expect_pattern(s, SMALL * id, SMALL, id);
		await_event(s->context, IBV_EVENT_CQ_ERR);
		_exit(0);
	}
	await_stop();
	struct device_process device = device_of(s->context);
	stop_device(device);
	for (int id = 0; id < POSTS; id++) {
		fill(s->buffer + SMALL * id, SMALL, id);
		POST(s, IBV_WR_SEND, id, SMALL * id, SMALL);
	}
	signal_device(device, SIGCONT);
	for (int id = 0; id < POSTS; id++)
		EXPECT(s->send_cq, id, id < HOLDS ? IBV_WC_SUCCESS : id == HOLDS ? IBV_WC_REM_OP_ERR : IBV_WC_WR_FLUSH_ERR);
	resume_child();
	await_exit();
}

/* The kernel refuses a new user namespace to a process that has a second thread. */
DIRECT_CASE(calls_unshare)
{
	bool child = split();
	struct side *s = meet(SIDE());
	converse(s);
	enter_namespaces(CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC);
	converse(s);
	converse(meet(SIDE(.pd = s->pd)));
	end_both(child);
}

/* Each allocation or mapping in turn fails, in the first requests to a new peer. */
DIRECT_CASE(runs_out_of_memory_as_it_posts, .vary = EX | SRQ)
{
	int nth = 0;
	for (bool failed = true; failed;) {
		note("call %d", ++nth);
		PAIR();
		fail_call(ALLOCATION | MAPPING, nth);
		EXCHANGE(a);
		write_and_read_back(a, 0, LARGE, 1);
		EXCHANGE(b);
		failed = call_failed();
		destroy_side(a);
		destroy_side(b);
	}
	CHECK(nth > 1);
}

DIRECT_CASE(runs_out_of_address_space)
{
	bool child = split();
	struct side *s = SIDE();
	rlim_t limit = status_field(getpid(), "VmSize") * 1024 + (1 << 20);
	OK(setrlimit(RLIMIT_AS, &(struct rlimit){ limit, RLIM_INFINITY }));
	converse(meet(s));
	EQUAL(NOT_MADE(ibv_open_device(s->context->device)), ENOMEM);
	struct ibv_qp_init_attr_ex deep = qp_request(s);
	deep.cap.max_send_wr = device_limits(s->context).max_qp_wr;
	EQUAL(NOT_MADE(ibv_create_qp_ex(s->context, &deep)), ENOMEM);
	converse(s);
	converse(meet(SIDE(.pd = s->pd)));
	end_both(child);
}

static mode_t mode_of(int file)
{
	struct stat status;
	OK(fstat(file, &status));
	OK(close(file));
	return status.st_mode & 0777;
}

/* The mode is a variadic argument, which the preloaded open must hand on. */
DIRECT_CASE(creates_files_with_their_modes)
{
	char path[64];
	snprintf(path, sizeof(path), "/dev/shm/ferroce-mode-%d", getpid());
	umask(0);
	EQUAL(mode_of(open(path, O_CREAT | O_EXCL | O_WRONLY, 0641)), 0641);
	OK(unlink(path));
	EQUAL(mode_of(openat(AT_FDCWD, path, O_CREAT | O_EXCL | O_WRONLY, 0614)), 0614);
	OK(unlink(path));
	EQUAL(mode_of(open("/dev/shm", O_TMPFILE | O_WRONLY, 0604)), 0604);
}
