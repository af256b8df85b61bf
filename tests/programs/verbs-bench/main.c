/* Usage: verbs-bench MEASURE [OPTION=NUMBER]...    Prints one sample a line. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLES = 7 };

struct options options = { .sges = 1, .list = 1, .threads = 1, .size = MESSAGE };

static const struct measure {
	const char *name;
	double (*sample)(void);
	bool needs_rig;
	bool repeats;
} measures[] = {
	{ "send", time_send, true, true },
	{ "recv", time_recv, true, true },
	{ "poll", time_poll, true, true },
	{ "empty_poll", time_empty_poll, true, true },
	{ "create_qp", time_create_qp, true, true },
	{ "connect_qp", time_connect_qp, true, true },
	{ "destroy_qp", time_destroy_qp, true, true },
	{ "reg_mr", time_reg_mr, true, true },
	{ "dereg_mr", time_dereg_mr, true, true },
	{ "cq", time_cq, true, true },
	{ "memory", memory_per_qp, true, false },
	{ "start_up", time_start_up, false, false },
	{ "vm_write", vm_write_bandwidth, false, true },
};

double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

static void set_option(const char *argument)
{
#define OPTION(name) if (sscanf(argument, #name "=%d", &options.name) == 1) return
	OPTION(sges);
	OPTION(list);
	OPTION(threads);
	OPTION(inlined);
	OPTION(extended);
	OPTION(srq);
	OPTION(ud);
	OPTION(write);
	OPTION(domain);
	OPTION(crowd);
	OPTION(size);
	errx(2, "no such option: %s", argument);
}

int main(int argc, char **argv)
{
	const struct measure *measure = NULL;

	for (size_t i = 0; argc > 1 && i < sizeof(measures) / sizeof(*measures); i++)
		if (!strcmp(argv[1], measures[i].name))
			measure = &measures[i];
	if (!measure)
		errx(2, "usage: verbs-bench MEASURE [OPTION=NUMBER]...");
	for (int i = 2; i < argc; i++)
		set_option(argv[i]);
	CHECK(options.sges <= MAX_SGES && options.list <= MAX_LIST && options.threads <= 2);

	if (measure->needs_rig)
		build_rig();
	/* The first sample pays for page faults, and under emulation for translating the code. */
	double first = measure->sample();
	if (!measure->repeats)
		printf("%f\n", first);
	for (int i = 0; measure->repeats && i < SAMPLES; i++)
		printf("%f\n", measure->sample());
	return 0;
}
