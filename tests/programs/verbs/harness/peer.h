/* A second process, and a line to it. */
#pragma once

#include "work.h"

#include <signal.h>

/* The other process of the last `split`. */
extern pid_t other;
/* Forks, and gives true in the child, which dies with its parent. */
bool split(void);
void say(long word);
long hear(void);
/* Returns once both processes have called it. */
void meet_up(void);
/* Connects to the other process's side, which becomes `s->peer` as far as `request` needs it. */
struct side *meet(struct side *s);

/* For the parent. Each returns once the child is in that state. */
void await_stop(void);
void await_exit(void);
void kill_child(void);
void resume_child(void);
/* Waits until the child stops, which gives true, or says a word, which is left to be heard. */
bool stops_or_speaks(void);

/* Has the process stop itself after this many instructions, unless `stop_counting` comes first. */
void stop_after(long instructions);
void stop_counting(void);

/* Has `s` send `bytes` of pattern `seed`, and waits for the send's completion. */
void send_pattern(struct side *s, int bytes, unsigned seed);
/* The next receive of `s` has id `seed`, and has put that pattern at `offset`. */
void expect_pattern(struct side *s, int offset, int bytes, unsigned seed);
/* A checked write and read, at the same offset of both buffers. */
void write_and_read_back(struct side *s, int offset, int bytes, unsigned seed);
