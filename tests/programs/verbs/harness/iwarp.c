/* An iWARP connection is a TCP connection, so only the connection manager can make one. */
#include "pair.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	for (;;) {
		struct rdma_cm_event *event;
		OK(rdma_get_cm_event(channel, &event));
		struct rdma_cm_event got = *event;
		OK(rdma_ack_cm_event(event));
		if (got.event == type)
			return got.id;
		/* The end of an earlier connection is no news. */
		if (got.event != RDMA_CM_EVENT_DISCONNECTED)
			FAIL("%s (%d), not %s", rdma_event_str(got.event), got.status,
			     rdma_event_str(type));
	}
}

static struct rdma_conn_param offer(struct side *s)
{
	return (struct rdma_conn_param){ .qp_num = s->qp->qp_num,
					 .initiator_depth = s->shape.rd_atomic,
					 .responder_resources = s->shape.rd_atomic };
}

void connect_iwarp(struct side *a, struct side *b)
{
	static struct rdma_event_channel *channel;
	static struct rdma_cm_id *listener;
	if (!channel) {
		/* The runner sets ADDR to the guest's own address, on siw's interface. */
		struct sockaddr_in address = { .sin_family = AF_INET };
		EQUAL(inet_pton(AF_INET, MADE(getenv("ADDR")), &address.sin_addr), 1);
		channel = MADE(rdma_create_event_channel());
		OK(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
		OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
		OK(rdma_listen(listener, 4));
	}
	step_to(a, IBV_QPS_INIT, 0);
	step_to(b, IBV_QPS_INIT, 0);

	struct rdma_conn_param call = offer(a), answer = offer(b);
	OK(rdma_create_id(channel, &a->cm_id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(a->cm_id, NULL, rdma_get_local_addr(listener), 10000));
	await(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(a->cm_id, 10000));
	await(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	OK(rdma_connect(a->cm_id, &call));
	b->cm_id = await(channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	OK(rdma_accept(b->cm_id, &answer));
	await(channel, RDMA_CM_EVENT_ESTABLISHED);
	await(channel, RDMA_CM_EVENT_ESTABLISHED);
}
