/*
 * verbs --list
 * verbs [--stock] DEVICE::TOPIC::CASE...
 *
 * Each variant of a case runs in a child process. The exit status is 0 if all passed.
 */
#include "case.h"

#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <sys/wait.h>

struct run run;
static struct verbs_case *cases, **last_case = &cases;
static __thread char noted[200];

void register_case(struct verbs_case *c)
{
	*last_case = c;
	last_case = &c->next;
}

void note(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(noted, sizeof noted, format, arguments);
	va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	printf("%s:%d: ", basename(file), line);
	vprintf(format, arguments);
	va_end(arguments);
	printf(*noted ? " [%s]\n" : "%s\n", noted);
	_exit(1);
}

const char *take_stderr(void)
{
	static char text[1 << 16];
	ssize_t length = pread(STDERR_FILENO, text, sizeof text - 1, 0);
	CHECK(length >= 0);
	text[length] = 0;
	OK(ftruncate(STDERR_FILENO, 0));
	return text;
}

/* Stock is expected to leave some requests waiting for ever. */
double patience(void)
{
	return run.stock ? 5 : 30;
}

/* Counts naps, not seconds: a guest that its host has paused has not waited. */
bool wait_longer(int tries)
{
	enum { SPINS = 20, SHORT_NAPS = 1100 };
	if (tries >= SPINS)
		usleep(tries < SHORT_NAPS ? 20 : 1000);
	return tries < SHORT_NAPS + patience() * 1000;
}

uint32_t draw(uint64_t *seed, uint32_t bound)
{
	*seed = *seed * 6364136223846793005u + 1442695040888963407u;
	return (*seed >> 33) % bound;
}

static const char *full_name(const struct verbs_case *c, enum device device)
{
	static char name[200];
	const char *file = basename(c->file);
	snprintf(name, sizeof name, "%s::%.*s::%s",
		 device == SIW ? "siw" : device == DIRECT ? "direct" : "rxe",
		 (int)strcspn(file, "."), file, c->name);
	return name;
}

static bool run_variant(const struct verbs_case *c, enum device device, unsigned variant)
{
	run.siw = device == SIW;
	run.direct = device == DIRECT;
	if (run.direct)
		run.kernel = LINUX(99, 0);
	run.ex = variant & EX;
	run.srq = variant & SRQ;
	run.type = variant & UC ? IBV_QPT_UC : variant & UD ? IBV_QPT_UD : IBV_QPT_RC;

	pid_t child = fork();
	CHECK(child >= 0);
	if (!child) {
		alarm(c->slow ? 900 : run.stock ? 20 : 150);
		c->body();
		exit(0);
	}
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	if (WIFSIGNALED(status))
		printf("killed: %s\n", strsignal(WTERMSIG(status)));

	/* Every case doubles as a test that ferroce is silent by default. */
	const char *unread = take_stderr();
	bool spoke = strstr(unread, "ferroce: ") && !getenv("FERROCE_LOG");
	printf("%s%s", unread, spoke ? "ferroce printed the above unasked\n" : "");
	if (status || spoke)
		printf("FAILED %s (%s, %s%s)\n", full_name(c, device),
		       variant & UC ? "UC" : variant & UD ? "UD" : "RC",
		       run.ex ? "extended" : "classic", run.srq ? ", SRQ" : "");
	return !status && !spoke;
}

static bool run_case(const struct verbs_case *c, enum device device)
{
	unsigned vary = c->vary;
	if (device == SIW)
		vary &= run.stock ? SRQ : SRQ | EX;
	for (unsigned variant = 0; variant <= vary; variant++) {
		bool exists = !(variant & ~vary) && (variant & (UC | UD)) != (UC | UD);
		if (exists && !run_variant(c, device, variant | c->with))
			return false;
	}
	return true;
}

static void list_case(const struct verbs_case *c, enum device device)
{
	int min_linux = device == SIW && c->siw_min_linux ? c->siw_min_linux : c->min_linux;
	/* libsiw has no extended calls, so failing such a case says nothing about it. */
	bool stock_fails = c->stock_fails & device && !(device == SIW && c->with & EX);
	printf("%s %d %d%s%s%s\n", full_name(c, device), min_linux, c->min_library,
	       c->slow ? " slow" : "", c->like_stock ? " like-stock" : "", stock_fails ? " stock-fails" : "");
}

static bool obey(const char *argument)
{
	bool listing = !strcmp(argument, "--list");
	for (const struct verbs_case *c = cases; c; c = c->next)
		for (enum device device = RXE; device <= DIRECT; device *= 2) {
			if (!((c->on | (c->on & RXE && !c->kernel_path ? DIRECT : 0)) & device))
				continue;
			if (listing)
				list_case(c, device);
			else if (!strcmp(argument, full_name(c, device)))
				return run_case(c, device);
		}
	if (!listing)
		printf("no case is named %s\n", argument);
	return listing;
}

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IONBF, 0);
	EQUAL(dup2(memfd_create("stderr", 0), STDERR_FILENO), STDERR_FILENO);
	OK(fcntl(STDERR_FILENO, F_SETFL, O_APPEND));

	struct utsname system;
	int major, minor;
	OK(uname(&system));
	EQUAL(sscanf(system.release, "%d.%d", &major, &minor), 2);
	run.kernel = LINUX(major, minor);

	run.stock = argc > 1 && !strcmp(argv[1], "--stock");
	int first = 1 + run.stock;
	CHECK(first < argc);
	bool passed = true;
	for (int i = first; i < argc; i++)
		passed &= obey(argv[i]);
	return !passed;
}
