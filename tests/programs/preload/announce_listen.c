/* Creates $WORK/listening once the program listens, on TCP or through librdmacm. */
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int announce(int result)
{
	char path[4096];
	snprintf(path, sizeof path, "%s/listening", getenv("WORK"));
	if (!result)
		close(creat(path, 0600));
	return result;
}

#define ANNOUNCING(name, Type)                                       \
	int name(Type listener, int backlog)                         \
	{                                                            \
		__typeof__(name) *next = dlsym(RTLD_NEXT, #name);    \
		return announce(next(listener, backlog));            \
	}

ANNOUNCING(listen, int)
ANNOUNCING(rlisten, int)
ANNOUNCING(rdma_listen, struct rdma_cm_id *)
