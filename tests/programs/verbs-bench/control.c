/* The cost of control verbs, of starting, and of memory; and the limit for copies between processes. */
#include "bench.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OBJECTS = 40, MANY_QPS = 1000, MOST_COPIES = 2000, MOST_BYTES = 128 << 20 };

/* Microseconds for each object, of a statement run once for each with its index `i`. */
#define TIME_EACH(statement) ({ \
	double start = now_ns(); \
	for (int i = 0; i < OBJECTS; i++) \
		statement; \
	(now_ns() - start) / OBJECTS / 1000; \
})

struct life {
	double create, connect, destroy;
};

static struct life qp_life(bool connected)
{
	struct ibv_qp *qps[OBJECTS];
	struct life life = { 0 };

	life.create = TIME_EACH(qps[i] = small_qp());
	if (connected)
		life.connect = TIME_EACH(connect_qp(qps[i], qps[i ^ 1]->qp_num));
	life.destroy = TIME_EACH(CHECK(!ibv_destroy_qp(qps[i])));
	return life;
}

static struct life mr_life(void)
{
	static char region[65536];
	struct ibv_mr *mrs[OBJECTS];
	struct life life = { 0 };

	life.create = TIME_EACH(CHECK(mrs[i] = ibv_reg_mr(rig.pd, region, sizeof(region), IBV_ACCESS_LOCAL_WRITE)));
	life.destroy = TIME_EACH(CHECK(!ibv_dereg_mr(mrs[i])));
	return life;
}

double time_create_qp(void)
{
	return qp_life(false).create;
}

double time_connect_qp(void)
{
	return qp_life(true).connect;
}

double time_destroy_qp(void)
{
	return qp_life(false).destroy;
}

double time_reg_mr(void)
{
	return mr_life().create;
}

double time_dereg_mr(void)
{
	return mr_life().destroy;
}

static void cq_life(void)
{
	struct ibv_cq *cq = ibv_create_cq(rig.context, 128, NULL, NULL, 0);

	CHECK(cq && !ibv_destroy_cq(cq));
}

double time_cq(void)
{
	return TIME_EACH(cq_life());
}

double time_start_up(void)
{
	double start = now_ns();

	open_device();
	return (now_ns() - start) / 1000;
}

static double resident_kib(void)
{
	FILE *file = fopen("/proc/self/smaps_rollup", "r");
	double kib;

	CHECK(file && fscanf(file, "%*[^\n] Rss: %lf", &kib) == 1);
	fclose(file);
	return kib;
}

/* The rings count too: the kernel maps all their pages at once. */
double memory_per_qp(void)
{
	double before = resident_kib();

	for (int i = 0; i < MANY_QPS; i++)
		small_qp();
	return (resident_kib() - before) / MANY_QPS;
}

double vm_write_bandwidth(void)
{
	struct iovec block = { mmap(NULL, options.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), options.size };

	CHECK(block.iov_base != MAP_FAILED);
	pid_t child = fork();
	CHECK(child >= 0);
	/* After the fork, so that each has pages of its own. */
	memset(block.iov_base, 1, block.iov_len);
	if (!child)
		raise(SIGSTOP);
	CHECK(waitpid(child, NULL, WUNTRACED) == child);

	int copies = MIN(MOST_COPIES, MOST_BYTES / options.size), copied = 0;
	double start = now_ns();
	while (copied < copies && process_vm_writev(child, &block, 1, &block, 1, 0) == options.size)
		copied++;
	double seconds = (now_ns() - start) / 1e9;

	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
	munmap(block.iov_base, block.iov_len);
	CHECK(copied == copies);
	return (double)copies * options.size / (1 << 20) / seconds;
}
