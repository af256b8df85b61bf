/* The direct path between two processes: passive peers, permission, and the races of a copy. */
#include "direct/path.h"

#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { LARGE = 5000 };

static void stop(pid_t target)
{
	(void)target;
	raise(SIGSTOP);
}

static struct ibv_mr *imported(struct ibv_mr *mr)
{
	struct ibv_context *context = MADE(ibv_import_device(dup(mr->context->cmd_fd)));
	return MADE(ibv_import_mr(MADE(ibv_import_pd(context, mr->pd->handle)), mr->handle));
}

/* Not even a message that needs the kernel, which needs a receive, waits for a stopped peer. */
DIRECT_CASE(stopped_receiver, .vary = SRQ)
{
	set_direct(true);
	bool child = split();
	struct side *s = meet(SIDE(.rnr_retry = NONE));
	if (child) {
		for (int i = 1; i <= 5; i++)
			RECEIVE(s, i, 8000 * i, 8000);
		raise(SIGSTOP);
		for (int i = 1; i <= 5; i++)
			expect_pattern(s, 8000 * i, i % 2 ? 100 : LARGE, i);
		exit(0);
	}
	await_stop();
	OK(PACKETS(s, send_pattern(s, 100, 1), send_pattern(s, LARGE, 2), write_and_read_back(s, 0, LARGE, 9)));

	/* Behind an atomic, so they follow it through the kernel. */
	fill(s->buffer + 8000, 100, 3);
	fill(s->buffer + 16000, LARGE, 4);
	struct ibv_send_wr wrs[] = {
		request(s, IBV_WR_ATOMIC_FETCH_AND_ADD, 2, ONE(s, 0, 8), 1),
		request(s, IBV_WR_SEND, 3, ONE(s, 8000, 100), 1),
		request(s, IBV_WR_SEND, 4, ONE(s, 16000, LARGE), 1),
	};
	CHAIN(wrs, 3);
	CHECK(PACKETS(s, OK(try_post(s, wrs, &(struct ibv_send_wr *){ NULL })), SENT(s, 2), SENT(s, 3), SENT(s, 4)) > 5);
	OK(PACKETS(s, send_pattern(s, 100, 5)));
	OK(kill(other, SIGCONT));
	await_exit();
}

/* Once access has ended, the copy that a stopped sender had prepared lands nothing. */
DIRECT_CASE(sender_stopped_before_its_copy)
{
	enum { DEREGISTER, DEREGISTER_IMPORTED, FAIL_QP, RESET_QP, DESTROY_QP, CLOSE_DEVICE, UNRELATED, WAYS };
	set_direct(true);
	for (int round = 0; round < 2 * WAYS; round++) {
		int way = round / 2;
		bool sends = round % 2, child = split();
		note("way %d, %s", way, sends ? "send" : "write");
		struct side *s = meet(SIDE(.timeout = way < FAIL_QP ? 20 : 10, .retry_cnt = 1, .rnr_retry = NONE));
		if (child) {
			hear();
			fill(s->buffer, LARGE, 1);
			before_next_copy = stop;
			POST(s, sends ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, 1, 0, LARGE);
			say(NEXT(s->send_cq).status);
			exit(0);
		}
		struct ibv_mr *unrelated = MADE(ibv_reg_mr(s->pd, s->buffer, 1, 0));
		RECEIVE(s, 1, 0, LARGE);
		say(0);
		await_stop();
		switch (way) {
		case DEREGISTER: OK(ibv_dereg_mr(s->mr)); break;
		case DEREGISTER_IMPORTED: OK(ibv_dereg_mr(imported(s->mr))); break;
		case FAIL_QP: set_state(s, IBV_QPS_ERR); break;
		case RESET_QP: set_state(s, IBV_QPS_RESET); break;
		case DESTROY_QP: OK(ibv_destroy_qp(s->qp)); break;
		case UNRELATED: OK(ibv_dereg_mr(unrelated)); break;
		/* A mapped ring keeps the kernel's QP alive, so it has to be failed first. */
		case CLOSE_DEVICE: set_state(s, IBV_QPS_ERR); OK(ibv_close_device(s->context)); break;
		}
		OK(kill(other, SIGCONT));
		long status = hear();
		await_exit();
		if (way == UNRELATED) {
			EQUAL(status, IBV_WC_SUCCESS);
			CHECK(filled(s->buffer, LARGE, 1));
			continue;
		}
		EQUAL(status, way >= FAIL_QP ? IBV_WC_RETRY_EXC_ERR : sends ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR);
		CHECK(zeroed(s->buffer, LARGE));
	}
}

