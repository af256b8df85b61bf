#include "peer.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucontext.h>

pid_t other;
static int line = -1;

bool split(void)
{
	int ends[2];
	OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
	pid_t parent = getpid(), child = fork();
	CHECK(child >= 0);
	if (!child)
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	if (line >= 0)
		close(line);
	line = ends[!child];
	close(ends[!!child]);
	other = child ?: parent;
	return !child;
}

void say(long word)
{
	EQUAL(send(line, &word, sizeof word, MSG_NOSIGNAL), sizeof word);
}

long hear(void)
{
	long word;
	if (TEMP_FAILURE_RETRY(read(line, &word, sizeof word)) != sizeof word)
		FAIL("the other process has ended");
	return word;
}

void meet_up(void)
{
	say(0);
	hear();
}

struct side *meet(struct side *s)
{
	static struct ibv_mr mr;
	static struct ibv_qp qp;
	static struct side peer = { .mr = &mr, .qp = &qp };
	say(s->qp->qp_num);
	say(s->mr->rkey);
	say((long)s->buffer);
	qp.qp_num = hear();
	mr.rkey = hear();
	peer.buffer = (uint8_t *)hear();
	s->peer = &peer;
	connect_to(s, qp.qp_num);
	meet_up();
	return s;
}

static int await_child(int options)
{
	int status;
	EQUAL(TEMP_FAILURE_RETRY(waitpid(other, &status, options)), other);
	return status;
}

void await_stop(void)
{
	CHECK(WIFSTOPPED(await_child(WUNTRACED)));
}

void await_exit(void)
{
	OK(await_child(0));
}

void kill_child(void)
{
	OK(kill(other, SIGKILL));
	EQUAL(await_child(0), SIGKILL);
}

void resume_child(void)
{
	OK(kill(other, SIGCONT));
}

bool stops_or_speaks(void)
{
	/* A child that has spoken may have exited too, and is left for await_exit. */
	siginfo_t stop = { 0 };
	EVENTUALLY((!waitid(P_PID, other, &stop, WSTOPPED | WNOHANG) && stop.si_pid) || readable(line, 0));
	return stop.si_pid;
}

#ifdef __x86_64__
/* With this flag set, the processor raises SIGTRAP after each instruction. */
enum { TRAP_FLAG = 0x100 };
static volatile long steps_left;

static void count_step(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	greg_t *flags = &((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL];
	long left = --steps_left;
	*flags = left > 0 ? *flags | TRAP_FLAG : *flags & ~TRAP_FLAG;
	if (!left)
		raise(SIGSTOP);
}

void stop_after(long instructions)
{
	struct sigaction action = { .sa_sigaction = count_step, .sa_flags = SA_SIGINFO };
	OK(sigaction(SIGTRAP, &action, NULL));
	steps_left = instructions + 1;
	raise(SIGTRAP);
}

void stop_counting(void)
{
	steps_left = -1;
}
#else
void stop_after(long instructions)
{
	FAIL("cannot count %ld instructions on this processor", instructions);
}

void stop_counting(void)
{
}
#endif

void send_pattern(struct side *s, int bytes, unsigned seed)
{
	fill(s->buffer, bytes, seed);
	POST(s, IBV_WR_SEND, seed, 0, bytes);
	SENT(s, seed);
}

void expect_pattern(struct side *s, int offset, int bytes, unsigned seed)
{
	EQUAL(RECEIVED(s, seed).byte_len, bytes);
	CHECK(filled(s->buffer + offset, bytes, seed));
}

void write_and_read_back(struct side *s, int offset, int bytes, unsigned seed)
{
	fill(s->buffer + offset, bytes, seed);
	for (int reads = 0; reads < 2; reads++) {
		struct ibv_send_wr wr = request(s, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, seed,
						ONE(s, offset, bytes), 1);
		wr.wr.rdma.remote_addr += offset;
		if (reads)
			memset(s->buffer + offset, 0, bytes);
		OK(post_one(s, wr));
		SENT(s, seed);
	}
	CHECK(filled(s->buffer + offset, bytes, seed));
}
