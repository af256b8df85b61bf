#include "cm.h"

union address address(const char *text, int port)
{
	union address made = { .v6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) } };
	if (inet_pton(AF_INET, text, &made.v4.sin_addr) == 1)
		made.any.sa_family = AF_INET;
	else
		EQUAL(inet_pton(AF_INET6, text, &made.v6.sin6_addr), 1);
	return made;
}

union address local(int port)
{
	return address(MADE(getenv("ADDR")), port);
}

int port_of(struct rdma_cm_id *id)
{
	return ntohs(rdma_get_src_port(id));
}

bool same_address(const struct sockaddr *a, const struct sockaddr *b)
{
	size_t size = a->sa_family == AF_INET ? offsetof(struct sockaddr_in, sin_zero) :
						offsetof(struct sockaddr_in6, sin6_scope_id);
	return !memcmp(a, b, size);
}

struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(MADE(rdma_create_event_channel()), &id, NULL, space));
	return id;
}

int try_bind(struct rdma_cm_id *id, union address at)
{
	if (rdma_bind_addr(id, &at.any))
		return errno;
	if (id->verbs)
		check_provider(id->verbs);
	return 0;
}

void set_flag(struct rdma_cm_id *id, int option, int value)
{
	OK(rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value));
}

struct rdma_cm_id *listen_at(enum rdma_port_space space, union address at, int backlog)
{
	struct rdma_cm_id *id = new_id(space);
	OK(try_bind(id, at));
	OK(rdma_listen(id, backlog));
	return id;
}

void resolve(struct rdma_cm_id *id, union address to)
{
	OK(rdma_resolve_addr(id, NULL, &to.any, RESOLVE_MS));
	AWAIT(id, ADDR_RESOLVED);
	check_provider(id->verbs);
	OK(rdma_resolve_route(id, RESOLVE_MS));
	AWAIT(id, ROUTE_RESOLVED);
}

struct rdma_cm_id *routed_to(enum rdma_port_space space, union address to)
{
	struct rdma_cm_id *id = new_id(space);
	resolve(id, to);
	return id;
}

struct side *add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = { .qp_type = id->qp_type, .cap = { 16, 16, 1, 1, 0 } };
	OK(rdma_create_qp(id, NULL, &wanted));
	struct side *s = id->context = MADE(calloc(1, sizeof *s));
	*s = (struct side){ .shape.bytes = 8192, .context = id->verbs, .pd = id->pd, .qp = id->qp,
			    .send_cq = id->send_cq, .recv_cq = id->recv_cq, .cm_id = id };
	s->buffer = pages(s->shape.bytes);
	s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, s->shape.bytes, ALL_ACCESS));
	return s;
}

void destroy_id(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	OK(rdma_destroy_id(id));
}

struct rdma_cm_id *establish(struct rdma_cm_id *active, struct rdma_cm_id *listener)
{
	struct side *a = add_qp(active);
	OK(rdma_connect(active, NULL));
	struct rdma_cm_id *passive = AWAIT(listener, CONNECT_REQUEST).id;
	a->peer = add_qp(passive);
	a->peer->peer = a;
	OK(rdma_accept(passive, NULL));
	AWAIT(active, ESTABLISHED);
	AWAIT(passive, ESTABLISHED);
	return passive;
}

struct event await_at(const char *file, int line, struct rdma_event_channel *channel,
		      enum rdma_cm_event_type type, int status)
{
	struct rdma_cm_event *event;
	if (!readable(channel->fd, patience()))
		fail_at(file, line, "no %s came", rdma_event_str(type));
	OK(rdma_get_cm_event(channel, &event));
	if (event->event != type || event->status != status)
		fail_at(file, line, "%s (%d), not %s (%d)", rdma_event_str(event->event),
			event->status, rdma_event_str(type), status);
	struct event copy = { event->id, event->listen_id, status, event->param.conn,
			      event->param.ud, {} };
	if (copy.conn.private_data_len)
		memcpy(copy.data, copy.conn.private_data, copy.conn.private_data_len);
	OK(rdma_ack_cm_event(event));
	return copy;
}
