/* The how-to's first program, for the guests, which have no compiler. */
#include "../../docs/hello.c"
