/* What the cases of the direct path share: switching it on, counting packets, a second process. */
#pragma once

#include "../harness/probes.h"
#include "../harness/work.h"

#include <signal.h>

/* These cases set FERROCE_DIRECT themselves, so they are not run a second time with it. */
#define DIRECT_CASE(name, ...) \
	CASE(name, .on = RXE, .min_linux = LINUX(6, 1), .kernel_path = true, __VA_ARGS__)

/* For the contexts that are opened from now on. */
void set_direct(bool on);

/* Runs a statement, and gives the number of packets that the device sent meanwhile. */
#define PACKETS(s, ...)                                                  \
	({                                                               \
		long before_ = device_counter((s)->context, "sent_pkts"); \
		__VA_ARGS__;                                             \
		device_counter((s)->context, "sent_pkts") - before_;     \
	})

/* A checked write, read and send. Only the send needs `s->peer` in this process. */
void write_and_read_back(struct side *s, int offset, int bytes, unsigned seed);
/* Has `s` send `bytes` of pattern `seed`, and waits for the send's completion. */
void send_pattern(struct side *s, int bytes, unsigned seed);
/* The next receive of `s` has id `seed`, and has put that pattern at `offset`. */
void expect_pattern(struct side *s, int offset, int bytes, unsigned seed);

/* Calls `visit` for each mapping of the direct path's shared memory. Gives their total size. */
size_t shared_mappings(void (*visit)(uint8_t *start, size_t length));
/* A field of a file such as /proc/self/status. */
long proc_field(const char *path, const char *name);
void write_file(const char *path, const char *text);

/* The other process of the last `split`. */
extern pid_t other;
/* Forks, and gives true in the child, which dies with its parent. */
bool split(void);
void say(long word);
long hear(void);
/* Returns once both processes have called it. */
void meet_up(void);
/* Connects to the other process's side, which becomes `s->peer` as far as `request` needs it. */
struct side *meet(struct side *s);
/* For the parent. Each returns once the child is in that state. */
void await_stop(void);
void await_exit(void);
void kill_child(void);

/* If set, called once, just before the next copy into another process of at least 1,000 bytes. */
extern void (*before_next_copy)(pid_t target);
