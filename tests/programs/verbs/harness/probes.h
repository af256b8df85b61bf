/* What a provider does to its process, seen by standing in for libc's functions. */
#pragma once

#include "case.h"

/* Counted for the calling thread. */
extern __thread struct calls {
	long commands; /* ioctl, and write, which rings the doorbell */
	long mappings; /* of a descriptor */
	long allocations;
} calls;

enum call_kind { COMMAND = 1, MAPPING = 2, ALLOCATION = 4 };
/* Makes the nth next call of these kinds in this thread fail with ENOMEM, counting from 1. */
void fail_call(unsigned kinds, int nth);
/* Ends that, and says whether the call came. */
bool call_failed(void);

struct footprint {
	long kernel_objects, descriptors, heap_blocks, device_mappings, mapped_pages;
};
struct footprint footprint(struct ibv_context *context);

#define SAME_FOOTPRINT(context, before)                                  \
	({                                                               \
		struct footprint after = footprint(context);             \
		EQUAL(after.kernel_objects, (before).kernel_objects);    \
		EQUAL(after.descriptors, (before).descriptors);          \
		EQUAL(after.device_mappings, (before).device_mappings);  \
		EQUAL(after.mapped_pages, (before).mapped_pages);        \
		EQUAL(after.heap_blocks, (before).heap_blocks);            \
	})

/* One of rxe's counters, such as "sent_pkts". */
long device_counter(struct ibv_context *context, const char *name);
