#pragma once
#include "case.h"

#include <stdint.h>
#include <time.h>

static inline uint64_t nanoseconds(clockid_t clock)
{
	struct timespec now;
	OK(clock_gettime(clock, &now));
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}
