/*
 * Says whether Open MPI's memory hooks, on which libfabric's cache of registrations then relies,
 * notice that the heap has shrunk. No RDMA device takes part.
 */
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

static volatile bool released;

static void on_release(void *address, size_t length, void *data, bool from_allocator)
{
	released = true;
}

int main(int argc, char **argv)
{
	int (*open_framework)(void *, int) = dlsym(RTLD_DEFAULT, "mca_base_framework_open");
	int (*watch)(void *, void *) = dlsym(RTLD_DEFAULT, "opal_mem_hooks_register_release");

	MPI_Init(&argc, &argv);
	if (open_framework(dlsym(RTLD_DEFAULT, "opal_memory_base_framework"), 0) || watch(on_release, NULL))
		return 1;
	sbrk(1 << 20);
	released = false;
	sbrk(-(1 << 20));
	puts(released ? "noticed" : "missed");
	return MPI_Finalize();
}
