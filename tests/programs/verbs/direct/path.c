#include "path.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

void set_direct(bool on)
{
	OK(setenv("FERROCE_DIRECT", on ? "1" : "0", 1));
}

void write_and_read_back(struct side *s, int offset, int bytes, unsigned seed)
{
	fill(s->buffer + offset, bytes, seed);
	for (int step = 0; step < 2; step++) {
		struct ibv_send_wr wr = request(s, step ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, seed,
						ONE(s, offset, bytes), 1);
		wr.wr.rdma.remote_addr += offset;
		if (step)
			memset(s->buffer + offset, 0, bytes);
		OK(post_one(s, wr));
		SENT(s, seed);
	}
	CHECK(filled(s->buffer + offset, bytes, seed));
}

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

size_t shared_mappings(void (*visit)(uint8_t *start, size_t length))
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	size_t total = 0, start, end;
	for (char line[400]; fgets(line, sizeof line, maps);) {
		if (!strstr(line, "ferroce-direct"))
			continue;
		EQUAL(sscanf(line, "%zx-%zx", &start, &end), 2);
		total += end - start;
		if (visit)
			visit((uint8_t *)start, end - start);
	}
	fclose(maps);
	return total;
}

long proc_field(const char *path, const char *name)
{
	FILE *file = MADE(fopen(path, "r"));
	for (char line[400]; fgets(line, sizeof line, file);)
		if (!strncmp(line, name, strlen(name))) {
			fclose(file);
			return atol(line + strlen(name));
		}
	FAIL("%s has no %s", path, name);
}

void write_file(const char *path, const char *text)
{
	FILE *file = MADE(fopen(path, "w"));
	fputs(text, file);
	OK(fclose(file));
}

pid_t other;
static int line = -1;

bool split(void)
{
	int ends[2];
	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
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
	static struct side peer = { .mr = &mr };
	say(s->qp->qp_num);
	say(s->mr->rkey);
	say((long)s->buffer);
	uint32_t qpn = hear();
	mr.rkey = hear();
	peer.buffer = (uint8_t *)hear();
	s->peer = &peer;
	connect_to(s, qpn);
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

void (*before_next_copy)(pid_t target);

/* Stands in for libc's. */
ssize_t process_vm_writev(pid_t pid, const struct iovec *local, unsigned long local_count,
			  const struct iovec *remote, unsigned long remote_count, unsigned long flags)
{
	void (*hook)(pid_t) = before_next_copy;
	if (hook && remote_count > 1 && remote[1].iov_len >= 1000) {
		before_next_copy = NULL;
		hook(pid);
	}
	return syscall(SYS_process_vm_writev, pid, local, local_count, remote, remote_count, flags);
}
