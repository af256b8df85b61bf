#include "probes.h"

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

__thread struct calls calls;
static __thread unsigned failing_kinds;
static __thread int calls_until_failure;
static atomic_long heap_blocks, mapped_pages;

void fail_call(unsigned kinds, int nth)
{
	failing_kinds = kinds;
	calls_until_failure = nth;
}

bool call_failed(void)
{
	failing_kinds = 0;
	return calls_until_failure <= 0;
}

static bool fails(enum call_kind kind, long *count)
{
	++*count;
	if (!(failing_kinds & kind) || --calls_until_failure)
		return false;
	errno = ENOMEM;
	return true;
}

long syscall(long number, ...)
{
	static long (*next)(long, ...);
	long words[6];
	va_list arguments;
	va_start(arguments, number);
	for (int i = 0; i < LENGTH(words); i++)
		words[i] = va_arg(arguments, long);
	va_end(arguments);

	bool command = number == SYS_ioctl || (number == SYS_write && (int)words[0] > STDERR_FILENO);
	if (command && fails(COMMAND, &calls.commands))
		return -1;
	next = next ?: dlsym(RTLD_NEXT, "syscall");
	return next(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

/* These two go on to libc's, or to the direct device's preload. */
int ioctl(int fd, unsigned long request, ...)
{
	static __typeof__(ioctl) *next;
	va_list arguments;
	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);
	va_end(arguments);
	if (fails(COMMAND, &calls.commands))
		return -1;
	next = next ?: dlsym(RTLD_NEXT, "ioctl");
	return next(fd, request, argument);
}

ssize_t write(int fd, const void *bytes, size_t length)
{
	static __typeof__(write) *next;
	if (fd > STDERR_FILENO && fails(COMMAND, &calls.commands))
		return -1;
	next = next ?: dlsym(RTLD_NEXT, "write");
	return next(fd, bytes, length);
}

static long pages_in(size_t length)
{
	return (length + getpagesize() - 1) / getpagesize();
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
	if (fd >= 0 && fails(MAPPING, &calls.mappings))
		return MAP_FAILED;
	void *start = (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
	if (start != MAP_FAILED && !(flags & MAP_FIXED))
		mapped_pages += pages_in(length);
	return start;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

int munmap(void *address, size_t length)
{
	mapped_pages -= pages_in(length);
	return syscall(SYS_munmap, address, length);
}

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

static void *counted(void *block)
{
	heap_blocks += !!block;
	return block;
}

#define ALLOCATE(call) (fails(ALLOCATION, &calls.allocations) ? NULL : counted(call))

void *malloc(size_t size)
{
	return ALLOCATE(__libc_malloc(size));
}

void *calloc(size_t count, size_t size)
{
	return ALLOCATE(__libc_calloc(count, size));
}

void *aligned_alloc(size_t alignment, size_t size)
{
	return ALLOCATE(__libc_memalign(alignment, size));
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
	*block = aligned_alloc(alignment, size);
	return *block ? 0 : ENOMEM;
}

void *realloc(void *block, size_t size)
{
	bool existed = block;
	void *moved = ALLOCATE(__libc_realloc(block, size));
	if (moved || !size)
		heap_blocks -= existed;
	return moved;
}

void free(void *block)
{
	heap_blocks -= !!block;
	__libc_free(block);
}

/* The kernel hands out the lowest free handle, so new PDs fill the gaps and then count the rest. */
static long kernel_objects(struct ibv_context *context)
{
	struct ibv_pd *pds[24];
	for (int i = 0; i < LENGTH(pds); i++)
		pds[i] = MADE(ibv_alloc_pd(context));
	long objects = pds[LENGTH(pds) - 1]->handle + 1 - LENGTH(pds);
	for (int i = 0; i < LENGTH(pds); i++)
		OK(ibv_dealloc_pd(pds[i]));
	return objects;
}

static long descriptors(void)
{
	DIR *folder = MADE(opendir("/proc/self/fd"));
	long count = 0;
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

static long device_mappings(void)
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	char line[512];
	long count = 0;
	while (fgets(line, sizeof line, maps))
		count += !!strstr(line, "/dev/infiniband/");
	fclose(maps);
	return count;
}

struct footprint footprint(struct ibv_context *context)
{
	struct footprint now = { .kernel_objects = kernel_objects(context) };
	now.descriptors = descriptors();
	now.device_mappings = device_mappings();
	now.mapped_pages = mapped_pages;
	now.heap_blocks = heap_blocks;
	return now;
}

static FILE *counter_file(struct ibv_context *context, const char *name, const char *mode)
{
	char path[512];
	snprintf(path, sizeof path, "%s/ports/1/hw_counters/%s", context->device->ibdev_path, name);
	return MADE(fopen(path, mode));
}

long device_counter(struct ibv_context *context, const char *name)
{
	/* The kernel serves a cached value for `lifespan` milliseconds. */
	FILE *file = counter_file(context, "lifespan", "w");
	fputs("0", file);
	OK(fclose(file));
	usleep(12000);

	long value;
	file = counter_file(context, name, "r");
	EQUAL(fscanf(file, "%ld", &value), 1);
	fclose(file);
	return value;
}
