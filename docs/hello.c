/*
 * A client writes a line of text straight into a server's memory.
 *
 *     hello                 waits for one client, and prints what it wrote
 *     hello ADDRESS TEXT    is that client
 */
#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <string.h>

#define MUST(ok) ((ok) ? (void)0 : err(1, "%s", #ok))

static char buffer[256];

/* What a peer must know to write into a region. */
struct target {
	uint64_t address;
	uint32_t rkey;
};

/* librdmacm finds the device for an address, and makes a queue pair (QP) and its CQs there. */
static struct rdma_cm_id *endpoint(const char *address, int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	struct ibv_qp_init_attr qp = { .cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1 } };
	struct rdma_cm_id *id;

	MUST(!rdma_getaddrinfo(address, "7471", &hints, &found));
	MUST(!rdma_create_ep(&id, found, NULL, &qp));
	rdma_freeaddrinfo(found);
	return id;
}

/* A post only queues a request. Its outcome comes later, on a completion queue (CQ). */
static struct ibv_wc completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		;
	MUST(count == 1);
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "%s", ibv_wc_status_str(wc.status));
	return wc;
}

static void hang_up(struct rdma_cm_id *id, struct ibv_mr *region)
{
	MUST(!rdma_disconnect(id));
	MUST(!ibv_dereg_mr(region));
	rdma_destroy_ep(id);
}

static void server(void)
{
	struct rdma_cm_id *listener = endpoint("0.0.0.0", RAI_PASSIVE), *id;

	MUST(!rdma_listen(listener, 1));
	MUST(!rdma_get_request(listener, &id));

	/* The device touches only registered memory, and only in the ways allowed here. */
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_mr *region = ibv_reg_mr(id->pd, buffer, sizeof(buffer), rights);
	MUST(region);

	/* A plain write would land unnoticed. One with immediate data completes a receive. */
	struct ibv_recv_wr receive = { 0 }, *refused;
	MUST(!ibv_post_recv(id->qp, &receive, &refused));

	struct target target = { (uintptr_t)buffer, region->rkey };
	struct rdma_conn_param reply = { .private_data = &target, .private_data_len = sizeof(target) };
	MUST(!rdma_accept(id, &reply));

	int length = completion(id->recv_cq).byte_len;
	printf("%s received: %.*s\n", ibv_get_device_name(id->verbs->device), length, buffer);
	hang_up(id, region);
	rdma_destroy_ep(listener);
}

static void client(const char *address, const char *text)
{
	struct rdma_cm_id *id = endpoint(address, 0);
	struct ibv_mr *region = ibv_reg_mr(id->pd, buffer, sizeof(buffer), 0);
	struct target target;

	MUST(region);
	MUST(!rdma_connect(id, NULL));
	memcpy(&target, id->event->param.conn.private_data, sizeof(target));

	snprintf(buffer, sizeof(buffer), "%s", text);
	struct ibv_sge source = { (uintptr_t)buffer, strlen(buffer), region->lkey };
	struct ibv_send_wr *refused, write = {
		.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
		.send_flags = IBV_SEND_SIGNALED,
		.sg_list = &source,
		.num_sge = 1,
		.wr.rdma = { target.address, target.rkey },
	};
	MUST(!ibv_post_send(id->qp, &write, &refused));

	/* Until this returns, the buffer is the device's. */
	completion(id->send_cq);
	hang_up(id, region);
}

int main(int argc, char **argv)
{
	if (argc == 1)
		server();
	else if (argc == 3)
		client(argv[1], argv[2]);
	else
		errx(2, "usage: hello [ADDRESS TEXT]");
}
