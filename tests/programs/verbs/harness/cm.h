/* Ids, events and connections of librdmacm. */
#pragma once

#include "work.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* An acknowledged event, with its private data. */
struct event {
	struct rdma_cm_id *id, *listen_id;
	int status;
	struct rdma_conn_param conn;
	struct rdma_ud_param ud;
	uint8_t data[256];
};

/* The reasons that a REJECTED event has as its status. */
enum { NO_LISTENER = 8, BY_PEER = 28 };
enum { RESOLVE_MS = 10000 };

/* From an IPv4 or IPv6 address as text. */
union address address(const char *text, int port);
/* On the device's own address, $ADDR. */
union address local(int port);
int port_of(struct rdma_cm_id *id);
bool same_address(const struct sockaddr *a, const struct sockaddr *b);

/* Each of these ids has a channel of its own. */
struct rdma_cm_id *new_id(enum rdma_port_space space);
struct rdma_cm_id *listen_at(enum rdma_port_space space, union address at, int backlog);
struct rdma_cm_id *routed_to(enum rdma_port_space space, union address to);
/* Resolves the address and the route, and checks who serves the device. */
void resolve(struct rdma_cm_id *id, union address to);
/* Gives the errno, or 0. */
int try_bind(struct rdma_cm_id *id, union address at);
void set_flag(struct rdma_cm_id *id, int option, int value);

/* rdma_create_qp, and what work.h needs around it. It is also the id's context. */
struct side *add_qp(struct rdma_cm_id *id);
/* Destroys the id, and its QP if it has one. */
void destroy_id(struct rdma_cm_id *id);
/* Connects a routed id, giving QPs to both ends. Gives the passive one. */
struct rdma_cm_id *establish(struct rdma_cm_id *active, struct rdma_cm_id *listener);

struct event await_at(const char *file, int line, struct rdma_event_channel *channel,
		      enum rdma_cm_event_type type, int status);
/* The next event on the channel of `id`. */
#define AWAIT_STATUS(id, type, status) \
	await_at(__FILE__, __LINE__, (id)->channel, RDMA_CM_EVENT_##type, status)
#define AWAIT(id, type) AWAIT_STATUS(id, type, 0)
#define NO_EVENT(id) CHECK(!readable((id)->channel->fd, 0.05))
#define PARAM(...) (&(struct rdma_conn_param){ __VA_ARGS__ })
#define DATA(bytes, length) .private_data = (bytes), .private_data_len = (length)
/* For librdmacm's calls, which give -1 and set errno. */
#define FAILS(call, error) ({ EQUAL(call, -1); EQUAL(errno, error); })