DIRECT_CASE(importer_deregisters_before_there_is_a_qp)
{
	set_direct(true);
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	uint8_t *target = pages(4096);
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, target, 4096, ALL_ACCESS));
	OK(ibv_dereg_mr(imported(mr)));
	struct side *a = SIDE(), *b = SIDE(.pd = pd);
	connect_sides(a, b);
	OK(PACKETS(a, EXCHANGE(a)));
	check_remote_write(a, mr->rkey, (uintptr_t)target, target, false);
}

DIRECT_CASE(importer_in_another_process)
{
	enum { RUNNING, STOPPED, DEAD, STATES };
	set_direct(true);
	if (split()) {
		PAIR();
		say(b->context->cmd_fd);
		say(b->pd->handle);
		for (int state = 0; state < STATES; state++) {
			uint8_t *target = pages(4096);
			struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, target, 4096, ALL_ACCESS));
			OK(PACKETS(a, check_remote_write(a, mr->rkey, (uintptr_t)target, target, true)));
			say(mr->handle);
			hear();
			check_remote_write(a, mr->rkey, (uintptr_t)target + 200, target + 200, false);
			connect_sides(a = SIDE(), b = SIDE(.pd = b->pd));
		}
		exit(1);
	}
	int device = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, other, 0), hear(), 0);
	struct ibv_context *context = MADE(ibv_import_device(device));
	struct ibv_pd *pd = MADE(ibv_import_pd(context, hear()));
	for (int state = 0; state < STATES; state++) {
		struct ibv_mr *mr = MADE(ibv_import_mr(pd, hear()));
		if (state == STOPPED) {
			OK(kill(other, SIGSTOP));
			await_stop();
			EQUAL(ibv_dereg_mr(mr), EBUSY);
			OK(kill(other, SIGCONT));
		} else if (state == DEAD) {
			kill_child();
		}
		OK(ibv_dereg_mr(mr));
		if (state != DEAD)
			say(0);
	}
}

/* A sender that is stopped with an SRQ's oldest receive in its hands holds up no other. */
DIRECT_CASE(sender_stopped_on_a_shared_queue, .with = SRQ)
{
	set_direct(true);
	bool child = split();
	struct side *s = meet(SIDE());
	if (child) {
		hear();
		before_next_copy = stop;
		send_pattern(s, LARGE, 2);
		exit(0);
	}
	struct side *second = SIDE();
	connect_sides(second, SIDE(.pd = s->pd, .cq = s->recv_cq, .srq = s->srq));
	RECEIVE(s, 1, 0, LARGE);
	RECEIVE(s, 2, LARGE, LARGE);
	say(0);
	await_stop();
	send_pattern(second, 100, 1);
	expect_pattern(s, 0, 100, 1);
	OK(kill(other, SIGCONT));
	expect_pattern(s, LARGE, LARGE, 2);
	await_exit();
	CHECK(zeroed(s->buffer + 100, LARGE - 100));
}

static uint8_t *common_address;
static pid_t bystander;

/* Ends the peer, and gives its id to a process that has memory at the same address. */
static void replace_peer(pid_t target)
{
	char text[20];
	kill_child();
	sprintf(text, "%d", target - 1);
	for (int tries = 0; bystander != target; tries++) {
		/* A new kernel thread may take the id for a while. */
		CHECK(wait_longer(tries));
		if (bystander)
			kill_child();
		write_file("/proc/sys/kernel/ns_last_pid", text);
		if (split()) {
			hear();
			exit(!zeroed(common_address, LARGE));
		}
		bystander = other;
	}
}

static void have_peer_exec(pid_t target)
{
	(void)target;
	say(0);
	char name[20] = "", path[40];
	sprintf(path, "/proc/%d/comm", other);
	for (int tries = 0; strcmp(name, "sleep\n"); tries++) {
		CHECK(wait_longer(tries));
		FILE *file = MADE(fopen(path, "r"));
		CHECK(fgets(name, sizeof name, file));
		fclose(file);
	}
}

