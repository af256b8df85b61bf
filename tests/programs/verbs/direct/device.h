/* The direct device's process, seen from outside. Each of these cases has a device of its own. */
#pragma once

#include "../harness/peer.h"
#include "../harness/probes.h"

#define DIRECT_CASE(name, ...) CASE(name, .on = DIRECT, __VA_ARGS__)

/* A message of SMALL bytes travels in its CQE, one of LARGE is copied, and one of HUGE in parts. */
enum { SMALL = 100, LARGE = 5000, HUGE = 1 << 20 };

struct device_process {
	pid_t pid;
	int pidfd;
};

/* The process that serves an open context. */
struct device_process device_of(struct ibv_context *context);
void signal_device(struct device_process device, int signal);
/* Returns once it is stopped. */
void stop_device(struct device_process device);
/* Closes the pidfd. */
void await_device_exit(struct device_process device);

/* A field of /proc/PID/status. */
long status_field(pid_t pid, const char *name);
/* The entries of a folder, such as "/proc/%d/fd". */
__attribute__((format(printf, 1, 2))) long entries_in(const char *format, ...);
/* Counts the mappings whose line has `name`, and passes each to `visit`, if there is one. */
long mappings_of(pid_t pid, const char *name, void (*visit)(uint8_t *start, size_t length));
void write_file(const char *path, const char *text);

/* Gives `s` a new buffer, mapped shared from a file that stays open. Returns its descriptor. */
int share_buffer(struct side *s);
/* Enters a new user namespace, and the others in `flags`, as the same user with every capability. */
void enter_namespaces(int flags);
