/* A user's small librdmacm program: it sends itself a message over the address given. */
#include <err.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>

#define MUST(ok) ((ok) ? (void)0 : err(1, "%s", #ok))

static struct rdma_cm_id *endpoint(const char *address, int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	struct ibv_qp_init_attr qp = { .cap = { 1, 1, 1, 1, 16 }, .sq_sig_all = 1 };
	struct rdma_cm_id *id;

	MUST(!rdma_getaddrinfo(address, "7471", &hints, &found));
	MUST(!rdma_create_ep(&id, found, NULL, &qp));
	return id;
}

static void *client(void *address)
{
	struct rdma_cm_id *id = endpoint(address, 0);

	MUST(!rdma_connect(id, NULL));
	return id;
}

int main(int argc, char **argv)
{
	struct rdma_cm_id *listener, *id;
	struct ibv_mr *region;
	struct ibv_wc done;
	char message[16] = "";
	pthread_t thread;
	void *caller;

	MUST(argc == 2);
	listener = endpoint(argv[1], RAI_PASSIVE);
	MUST(!rdma_listen(listener, 1));
	MUST(!pthread_create(&thread, NULL, client, argv[1]));
	MUST(!rdma_get_request(listener, &id));
	MUST((region = rdma_reg_msgs(id, message, sizeof(message))));
	MUST(!rdma_post_recv(id, NULL, message, sizeof(message), region));
	MUST(!rdma_accept(id, NULL));
	MUST(!pthread_join(thread, &caller));
	MUST(!rdma_post_send(caller, NULL, "hello", 6, NULL, IBV_SEND_INLINE));
	MUST(rdma_get_recv_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
	printf("%s over %s\n", message, ibv_get_device_name(id->verbs->device));
	return 0;
}