static void write_as_peer_goes(void (*hook)(pid_t))
{
	set_direct(true);
	common_address = pages(LARGE);
	bool child = split();
	struct side *s = meet(SIDE(.timeout = 14, .retry_cnt = 1));
	if (child) {
		say(MADE(ibv_reg_mr(s->pd, common_address, LARGE, ALL_ACCESS))->rkey);
		hear();
		execlp("sleep", "sleep", "1000", NULL);
		FAIL("cannot run sleep");
	}
	fill(s->buffer, LARGE, 1);
	struct ibv_send_wr wr = request(s, IBV_WR_RDMA_WRITE, 1, ONE(s, 0, LARGE), 1);
	wr.wr.rdma.remote_addr = (uintptr_t)common_address;
	wr.wr.rdma.rkey = hear();
	before_next_copy = hook;
	/* The copy fails, so the kernel has the last word. */
	CHECK(PACKETS(s, OK(post_one(s, wr)), NEXT(s->send_cq)) > 0);
	CHECK(!before_next_copy);
}

DIRECT_CASE(peer_is_replaced_before_the_copy)
{
	write_as_peer_goes(replace_peer);
	say(0);
	await_exit();
}

DIRECT_CASE(peer_execs_before_the_copy)
{
	write_as_peer_goes(have_peer_exec);
	kill_child();
}

/* A small send makes no system call that could notice. */
DIRECT_CASE(small_send_to_a_dead_peer_fails)
{
	set_direct(true);
	bool child = split();
	struct side *s = meet(SIDE(.timeout = 10, .retry_cnt = 1));
	RECEIVE(s, 1, 0, 100);
	RECEIVE(s, 2, 0, 100);
	meet_up();
	if (child)
		pause();
	OK(PACKETS(s, send_pattern(s, 10, 1)));
	kill_child();
	POST(s, IBV_WR_SEND, 2, 0, 10);
	EXPECT(s->send_cq, 2, IBV_WC_RETRY_EXC_ERR);
	EXPECT(s->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	EXPECT(s->recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
}

DIRECT_CASE(deregistering_under_a_stream)
{
	enum { BYTES = 1 << 20, ROUNDS = 12 };
	set_direct(true);
	uint64_t seed = 1;
	for (int round = 0; round < ROUNDS; round++) {
		bool child = split();
		struct side *s = meet(SIDE(.bytes = BYTES));
		if (child) {
			memset(s->buffer, 1, BYTES);
			struct ibv_wc wc;
			do
				POST(s, IBV_WR_RDMA_WRITE, 1, 0, round % 2 ? BYTES : 3000);
			while (!(wc = NEXT(s->send_cq)).status);
			EQUAL(wc.status, IBV_WC_REM_ACCESS_ERR);
			exit(0);
		}
		volatile uint8_t *buffer = s->buffer;
		EVENTUALLY(*buffer);
		OK(PACKETS(s, usleep(draw(&seed, 2000))));
		OK(ibv_dereg_mr(s->mr));
		/* From the end, which a copy that was still running would reach last. */
		for (int at = BYTES; at; at -= 4096)
			memset(s->buffer + at - 4096, 0, 4096);
		await_exit();
		CHECK(zeroed(s->buffer, BYTES));
		s->mr = NULL;
		destroy_side(s);
	}
}

DIRECT_CASE(forked_child_disturbs_nothing)
{
	set_direct(true);
	PAIR(.channel = true);
	RECEIVE(b, 1, 0, 100);
	if (split()) {
		struct side *c = SIDE(.pd = a->pd), *d = SIDE(.pd = a->pd);
		connect_sides(c, d);
		EXCHANGE(c);
		destroy_side(c);
		destroy_side(d);
		OK(ibv_close_device(a->context));
		OK(ibv_close_device(b->context));
		exit(0);
	}
	await_exit();
	OK(PACKETS(a, send_pattern(a, 100, 1), expect_pattern(b, 0, 100, 1), write_and_read_back(b, 0, LARGE, 2)));
}

static void become(uid_t user)
{
	OK(setgroups(0, NULL));
	OK(setgid(user));
	OK(setuid(user));
	/* As after an exec. Changing user also cleared the signal. */
	OK(prctl(PR_SET_DUMPABLE, 1));
	OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
}

static void forbid_copies(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ LENGTH(filter), filter }));
}

