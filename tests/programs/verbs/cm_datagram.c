/* librdmacm's UDP port space: finding a peer's QP, and multicast groups. */
#include "harness/cm.h"

enum { GRH = 40, UNSUPPORTED = 1, REJECTED = 2 };

static void send_to(struct side *s, struct rdma_ud_param *to, unsigned seed)
{
	fill(s->buffer + 1000, 100, seed);
	struct ibv_send_wr wr = {
		.sg_list = ONE(s, 1000, 100), .num_sge = 1, .opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { MADE(ibv_create_ah(s->pd, &to->ah_attr)), to->qp_num, to->qkey },
	};
	OK(post_one(s, wr));
	SENT(s, 0);
}

CASE(finds_the_servers_qp, .on = RXE)
{
	uint8_t data[181];
	fill(data, sizeof data, 1);
	struct rdma_cm_id *listener = listen_at(RDMA_PS_UDP, local(0), 0);
	struct rdma_cm_id *active = routed_to(RDMA_PS_UDP, local(port_of(listener)));
	struct side *client = add_qp(active);
	FAILS(rdma_connect(active, PARAM(DATA(data, 181))), EINVAL);
	OK(rdma_connect(active, PARAM(DATA(data, 180))));
	struct event event = AWAIT(listener, CONNECT_REQUEST);
	EQUAL(event.ud.private_data_len, 180);
	CHECK(filled(event.data, 180, 1));

	struct side *server = add_qp(event.id);
	RECEIVE(server, 1, 0, GRH + 100);
	OK(rdma_accept(event.id, PARAM(DATA(data, 100))));
	event = AWAIT(active, ESTABLISHED);
	EQUAL(event.ud.private_data_len, 136);
	CHECK(filled(event.data, 100, 1) && zeroed(event.data + 100, 36));
	EQUAL(event.ud.qp_num, server->qp->qp_num);
	EQUAL(event.ud.qkey, RDMA_UDP_QKEY);
	send_to(client, &event.ud, 2);
	EQUAL(RECEIVED(server, 1).src_qp, client->qp->qp_num);
	CHECK(filled(server->buffer + GRH, 100, 2));
	destroy_id(active);
	NO_EVENT(listener);
}

CASE(refused, .on = RXE)
{
	struct rdma_cm_id *listener = listen_at(RDMA_PS_UDP, local(0), 0);
	union address at = local(port_of(listener));
	struct rdma_cm_id *active = routed_to(RDMA_PS_UDP, at);
	OK(rdma_connect(active, NULL));
	OK(rdma_reject(AWAIT(listener, CONNECT_REQUEST).id, "no", 3));
	OK(strcmp((char *)AWAIT_STATUS(active, UNREACHABLE, REJECTED).data, "no"));

	OK(rdma_connect(active = routed_to(RDMA_PS_UDP, at), NULL));
	destroy_id(AWAIT(listener, CONNECT_REQUEST).id);
	AWAIT_STATUS(active, UNREACHABLE, REJECTED);

	destroy_id(listener);
	OK(rdma_connect(active = routed_to(RDMA_PS_UDP, at), NULL));
	AWAIT_STATUS(active, UNREACHABLE, UNSUPPORTED);
}

CASE(a_join_names_the_group, .on = RXE)
{
	union address group = address("239.1.2.3", 0), mapped = address("::ffff:239.1.2.3", 0);
	struct rdma_cm_id *id = new_id(RDMA_PS_UDP), *stream = new_id(RDMA_PS_TCP);
	FAILS(rdma_join_multicast(id, &group.any, NULL), EINVAL);
	OK(try_bind(id, local(0)));
	OK(rdma_join_multicast(id, &group.any, &group));
	struct event event = AWAIT(id, MULTICAST_JOIN);
	CHECK(event.ud.private_data == &group);
	OK(memcmp(&event.ud.ah_attr.grh.dgid, &mapped.v6.sin6_addr, 16));
	EQUAL(event.ud.qp_num, 0xffffff);
	EQUAL(event.ud.qkey, RDMA_UDP_QKEY);
	OK(rdma_leave_multicast(id, &group.any));

	OK(rdma_join_multicast(id, &group.any, NULL));
	CHECK(readable(id->channel->fd, patience()));
	OK(rdma_leave_multicast(id, &group.any));
	NO_EVENT(id);
	OK(try_bind(stream, local(0)));
	if (run.kernel >= LINUX(6, 1))
		FAILS(rdma_join_multicast(stream, &group.any, NULL), EINVAL);
}
