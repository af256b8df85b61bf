/* Making and ending connections through librdmacm. What the kernel does is what is right. */
#include "harness/cm.h"

#include <signal.h>
#include <sys/wait.h>

/* Declares `listener`, and `active` with a route to it. */
#define ROUTED(space)                                                \
	struct rdma_cm_id *listener = listen_at(space, local(0), 0); \
	struct rdma_cm_id *active = routed_to(space, local(port_of(listener)))
#define CONNECTED(space) \
	ROUTED(space);   \
	struct rdma_cm_id *passive = establish(active, listener)

static struct ibv_qp_attr query(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	OK(ibv_query_qp(id->qp, &attr, IBV_QP_STATE, &init));
	return attr;
}

static struct ibv_qp_attr advice(struct rdma_cm_id *id, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int given;
	OK(rdma_init_qp_attr(id, &attr, &given));
	EQUAL(given, IBV_QP_STATE | mask);
	return attr;
}

static void check_data(struct event *event, int sent, int room)
{
	EQUAL(event->conn.private_data_len, room);
	CHECK(filled(event->data, sent, 1));
	CHECK(zeroed(event->data + sent, room - sent));
}

CASE(carries_data, .on = RXE)
{
	enum rdma_port_space spaces[] = { RDMA_PS_TCP, RDMA_PS_IB };
	for (int i = 0; i < LENGTH(spaces); i++) {
		CONNECTED(spaces[i]);
		CHECK(same_address(rdma_get_local_addr(passive), rdma_get_local_addr(listener)));
		CHECK(same_address(rdma_get_peer_addr(passive), rdma_get_local_addr(active)));
		CHECK(same_address(rdma_get_peer_addr(active), rdma_get_local_addr(passive)));
		EQUAL(passive->route.num_paths, 1);
		EQUAL(passive->route.path_rec->mtu, query(active).path_mtu);

		struct side *a = active->context;
		EXCHANGE(a);
		EXCHANGE(a->peer);
		fill(a->peer->buffer, 5000, 7);
		POST(a, IBV_WR_RDMA_READ, 1, 0, 5000);
		SENT(a, 1);
		CHECK(filled(a->buffer, 5000, 7));
	}
}

CASE(private_data, .on = RXE)
{
	uint8_t data[255];
	fill(data, sizeof data, 1);
	for (int less = 0; less <= 50; less += 50) {
		ROUTED(RDMA_PS_TCP);
		add_qp(active);
		FAILS(rdma_connect(active, PARAM(DATA(data, 57))), EINVAL);
		OK(rdma_connect(active, PARAM(DATA(data, 56 - less))));
		struct event event = AWAIT(listener, CONNECT_REQUEST);
		check_data(&event, 56 - less, 56);
		CHECK(event.listen_id == listener);
		add_qp(event.id);
		OK(rdma_accept(event.id, PARAM(DATA(data, 196 - less))));
		event = AWAIT(active, ESTABLISHED);
		check_data(&event, 196 - less, 196);
		EQUAL(AWAIT(listener, ESTABLISHED).conn.private_data_len, 0);

		active = routed_to(RDMA_PS_TCP, local(port_of(listener)));
		OK(rdma_connect(active, PARAM(.qp_num = 1000 + less)));
		struct rdma_cm_id *passive = AWAIT(listener, CONNECT_REQUEST).id;
		FAILS(rdma_reject(passive, data, 149), EINVAL);
		OK(rdma_reject(passive, data, 148 - less));
		event = AWAIT_STATUS(active, REJECTED, BY_PEER);
		check_data(&event, 148 - less, 148);
	}
}

CASE(a_reply_that_is_too_long_rejects, .on = RXE)
{
	uint8_t data[197] = {};
	ROUTED(RDMA_PS_TCP);
	OK(rdma_connect(active, PARAM(.qp_num = 1000)));
	struct rdma_cm_id *passive = AWAIT(listener, CONNECT_REQUEST).id;
	FAILS(rdma_accept(passive, PARAM(DATA(data, sizeof data), .qp_num = 1001)), EINVAL);
	AWAIT_STATUS(active, REJECTED, BY_PEER);
}