struct permission {
	uid_t parent_user, child_user;
	bool yama; /* scope 1, and not 0 */
	/* Run in the child, before and after connecting. */
	void (*before)(void), (*after)(void);
	bool parent_is_direct, child_is_direct;
	const char *logged;
};

/* Each side in turn writes, reads and sends. This process stays root, to count the packets. */
static void try_permission(struct permission p)
{
	set_direct(true);
	OK(setenv("FERROCE_LOG", "info", 1));
	static const char scope[] = "/proc/sys/kernel/yama/ptrace_scope";
	bool had_yama = proc_field(scope, "");
	write_file(scope, p.yama ? "1" : "0");
	int asks[2], answers[2];
	char byte;
	OK(pipe(asks));
	OK(pipe(answers));
	if (!split()) {
		close(asks[1]);
		struct side counter = { .context = open_device() };
		for (int turn = 0; turn < 2; turn++) {
			EQUAL(read(asks[0], &byte, 1), 1);
			long packets = PACKETS(&counter, EQUAL(write(answers[1], "", 1), 1), EQUAL(read(asks[0], &byte, 1), 1));
			EQUAL(write(answers[1], "", 1), 1);
			EQUAL(!packets, turn ? p.child_is_direct : p.parent_is_direct);
		}
		await_exit();
		write_file(scope, had_yama ? "1" : "0");
		const char *log = take_stderr();
		if (!strstr(log, p.logged))
			FAIL("\"%s\" is not in:\n%s", p.logged, log);
		return;
	}
	bool child = split();
	uid_t user = child ? p.child_user : p.parent_user;
	if (user)
		become(user);
	if (child && p.before)
		p.before();
	struct side *s = meet(SIDE(.rnr_retry = NONE));
	RECEIVE(s, 1, 10000, 100);
	RECEIVE(s, 2, 20000, LARGE);
	if (child && p.after)
		p.after();
	for (int step = 0; step < 4; step++) {
		meet_up();
		if (child != step / 2)
			continue;
		if (step % 2) {
			send_pattern(s, LARGE, 2);
			continue;
		}
		EQUAL(write(asks[1], "", 1) + read(answers[0], &byte, 1), 2);
		write_and_read_back(s, 0, LARGE, 3);
		EQUAL(write(asks[1], "", 1) + read(answers[0], &byte, 1), 2);
		send_pattern(s, 100, 1);
	}
	meet_up();
	expect_pattern(s, 10000, 100, 1);
	expect_pattern(s, 20000, LARGE, 2);
	if (!child)
		await_exit();
	exit(0);
}

#define ONE_USER .parent_user = 1000, .child_user = 1000
#define BOTH_DIRECT .parent_is_direct = true, .child_is_direct = true

DIRECT_CASE(ordinary_user)
{
	try_permission((struct permission){ ONE_USER, BOTH_DIRECT, .logged = "direct path to QP" });
}

DIRECT_CASE(another_user, .vary = SRQ)
{
	try_permission((struct permission){ .child_user = 1000, .logged = "belongs to another user" });
}

DIRECT_CASE(seccomp_forbids_copies)
{
	try_permission((struct permission){ .before = forbid_copies, .parent_is_direct = true, .logged = "seccomp" });
}

DIRECT_CASE(permission_is_lost, .vary = SRQ)
{
	try_permission((struct permission){ .after = forbid_copies, .parent_is_direct = true, .logged = "no longer be reached" });
}

/* Scope 1 lets a parent reach its child, but not the child its parent. */
DIRECT_CASE(yama_scope_1, .vary = SRQ)
{
	try_permission((struct permission){ ONE_USER, .yama = true, .parent_is_direct = true,
					    .logged = "ptrace_scope is 1" });
}

DIRECT_CASE(yama_scope_1_with_consent)
{
	OK(setenv("FERROCE_DIRECT_PTRACE", "1", 1));
	try_permission((struct permission){ ONE_USER, .yama = true, BOTH_DIRECT, .logged = "may now trace" });
}
