/* librdmacm's addresses and ports. */
#include "harness/cm.h"

static int bind_error(enum rdma_port_space space, union address at)
{
	struct rdma_cm_id *id = new_id(space);
	int error = try_bind(id, at);
	destroy_id(id);
	return error;
}

CASE(a_port_has_one_owner, .on = RXE)
{
	struct rdma_cm_id *owner = new_id(RDMA_PS_TCP);
	OK(try_bind(owner, local(0)));
	int port = port_of(owner);
	CHECK(port >= 32768 && owner->verbs && owner->port_num == 1);
	EQUAL(try_bind(owner, local(0)), EINVAL);
	EQUAL(bind_error(RDMA_PS_TCP, local(port)), EADDRINUSE);
	EQUAL(bind_error(RDMA_PS_TCP, address("0.0.0.0", port)), EADDRNOTAVAIL);
	EQUAL(bind_error(RDMA_PS_TCP, address("::", port)), EADDRNOTAVAIL);
	OK(bind_error(RDMA_PS_UDP, local(port)));
	OK(bind_error(RDMA_PS_IB, local(port)));
	destroy_id(owner);
	OK(bind_error(RDMA_PS_TCP, local(port)));
	EQUAL(bind_error(RDMA_PS_TCP, address("203.0.113.77", 0)), EADDRNOTAVAIL);
	EQUAL(bind_error(RDMA_PS_TCP, address("fe80::1", 0)), EINVAL);
}

CASE(a_reused_address_has_no_listener, .on = RXE)
{
	struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *second = new_id(RDMA_PS_TCP);
	set_flag(first, RDMA_OPTION_ID_REUSEADDR, 1);
	set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1);
	OK(try_bind(first, local(0)));
	union address at = local(port_of(first));
	OK(try_bind(second, at));
	EQUAL(bind_error(RDMA_PS_TCP, at), EADDRINUSE);
	FAILS(rdma_listen(first, 0), EADDRINUSE);
	destroy_id(second);
	OK(rdma_listen(first, 0));
	second = new_id(RDMA_PS_TCP);
	set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1);
	EQUAL(try_bind(second, at), EADDRINUSE);
}

CASE(wildcards, .on = RXE)
{
	const char *wildcards[] = { "0.0.0.0", "::" };
	for (int i = 0; i < LENGTH(wildcards); i++) {
		note("%s", wildcards[i]);
		struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, address(wildcards[i], 0), 0);
		CHECK(!listener->verbs);
		union address at = local(port_of(listener));
		struct rdma_cm_id *passive = establish(routed_to(RDMA_PS_TCP, at), listener);
		CHECK(same_address(rdma_get_local_addr(passive), &at.any));
	}

	struct rdma_cm_id *unbound = new_id(RDMA_PS_TCP);
	OK(rdma_listen(unbound, 0));
	establish(routed_to(RDMA_PS_TCP, local(port_of(unbound))), unbound);
}

CASE(a_wildcard_for_one_family, .on = RXE)
{
	struct rdma_cm_id *v6 = new_id(RDMA_PS_TCP);
	set_flag(v6, RDMA_OPTION_ID_AFONLY, 1);
	OK(try_bind(v6, address("::", 0)));
	OK(rdma_listen(v6, 0));
	int port = port_of(v6);
	struct rdma_cm_id *active = routed_to(RDMA_PS_TCP, local(port));
	OK(rdma_connect(active, PARAM(.qp_num = 1000)));
	AWAIT_STATUS(active, REJECTED, BY_PEER);

	struct rdma_cm_id *v4 = listen_at(RDMA_PS_TCP, address("0.0.0.0", port), 0);
	establish(routed_to(RDMA_PS_TCP, local(port)), v4);
	NO_EVENT(v6);
}

CASE(steps_out_of_order, .on = RXE)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	union address to = local(9), v6 = address("::1", 9);
	OK(try_bind(id, local(0)));
	int port = port_of(id), wide = 0;
	FAILS(rdma_resolve_route(id, RESOLVE_MS), EINVAL);
	FAILS(rdma_connect(id, PARAM(.qp_num = 1000)), EINVAL);
	FAILS(rdma_accept(id, PARAM(.qp_num = 1000)), EINVAL);
	FAILS(rdma_reject(id, NULL, 0), EINVAL);
	FAILS(rdma_disconnect(id), EINVAL);
	FAILS(rdma_resolve_addr(id, NULL, &v6.any, RESOLVE_MS), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &wide, sizeof wide), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, 99, &wide, sizeof wide), ENOSYS);

	resolve(id, to);
	EQUAL(port_of(id), port);
	FAILS(rdma_resolve_addr(id, NULL, &to.any, RESOLVE_MS), EINVAL);
	FAILS(rdma_listen(id, 0), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &wide, sizeof wide), EINVAL);
}
