#include "device.h"

#include <dirent.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>

struct device_process device_of(struct ibv_context *context)
{
	/* Only a private device is this case's to stop or kill. */
	CHECK(getenv("FERROCE_DIRECT_JOB"));
	struct ucred peer;
	OK(getsockopt(context->cmd_fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof peer }));
	struct device_process device = { peer.pid, syscall(SYS_pidfd_open, peer.pid, 0) };
	CHECK(device.pidfd >= 0 && device.pid != getpid());
	return device;
}

void signal_device(struct device_process device, int signal)
{
	OK(syscall(SYS_pidfd_send_signal, device.pidfd, signal, NULL, 0));
}

static FILE *proc_file(pid_t pid, const char *name)
{
	char path[64];
	snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
	return MADE(fopen(path, "r"));
}

static const char *status_text(pid_t pid, const char *name)
{
	static char line[400];
	FILE *file = proc_file(pid, "status");
	while (fgets(line, sizeof line, file))
		if (!strncmp(line, name, strlen(name)) && line[strlen(name)] == ':') {
			fclose(file);
			return line + strlen(name) + 1;
		}
	FAIL("process %d has no %s", pid, name);
}

long status_field(pid_t pid, const char *name)
{
	return strtoul(status_text(pid, name), NULL, strncmp(name, "Sig", 3) ? 10 : 16);
}

void stop_device(struct device_process device)
{
	signal_device(device, SIGSTOP);
	EVENTUALLY(strstr(status_text(device.pid, "State"), "stopped"));
}

void await_device_exit(struct device_process device)
{
	EVENTUALLY(readable(device.pidfd, 0));
	OK(close(device.pidfd));
}

long entries_in(const char *format, ...)
{
	char path[400];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(path, sizeof path, format, arguments);
	va_end(arguments);
	DIR *folder = MADE(opendir(path));
	long count = 0;
	while (readdir(folder))
		count++;
	closedir(folder);
	return count - 2;
}

long mappings_of(pid_t pid, const char *name, void (*visit)(uint8_t *start, size_t length))
{
	FILE *maps = proc_file(pid, "maps");
	long count = 0;
	size_t start, end;
	for (char line[1000]; fgets(line, sizeof line, maps);) {
		if (!strstr(line, name))
			continue;
		EQUAL(sscanf(line, "%zx-%zx", &start, &end), 2);
		count++;
		if (visit)
			visit((uint8_t *)start, end - start);
	}
	fclose(maps);
	return count;
}

void write_file(const char *path, const char *text)
{
	FILE *file = MADE(fopen(path, "w"));
	fputs(text, file);
	OK(fclose(file));
}

int share_buffer(struct side *s)
{
	int file = memfd_create("buffer", MFD_CLOEXEC), bytes = s->shape.bytes;
	OK(ftruncate(file, bytes));
	OK(ibv_dereg_mr(s->mr));
	CHECK(mmap(s->buffer, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == s->buffer);
	s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, bytes, ALL_ACCESS));
	return file;
}

void enter_namespaces(int flags)
{
	char user[40], group[40];
	sprintf(user, "%d %d 1", geteuid(), geteuid());
	sprintf(group, "%d %d 1", getegid(), getegid());
	OK(unshare(CLONE_NEWUSER | flags));
	write_file("/proc/self/setgroups", "deny");
	write_file("/proc/self/uid_map", user);
	write_file("/proc/self/gid_map", group);
}
