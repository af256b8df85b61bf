#include "rig.h"

#include <dlfcn.h>
#include <netdb.h>

struct end a, b;
struct ibv_context *context;
struct ibv_send_wr *bad_send;
struct ibv_recv_wr *bad_receive;

static struct rdma_event_channel *events;
static struct rdma_cm_id *listener;

void die(const char *what, const char *file, int line)
{
	fprintf(stderr, "%s:%d: failed: %s (%m)\n", file, line, what);
	exit(99);
}

static struct ibv_qp_init_attr_ex prepare(struct end *end)
{
	end->pd = end->pd ?: MADE(ibv_alloc_pd(context));
	end->channel = end->channel ?: MADE(ibv_create_comp_channel(context));
	end->cq = end->cq ?: MADE(ibv_create_cq(context, 1024, NULL, end->channel, 0));
	end->buffer = MADE(calloc(1, SIZE));
	end->mr = MADE(ibv_reg_mr(end->pd, end->buffer, SIZE, ALL_RIGHTS));
	return (struct ibv_qp_init_attr_ex){
		.send_cq = end->cq,
		.recv_cq = end->cq,
		.srq = end->srq,
		.cap = { DEPTH, DEPTH, 1, 1, 32 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (end->extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = end->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
	};
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	OK(rdma_get_cm_event(events, &event));
	MUST(event->event == type);
	struct rdma_cm_id *id = event->id;
	OK(rdma_ack_cm_event(event));
	return id;
}

static void give_qp(struct end *end, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr_ex attr = prepare(end);
	OK(rdma_create_qp_ex(id, &attr));
	end->qp = id->qp;
}

void connect_ends(void)
{
	struct rdma_conn_param param = { .responder_resources = 1, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7 };
	struct rdma_cm_id *client;
	OK(rdma_listen(listener, 1));
	OK(rdma_create_id(events, &client, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), 5000));
	OK(rdma_resolve_route(expect(RDMA_CM_EVENT_ADDR_RESOLVED), 5000));
	give_qp(&a, expect(RDMA_CM_EVENT_ROUTE_RESOLVED));
	OK(rdma_connect(client, &param));
	struct rdma_cm_id *server = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
	give_qp(&b, server);
	OK(rdma_accept(server, &param));
	expect(RDMA_CM_EVENT_ESTABLISHED);
	expect(RDMA_CM_EVENT_ESTABLISHED);
}

void make_ends(void)
{
	for (struct end **end = (struct end *[]){ &a, &b, NULL }; *end; end++) {
		struct ibv_qp_init_attr_ex init = prepare(*end);
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_RIGHTS };
		(*end)->qp = MADE(ibv_create_qp_ex(context, &init));
		OK(ibv_modify_qp((*end)->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	}
}

struct ibv_qp_attr attributes_for(struct end *far)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = far->qp->qp_num,
		.rq_psn = 100,
		.sq_psn = 100,
		.max_rd_atomic = 4,
		.max_dest_rd_atomic = 4,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = atoi(MADE(getenv("GID"))), .hop_limit = 1 } },
	};
	OK(ibv_query_gid(context, 1, attr.ah_attr.grh.sgid_index, &attr.ah_attr.grh.dgid));
	return attr;
}

void to_rts(struct end *end, struct ibv_qp_attr attr)
{
	if (end->qp->state != IBV_QPS_RTR)
		OK(ibv_modify_qp(end->qp, &attr, TO_RTR));
	attr.qp_state = IBV_QPS_RTS;
	OK(ibv_modify_qp(end->qp, &attr,
			 IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				 IBV_QP_MAX_QP_RD_ATOMIC));
}

struct ibv_qp_cap capacity(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	OK(ibv_query_qp(qp, &attr, IBV_QP_CAP, &init));
	return attr.cap;
}

void post_receive(struct end *end)
{
	OK(ibv_post_recv(end->qp, RECEIVE(end->mr), &bad_receive));
}

struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		usleep(100);
	MUST(count == 1);
	return wc;
}

void await_success(struct ibv_cq *cq)
{
	MUST(await(cq).status == IBV_WC_SUCCESS);
}

void settle(void)
{
	/* The answer to a read comes after the acknowledgements that `b` has sent. */
	usleep(20000);
	for (int round = 0; round < 2; round++) {
		struct ibv_send_wr *read = REQUEST(b.mr, 1, .opcode = IBV_WR_RDMA_READ, .send_flags = SIGNALLED,
						   .wr.rdma = { (uintptr_t)a.buffer, a.mr->rkey });
		read->sg_list->addr += SIZE - 1;
		OK(ibv_post_send(b.qp, read, &bad_send));
		await_success(b.cq);
	}
}

int main(int count, char **arguments)
{
	MUST(count == 3);
	char *name;
	MUST(asprintf(&name, "mistake_%s", arguments[1]) > 0);
	void (*mistake)(bool) = MADE(dlsym(RTLD_DEFAULT, name));

	struct addrinfo *own;
	OK(getaddrinfo(MADE(getenv("ADDR")), NULL, NULL, &own));
	events = MADE(rdma_create_event_channel());
	OK(rdma_create_id(events, &listener, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, own->ai_addr));
	context = MADE(listener->verbs);
	OK(strcmp(context->device->name, MADE(getenv("DEV"))));

	mistake(!strcmp(arguments[2], "wrong"));
	return 0;
}
