/* Usage: forbid CALL... -- COMMAND. Runs it under a filter that refuses those system calls. */
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CALL(name) { #name, SYS_##name }

static const struct {
	const char *name;
	unsigned number;
} calls[] = {
	CALL(bind),	      CALL(io_uring_setup),    CALL(memfd_create), CALL(pidfd_getfd),
	CALL(ptrace),	      CALL(process_vm_readv),  CALL(unshare),	   CALL(userfaultfd),
	CALL(timerfd_create), CALL(process_vm_writev),
};

static void forbid(unsigned number)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { sizeof(rules) / sizeof(*rules), rules };

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		err(2, "seccomp");
}

int main(int argc, char **argv)
{
	int at = 1;

	for (; at < argc && strcmp(argv[at], "--"); at++) {
		size_t call = 0;

		while (strcmp(calls[call].name, argv[at]))
			if (++call == sizeof(calls) / sizeof(*calls))
				errx(2, "unknown call: %s", argv[at]);
		forbid(calls[call].number);
	}
	if (at + 1 >= argc)
		errx(2, "usage: forbid CALL... -- COMMAND");
	execvp(argv[at + 1], argv + at + 1);
	err(2, "%s", argv[at + 1]);
}