/* As UCX connects: with QPs that librdmacm does not know. */
CASE(negotiates_attributes, .on = RXE)
{
	enum {
		INIT = IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
		RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		RTS = IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT |
		      IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, local(0), 0);
	struct rdma_cm_id *active = new_id(RDMA_PS_TCP);
	uint8_t tos = 32, timeout = 20;
	OK(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
	OK(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	resolve(active, local(port_of(listener)));
	EQUAL(advice(active, IBV_QPS_INIT, INIT).qp_access_flags, 0);

	OK(rdma_set_local_ece(active, &(struct ibv_ece){ .vendor_id = 0x123456, .options = 5 }));
	OK(rdma_connect(active, PARAM(.qp_num = 1000, .responder_resources = 3, .initiator_depth = 5,
				      .retry_count = 9, .rnr_retry_count = 2, .srq = 1)));
	struct event event = AWAIT(listener, CONNECT_REQUEST);
	struct rdma_cm_id *passive = event.id;
	EQUAL(event.conn.qp_num, 1000);
	EQUAL(event.conn.responder_resources, 5);
	EQUAL(event.conn.initiator_depth, 3);
	EQUAL(event.conn.retry_count, 7);
	EQUAL(event.conn.rnr_retry_count, 2);
	EQUAL(event.conn.srq, 1);
	struct ibv_ece ece;
	OK(rdma_get_remote_ece(passive, &ece));
	EQUAL(ece.vendor_id, 0x123456);
	EQUAL(ece.options, 5);

	OK(rdma_set_local_ece(passive, &(struct ibv_ece){ .vendor_id = 0x123456, .options = 4 }));
	OK(rdma_accept(passive, PARAM(.qp_num = 1001, .responder_resources = 4,
				      .initiator_depth = 0, .rnr_retry_count = 6)));
	event = AWAIT(active, CONNECT_RESPONSE);
	EQUAL(event.conn.qp_num, 1001);
	EQUAL(event.conn.responder_resources, 0);
	EQUAL(event.conn.initiator_depth, 4);
	OK(rdma_get_remote_ece(active, &ece));
	EQUAL(ece.vendor_id, 0x123456);
	EQUAL(ece.options, 4);

	EQUAL(advice(active, IBV_QPS_INIT, INIT).qp_access_flags, IBV_ACCESS_REMOTE_WRITE);
	CHECK(advice(passive, IBV_QPS_INIT, INIT).qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC);
	struct rdma_cm_id *ends[] = { active, passive };
	for (int i = 0; i < 2; i++) {
		note("end %d", i);
		struct ibv_qp_attr rtr = advice(ends[i], IBV_QPS_RTR, RTR);
		struct ibv_qp_attr rts = advice(ends[i], IBV_QPS_RTS, RTS);
		EQUAL(rtr.dest_qp_num, 1001 - i);
		EQUAL(rtr.rq_psn, advice(ends[!i], IBV_QPS_RTS, RTS).sq_psn);
		EQUAL(rtr.max_dest_rd_atomic, i ? 4 : 0);
		EQUAL(rts.max_rd_atomic, i ? 0 : 4);
		EQUAL(rts.rnr_retry, i ? 2 : 6);
		EQUAL(rts.retry_cnt, 7);
		EQUAL(rts.timeout, timeout);
		EQUAL(rtr.ah_attr.grh.traffic_class, tos);
		union ibv_gid gid;
		OK(ibv_query_gid(ends[i]->verbs, 1, rtr.ah_attr.grh.sgid_index, &gid));
		OK(memcmp(&gid, &rtr.ah_attr.grh.dgid, sizeof gid));
	}
	NO_EVENT(passive);
	OK(rdma_establish(active));
	AWAIT(passive, ESTABLISHED);
}

CASE(notify_establishes, .on = RXE)
{
	ROUTED(RDMA_PS_TCP);
	OK(rdma_connect(active, PARAM(.qp_num = 1000)));
	struct rdma_cm_id *passive = AWAIT(listener, CONNECT_REQUEST).id;
	FAILS(rdma_notify(passive, IBV_EVENT_COMM_EST), EINVAL);
	OK(rdma_accept(passive, PARAM(.qp_num = 1001)));
	OK(rdma_notify(passive, IBV_EVENT_COMM_EST));
	AWAIT(passive, ESTABLISHED);
	FAILS(rdma_notify(passive, IBV_EVENT_COMM_EST), EISCONN);
	AWAIT(active, CONNECT_RESPONSE);
	OK(rdma_establish(active));
	NO_EVENT(passive);
}

CASE(refused, .on = RXE)
{
	ROUTED(RDMA_PS_TCP);
	int port = port_of(listener);
	OK(rdma_connect(active, PARAM(.qp_num = 1000)));
	CHECK(readable(listener->channel->fd, patience()));
	struct rdma_event_channel *channel = listener->channel;
	destroy_id(listener);
	CHECK(!readable(channel->fd, 0));
	AWAIT_STATUS(active, REJECTED, BY_PEER);
	FAILS(rdma_connect(active, PARAM(.qp_num = 1000)), EINVAL);

	active = routed_to(RDMA_PS_TCP, local(port));
	add_qp(active);
	OK(rdma_connect(active, NULL));
	AWAIT_STATUS(active, REJECTED, NO_LISTENER);
	EQUAL(query(active).qp_state, IBV_QPS_ERR);
}

CASE(either_end_disconnects, .on = RXE)
{
	struct rdma_cm_id *ends[2][2];
	for (int i = 0; i < 2; i++) {
		CONNECTED(RDMA_PS_TCP);
		struct rdma_cm_id *first = ends[i][0] = i ? active : passive;
		struct rdma_cm_id *second = ends[i][1] = i ? passive : active;
		struct side *s = second->context;
		RECEIVE(s, 1, 0, 8);
		OK(rdma_disconnect(first));
		EQUAL(query(first).qp_state, IBV_QPS_ERR);
		AWAIT(second, DISCONNECTED);
		EQUAL(query(second).qp_state, IBV_QPS_RTS);
		NO_EVENT(first);
		OK(rdma_disconnect(second));
		EXPECT(s->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
		AWAIT(first, DISCONNECTED);
		OK(rdma_disconnect(first));
	}
	for (int i = 0; i < 4; i++)
		AWAIT(ends[i / 2][i % 2], TIMEWAIT_EXIT);
}

CASE(destroying_an_id_disconnects, .on = RXE)
{
	for (int asked = 0; asked < 2; asked++) {
		CONNECTED(RDMA_PS_TCP);
		if (asked) {
			OK(rdma_disconnect(active));
			AWAIT(passive, DISCONNECTED);
		}
		destroy_id(passive);
		AWAIT(active, DISCONNECTED);
		/* Linux 5.10 uses the peer's QP number again at once, and this id would make it stale. */
		destroy_id(active);
	}
}

CASE(a_connection_outlives_its_listener, .on = RXE)
{
	CONNECTED(RDMA_PS_TCP);
	int port = port_of(listener);
	destroy_id(listener);
	listen_at(RDMA_PS_TCP, local(port), 0);
	EXCHANGE(passive->context);
	NO_EVENT(active);
}

/* The peer stops itself at `stage`, and is killed there. It tells its port, or is told ours. */
enum stage { REQUESTED, ACCEPTED, ESTABLISHED };

static void be_the_peer(bool serves, enum stage stage, int socket)
{
	struct rdma_cm_id *id;
	int port;
	if (serves) {
		id = listen_at(RDMA_PS_TCP, local(0), 0);
		port = port_of(id);
		EQUAL(write(socket, &port, sizeof port), sizeof port);
		id = AWAIT(id, CONNECT_REQUEST).id;
		if (stage >= ACCEPTED)
			OK(rdma_accept(id, PARAM(.qp_num = getpid())));
		if (stage == ESTABLISHED)
			AWAIT(id, ESTABLISHED);
	} else {
		EQUAL(read(socket, &port, sizeof port), sizeof port);
		id = routed_to(RDMA_PS_TCP, local(port));
		OK(rdma_connect(id, PARAM(.qp_num = getpid())));
		if (stage >= ACCEPTED)
			AWAIT(id, CONNECT_RESPONSE);
		if (stage == ESTABLISHED)
			OK(rdma_establish(id));
	}
	raise(SIGSTOP);
}

/* All peers start before this process uses librdmacm, whose state a child cannot share. */
static void start_peers(bool serve, pid_t peers[3], int sockets[3])
{
	for (enum stage stage = REQUESTED; stage <= ESTABLISHED; stage++) {
		int pair[2];
		OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
		if (!(peers[stage] = fork()))
			be_the_peer(serve, stage, pair[0]);
		sockets[stage] = pair[1];
	}
}

static void kill_when_stopped(pid_t peer)
{
	int status;
	EQUAL(waitpid(peer, &status, WUNTRACED), peer);
	CHECK(WIFSTOPPED(status));
	OK(kill(peer, SIGKILL));
	EQUAL(waitpid(peer, &status, 0), peer);
}

CASE(the_server_dies, .on = RXE)
{
	pid_t peers[3];
	int sockets[3], port;
	start_peers(true, peers, sockets);
	for (enum stage stage = REQUESTED; stage <= ESTABLISHED; stage++) {
		note("stage %d", stage);
		EQUAL(read(sockets[stage], &port, sizeof port), sizeof port);
		struct rdma_cm_id *id = routed_to(RDMA_PS_TCP, local(port));
		OK(rdma_connect(id, PARAM(.qp_num = 1000000 + stage)));
		if (stage >= ACCEPTED)
			AWAIT(id, CONNECT_RESPONSE);
		if (stage == ESTABLISHED)
			OK(rdma_establish(id));
		kill_when_stopped(peers[stage]);
		if (stage == ESTABLISHED)
			AWAIT(id, DISCONNECTED);
		else
			AWAIT_STATUS(id, REJECTED, BY_PEER);
		EVENTUALLY(!try_bind(new_id(RDMA_PS_TCP), local(port)));
	}
}

CASE(the_client_dies, .on = RXE)
{
	pid_t peers[3];
	int sockets[3];
	start_peers(false, peers, sockets);
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, local(0), 0);
	int port = port_of(listener), mask;
	for (enum stage stage = REQUESTED; stage <= ESTABLISHED; stage++) {
		note("stage %d", stage);
		EQUAL(write(sockets[stage], &port, sizeof port), sizeof port);
		struct rdma_cm_id *id = AWAIT(listener, CONNECT_REQUEST).id;
		if (stage >= ACCEPTED)
			OK(rdma_accept(id, PARAM(.qp_num = 1000000 + stage)));
		if (stage == ESTABLISHED)
			AWAIT(id, ESTABLISHED);
		kill_when_stopped(peers[stage]);
		if (stage == ESTABLISHED) {
			AWAIT(id, DISCONNECTED);
		} else if (stage == ACCEPTED) {
			AWAIT_STATUS(id, REJECTED, BY_PEER);
		} else {
			/* An id has no events until it is accepted. */
			struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT };
			EVENTUALLY(rdma_init_qp_attr(id, &attr, &mask));
			FAILS(rdma_accept(id, PARAM(.qp_num = 1000000)), EINVAL);
			NO_EVENT(id);
		}
	}
}
