/* Prints the file of the provider that serves a device. */
#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: provider_file DEVICE");
	for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++) {
		if (strcmp(ibv_get_device_name(*device), argv[1]))
			continue;
		struct ibv_context *context = ibv_open_device(*device);
		Dl_info found;

		if (!context || !dladdr(context->ops.post_send, &found))
			err(1, "cannot open");
		puts(found.dli_fname);
		return 0;
	}
	errx(1, "no device");
}
