/* Names a tracer, as MPI and UCX do: $TRACER_FIRST at the start, and $TRACER_LATER at `listen`. */
#include <dlfcn.h>
#include <err.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static void name_tracer(const char *variable)
{
	const char *pid = getenv(variable);

	if (pid && prctl(PR_SET_PTRACER, atol(pid), 0, 0, 0))
		err(1, "PR_SET_PTRACER");
}

__attribute__((constructor)) static void start(void)
{
	name_tracer("TRACER_FIRST");
}

int listen(int socket, int backlog)
{
	__typeof__(listen) *next = dlsym(RTLD_NEXT, "listen");

	name_tracer("TRACER_LATER");
	return next(socket, backlog);
}
