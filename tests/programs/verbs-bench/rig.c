/* Two connected QPs in one process, shaped by the options. */
#include "bench.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>

#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

struct rig rig;
static char buffer[4096] __attribute__((aligned(4096)));

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	if (!value)
		errx(2, "%s is not set", name);
	return value;
}

void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	CHECK(devices);
	for (struct ibv_device **device = devices; *device; device++)
		if (!strcmp(ibv_get_device_name(*device), variable("DEV")))
			rig.context = ibv_open_device(*device);
	CHECK(rig.context);
}

static struct ibv_ah_attr own_address(void)
{
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };

	address.grh.sgid_index = atoi(variable("GID"));
	CHECK(!ibv_query_gid(rig.context, 1, address.grh.sgid_index, &address.grh.dgid));
	return address;
}

void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
	static struct ibv_ah_attr address;
	if (!address.is_global)
		address = own_address();

	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .qp_access_flags = ACCESS,
		.ah_attr = address, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 12,
		.timeout = 18, .retry_cnt = 6, .rnr_retry = 7,
	};
	static const struct {
		enum ibv_qp_state state;
		int rc, ud;
	} steps[] = {
		{ IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		  IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY },
		{ IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, 0 },
		{ IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		  IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_SQ_PSN },
	};

	for (int i = 0; i < 3; i++) {
		attr.qp_state = steps[i].state;
		CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | (options.ud ? steps[i].ud : steps[i].rc)));
	}
}

static struct rdma_cm_id *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(channel, &event));
	if (event->event != type)
		errx(1, "%s instead of %s", rdma_event_str(event->event), rdma_event_str(type));
	struct rdma_cm_id *id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

/* iWARP QPs can only be connected by the connection manager. */
static void connect_iwarp(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = inet_addr(variable("ADDR")) };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener, *client;

	CHECK(channel);
	CHECK(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	CHECK(!rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&address));
	CHECK(!rdma_listen(listener, 1));
	CHECK(!rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), 10000));
	next_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(client, 10000));
	next_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);

	struct rdma_conn_param parameters = { .qp_num = rig.sender.qp->qp_num };
	CHECK(!rdma_connect(client, &parameters));
	parameters.qp_num = rig.receiver.qp->qp_num;
	CHECK(!rdma_accept(next_event(channel, RDMA_CM_EVENT_CONNECT_REQUEST), &parameters));
	next_event(channel, RDMA_CM_EVENT_ESTABLISHED);
	next_event(channel, RDMA_CM_EVENT_ESTABLISHED);
}

static void make_cq(struct end *end)
{
	if (options.extended || options.domain) {
		struct ibv_cq_init_attr_ex attr = { .cqe = BURST, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN };

		if (options.domain) {
			attr.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
			attr.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
		}
		CHECK(end->cq_ex = ibv_create_cq_ex(rig.context, &attr));
		end->cq = ibv_cq_ex_to_cq(end->cq_ex);
	} else {
		CHECK(end->cq = ibv_create_cq(rig.context, BURST, NULL, NULL, 0));
	}
}

static struct ibv_qp *make_qp(const struct end *end, uint32_t depth)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq,
		.qp_type = options.ud ? IBV_QPT_UD : IBV_QPT_RC,
		.cap = { depth, depth, options.sges, options.sges, options.inlined ? MESSAGE : 0 },
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = rig.queue_pd,
	};

	if (options.extended) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
	}
	struct ibv_qp *qp = ibv_create_qp_ex(rig.context, &attr);
	CHECK(qp);
	return qp;
}

/* Of perftest's default depth. */
struct ibv_qp *small_qp(void)
{
	return make_qp(&rig.sender, 128);
}

static struct ibv_pd *thread_domain(void)
{
	struct ibv_parent_domain_init_attr attr = { .pd = rig.pd };
	struct ibv_pd *parent;

	CHECK(attr.td = ibv_alloc_td(rig.context, &(struct ibv_td_init_attr){ 0 }));
	CHECK(parent = ibv_alloc_parent_domain(rig.context, &attr));
	return parent;
}

void build_rig(void)
{
	open_device();
	CHECK(rig.pd = ibv_alloc_pd(rig.context));
	rig.queue_pd = options.domain ? thread_domain() : rig.pd;
	CHECK(rig.mr = ibv_reg_mr(rig.pd, buffer, sizeof(buffer), ACCESS));
	if (options.srq) {
		struct ibv_srq_init_attr attr = { .attr = { .max_wr = BURST, .max_sge = options.sges } };

		CHECK(rig.receiver.srq = ibv_create_srq(rig.queue_pd, &attr));
	}
	make_cq(&rig.sender);
	make_cq(&rig.receiver);
	for (int i = 0; i < options.crowd; i++)
		small_qp();
	rig.sender.qp = make_qp(&rig.sender, BURST);
	rig.receiver.qp = make_qp(&rig.receiver, BURST);

	if (rig.context->device->transport_type == IBV_TRANSPORT_IWARP) {
		connect_iwarp();
		return;
	}
	connect_qp(rig.sender.qp, rig.receiver.qp->qp_num);
	connect_qp(rig.receiver.qp, rig.sender.qp->qp_num);
	if (options.ud) {
		struct ibv_ah_attr address = own_address();

		CHECK(rig.ah = ibv_create_ah(rig.pd, &address));
	}
}
