/* A checked stream of every kind of request, which two processes run at each other. */
#pragma once

#include "device.h"

struct stream {
	struct side *s;
	int slot; /* the size of the longest message */
	int file; /* behind a shared buffer, or -1 */
	uint64_t posted, completed, atomics, receives, arrived, next_message;
	/* The first status of a send that was no success. */
	enum ibv_wc_status failure;
	/* Whether the device may die, and whether a post or a poll has said that it has. */
	bool may_die, died;
};

/* Both processes call it. */
struct stream start_stream(int slot, bool shared);
/* Polls both CQs, and posts if it may. True if anything happened. */
bool advance(struct stream *t, bool posts);
void end_stream(struct stream *t);

#define RUN_UNTIL(t, posts, condition)                              \
	({                                                          \
		for (int idle_ = 0; !(condition);)                  \
			if (advance(t, posts))                      \
				idle_ = 0;                          \
			else if (!wait_longer(idle_++))             \
				FAIL("%s never held", #condition);  \
	})
