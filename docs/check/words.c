/* Sends three words to a child process. It has a bug, which docs/check.md finds. */
#include <assert.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *words[] = { "one", "two", "three" };
static char buffers[3][16];
static struct ibv_mr *mr;
static struct ibv_wc wc;

static void send_words(struct rdma_cm_id *id)
{
	for (int i = 0; i < 3; i++) {
		char *buffer = buffers[0];
		strcpy(buffer, words[i]);
		assert(!rdma_post_send(id, NULL, buffer, 16, mr, IBV_SEND_SIGNALED));
	}
	for (int i = 0; i < 3; i++)
		assert(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

static void receive_words(struct rdma_cm_id *id)
{
	for (int i = 0; i < 3; i++)
		assert(!rdma_post_recv(id, NULL, buffers[i], 16, mr));
	assert(!rdma_accept(id, NULL));
	for (int i = 0; i < 3; i++) {
		assert(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
		puts(buffers[i]);
	}
}

static struct rdma_cm_id *endpoint(const char *address, int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	struct ibv_qp_init_attr attr = { .cap = { 3, 3, 1, 1, 0 } };
	struct rdma_cm_id *id;
	assert(!rdma_getaddrinfo(address, "7471", &hints, &found));
	assert(!rdma_create_ep(&id, found, NULL, &attr));
	return id;
}

int main(int argc, char **argv)
{
	const char *address = argc > 1 ? argv[1] : "127.0.0.1";
	struct rdma_cm_id *id;
	int ready[2];
	char byte;
	assert(!pipe(ready));
	if (fork() == 0) {
		struct rdma_cm_id *listener = endpoint(address, RAI_PASSIVE);
		assert(!rdma_listen(listener, 1) && write(ready[1], "", 1) == 1);
		assert(!rdma_get_request(listener, &id));
		assert((mr = rdma_reg_msgs(id, buffers, sizeof buffers)));
		receive_words(id);
	} else {
		close(ready[1]);
		assert(read(ready[0], &byte, 1) == 1);
		id = endpoint(address, 0);
		assert((mr = rdma_reg_msgs(id, buffers, sizeof buffers)));
		assert(!rdma_connect(id, NULL));
		send_words(id);
		wait(NULL);
	}
}
