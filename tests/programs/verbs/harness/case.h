/* Declaring a case, and the checks that end it. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A case for RXE also runs on the direct device, unless it is marked `kernel_path`. */
enum device { RXE = 1, SIW = 2, BOTH = RXE | SIW, DIRECT = 4 };

/* A case runs once for each combination of the variants it names, each in a new process. */
enum variant {
	EX = 1,	 /* post with ibv_wr_*, poll with ibv_start_poll */
	SRQ = 2, /* receive through a shared receive queue */
	UC = 4,	 /* rxe only */
	UD = 8,	 /* rxe only */
};

#define LINUX(major, minor) ((major) * 100 + (minor))

/* Before this, a send that finds no receive retries inside the doorbell, which never returns. */
#define SENDS_CAN_WAIT .min_linux = LINUX(6, 0)

struct verbs_case {
	const char *file, *name;
	void (*body)(void);
	enum device on;
	unsigned vary;	   /* variants to run besides classic RC */
	unsigned with;	   /* variants that every run has */
	int min_linux;	   /* LINUX(6, 12) */
	int siw_min_linux; /* if siw needs a later one */
	int min_library;   /* rdma-core's major version */
	enum device stock_fails; /* where Debian 12's stock provider must fail this case */
	bool kernel_path;  /* about the kernel's driver itself, or needs root: not run on the direct device */
	bool slow;	   /* only in `make test-all` */
	bool like_stock;   /* must print what it prints under stock */
	struct verbs_case *next;
};

void register_case(struct verbs_case *c);

#define CASE(name_, ...)                                                                  \
	static void case_##name_(void);                                                   \
	__attribute__((constructor)) static void register_##name_(void)                   \
	{                                                                                 \
		static struct verbs_case c = {                                            \
			.file = __FILE__, .name = #name_, .body = case_##name_, __VA_ARGS__ \
		};                                                                        \
		register_case(&c);                                                        \
	}                                                                                 \
	static void case_##name_(void)

/* What this process was started to test. */
extern struct run {
	bool siw, direct, ex, srq, stock;
	enum ibv_qp_type type;
	const char *device; /* its name, if not the first of its kind */
	int kernel; /* LINUX(major, minor); on the direct device, later than any */
} run;

__attribute__((noreturn, format(printf, 3, 4)))
void fail_at(const char *file, int line, const char *format, ...);
/* Words that a later failure in this thread prints, such as a loop's current input. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/* Returns, and forgets, what the process has written to stderr. */
const char *take_stderr(void);
/* How long to wait for something that must happen. */
double patience(void);
/* Pauses between two tries. False once patience has run out. */
bool wait_longer(int tries);
/* The next number below `bound` from a seeded sequence. */
uint32_t draw(uint64_t *seed, uint32_t bound);

#define LENGTH(array) ((int)(sizeof(array) / sizeof(*(array))))
#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false (errno %d)", #condition, errno))
#define EQUAL(got, want)                                                              \
	({                                                                            \
		long long got_ = (got), want_ = (want);                               \
		if (got_ != want_)                                                    \
			FAIL("%s is %lld, not %s = %lld", #got, got_, #want, want_);  \
	})
#define OK(call) EQUAL(call, 0)
#define MADE(call)                                                  \
	({                                                          \
		__auto_type made_ = (call);                         \
		if (!made_)                                         \
			FAIL("%s: %s", #call, strerror(errno));     \
		made_;                                              \
	})
/* A constructor that must fail. Gives its errno. */
#define NOT_MADE(call)                                    \
	({                                                \
		errno = 0;                                \
		if (call)                                 \
			FAIL("%s succeeded", #call);      \
		errno;                                    \
	})
/* For input that may be called either invalid or unsupported. */
#define REFUSED(error)                                                             \
	({                                                                         \
		int error_ = (error);                                              \
		if (error_ != EINVAL && error_ != EOPNOTSUPP)                      \
			FAIL("%s is %d, not EINVAL or EOPNOTSUPP", #error, error_); \
	})
#define EVENTUALLY(condition)                                  \
	({                                                     \
		for (int tries_ = 0; !(condition); tries_++)   \
			if (!wait_longer(tries_))              \
				FAIL("%s never held", #condition); \
	})
