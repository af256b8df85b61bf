/* Two MPI ranks exchange data in each way named on the command line, and check every byte. */
#include <malloc.h>
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KIB 1024

static int rank, peer;

/* Differs with each argument, so that stale, misplaced and looped-back bytes all show. */
static uint8_t pattern(int sender, int round, size_t offset)
{
	return (offset + 1) * 2654435761u >> 13 ^ (round * 2 + sender + 1);
}

static void fill(uint8_t *buffer, size_t size, int round)
{
	for (size_t offset = 0; offset < size; offset++)
		buffer[offset] = pattern(rank, round, offset);
}

static void expect(int holds, const char *what, size_t size, int round)
{
	if (holds)
		return;
	printf("rank %d: wrong data from %s of %zu bytes, in round %d\n", rank, what, size, round);
	fflush(stdout);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check(const char *what, const uint8_t *buffer, size_t size, int round)
{
	for (size_t offset = 0; offset < size; offset++)
		expect(buffer[offset] == pattern(peer, round, offset), what, size, round);
}

static void swap(uint8_t *out, uint8_t *in, size_t size, int round)
{
	fill(out, size, round);
	MPI_Sendrecv(out, size, MPI_BYTE, peer, 0, in, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD,
		     MPI_STATUS_IGNORE);
	check("a send", in, size, round);
}

/* The sizes span the inline, eager and rendezvous protocols. */
static void messages(void)
{
	static uint8_t out[1024 * KIB], in[1024 * KIB];
	int round = 0;
	for (size_t size = 1; size <= sizeof(out); size *= 4)
		for (int repeat = 0; repeat < 2; repeat++)
			swap(out, in, size, round++);
}

static void swap_fresh_buffers(size_t size, int round)
{
	uint8_t *out = malloc(size), *in = malloc(size);
	swap(out, in, size, round);
	free(out);
	free(in);
}

/*
 * New pages come at an old address, which a cache of registrations has to notice. glibc maps large
 * blocks until one is freed, and then takes them from the heap, which shrinks at each free.
 */
static void reallocated(void)
{
	for (int round = 0; round < 6; round++)
		swap_fresh_buffers(256 * KIB, round);
	/* A fixed threshold has it map them again. */
	mallopt(M_MMAP_THRESHOLD, 128 * KIB);
	for (int round = 6; round < 9; round++)
		swap_fresh_buffers(512 * KIB, round);
}

static void put_and_get(size_t size, int round)
{
	uint8_t *exposed = calloc(1, size), *local = malloc(size);
	MPI_Win window;
	MPI_Win_create(exposed, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

	fill(local, size, round);
	MPI_Win_fence(0, window);
	MPI_Put(local, size, MPI_BYTE, peer, 0, size, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	check("a put", exposed, size, round);

	fill(exposed, size, round + 1);
	MPI_Win_fence(0, window);
	MPI_Get(local, size, MPI_BYTE, peer, 0, size, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	check("a get", local, size, round + 1);

	MPI_Win_free(&window);
	free(exposed);
	free(local);
}

static void atomics(void)
{
	static int64_t counter;
	const int64_t step = 3, rounds = 20, total = step * rounds, last = -1;
	int64_t before;
	MPI_Win window;
	MPI_Win_create(&counter, sizeof(counter), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_lock(MPI_LOCK_EXCLUSIVE, peer, 0, window);
	for (int round = 0; round < rounds; round++) {
		MPI_Fetch_and_op(&step, &before, MPI_INT64_T, peer, 0, MPI_SUM, window);
		MPI_Win_flush(peer, window);
		expect(before == step * round, "a fetch and add", sizeof(counter), round);
	}
	MPI_Compare_and_swap(&last, &total, &before, MPI_INT64_T, peer, 0, window);
	MPI_Win_unlock(peer, window);
	MPI_Win_free(&window);
	expect(before == total && counter == last, "a compare and swap", sizeof(counter), 0);
}

static void one_sided(void)
{
	put_and_get(8, 0);
	put_and_get(256 * KIB, 2);
	put_and_get(256 * KIB, 4);
	atomics();
}

static void stall(int number)
{
	sleep(3);
}

/* Rank 1 is held up inside MPI_Finalize, as on a busy host, and rank 0 ends without it. */
static void late_end(void)
{
	reallocated();
	if (rank == 0) {
		sleep(2);
	} else {
		signal(SIGALRM, stall);
		alarm(1);
	}
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	peer = 1 - rank;
	for (char **way = argv + 1; *way; way++) {
		if (!strcmp(*way, "messages"))
			messages();
		else if (!strcmp(*way, "reallocated"))
			reallocated();
		else if (!strcmp(*way, "one_sided"))
			one_sided();
		else if (!strcmp(*way, "late_end"))
			late_end();
		else
			MPI_Abort(MPI_COMM_WORLD, 2);
		printf("rank %d checked %s\n", rank, *way);
		fflush(stdout);
	}
	return MPI_Finalize();
}
