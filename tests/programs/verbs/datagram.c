/* Address handles and multicast. */
#include "harness/work.h"

#include <sys/mman.h>

/* What mlx5 gives in `sl`, and UCX reads there. */
enum packet_type { IPV6 = 1, IPV4 = 2 };

static void send_by(enum packet_type type, struct side *a)
{
	struct ibv_ah_attr address = own_address(a->context);
	if (type == IPV6) {
		address.grh.sgid_index = 0;
		OK(ibv_query_gid(a->context, 1, 0, &address.grh.dgid));
	}
	a->ah = MADE(ibv_create_ah(a->pd, &address));
	POST(a, IBV_WR_SEND, 1, 0, 8);
	SENT(a, 1);
}

static enum packet_type mixed(int i)
{
	return i % 3 ? IPV4 : IPV6;
}

/* Several laps of the ring, with the same wr_id throughout and then with a new one each time. */
CASE(packet_type, .on = RXE, .with = UD, .vary = EX | SRQ)
{
	PAIR(.depth = 7);
	for (int round = 0; round < 6; round++) {
		int step = round / 3;
		for (int i = 0; i < 7; i++) {
			struct ibv_sge parts[] = { SGE(b, 5000, 0), SGE(b, 100 * i, 10),
						   SGE(b, 1000 + 100 * i, 90) };
			OK(receive_list(b, step * i, parts, LENGTH(parts)));
			send_by(mixed(round + i), a);
		}
		for (int i = 0; i < 7; i++) {
			note("round %d, datagram %d", round, i);
			struct ibv_wc wc = RECEIVED(b, step * i);
			EQUAL(wc.sl, mixed(round + i));
			EQUAL(wc.wc_flags, IBV_WC_GRH);
		}
	}
}

CASE(packet_type_after_a_reset, .on = RXE, .with = UD)
{
	PAIR(.depth = 7);
	for (int round = 0; round < 3; round++) {
		for (int i = 0; i < 7; i++)
			RECEIVE(b, 0, 100 * i, 100);
		for (int i = 0; i < 2; i++) {
			send_by(mixed(i), a);
			EQUAL(RECEIVED(b, 0).sl, mixed(i));
		}
		set_state(b, IBV_QPS_RESET);
		connect_to(b, 0);
	}
}

CASE(packet_type_on_an_srq_that_others_share, .on = RXE, .with = UD | SRQ)
{
	PAIR();
	struct side *c = SIDE(), *d = SIDE(.pd = b->pd, .srq = b->srq);
	connect_sides(c, d);
	OK(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ .max_wr = 100 }, IBV_SRQ_MAX_WR));
	for (int id = 0; id < 12; id++) {
		RECEIVE(b, id, 100 * id, 100);
		send_by(mixed(id), id % 2 ? c : a);
		usleep(5000);
	}
	for (int first = 1; first >= 0; first--)
		for (int id = first; id < 12; id += 2)
			EQUAL(RECEIVED(first ? d : b, id).sl, mixed(id));
}

CASE(packet_type_in_a_region_with_its_own_iova, .on = RXE, .with = UD)
{
	enum { IOVA = 1 << 20 };
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr_iova(b->pd, b->buffer, 4096, IOVA, ALL_ACCESS));
	for (int i = 0; i < 4; i++) {
		OK(receive_list(b, i, &(struct ibv_sge){ IOVA + 200, 100, mr->lkey }, 1));
		send_by(mixed(i), a);
		EQUAL(RECEIVED(b, i).sl, mixed(i));
	}
}

CASE(polled_after_the_buffer_is_unmapped, .on = RXE, .with = UD, .kernel_path = true)
{
	PAIR();
	RECEIVE(b, 2, 0, 100);
	send_by(IPV4, a);
	EVENTUALLY(*(volatile uint8_t *)&b->buffer[20]);
	OK(munmap(b->buffer, b->shape.bytes));
	EQUAL(RECEIVED(b, 2).sl, IPV4);
}

/* libibverbs copies `sl` into the reply's address. */
CASE(reply_to_the_sender, .on = RXE, .with = UD, .vary = EX)
{
	PAIR();
	for (enum packet_type type = IPV6; type <= IPV4; type++) {
		RECEIVE(b, 2, 0, 100);
		send_by(type, a);
		struct ibv_wc wc = RECEIVED(b, 2);
		CHECK(wc.wc_flags & IBV_WC_GRH);
		EQUAL(wc.src_qp, a->qp->qp_num);

		OK(ibv_destroy_ah(b->ah));
		b->ah = MADE(ibv_create_ah_from_wc(b->pd, &wc, (struct ibv_grh *)b->buffer, 1));
		CHECK(b->ah->context == b->context && b->ah->pd == b->pd);
		EXCHANGE(b);
	}
}

CASE(each_request_has_its_own_destination, .on = RXE, .with = UD, .vary = EX)
{
	PAIR();
	struct side *c = SIDE();
	connect_to(c, 0);
	struct ibv_sge sge = SGE(a, 0, 8);
	struct ibv_send_wr wrs[3], *bad;
	for (int i = 0; i < 3; i++)
		wrs[i] = request(a, IBV_WR_SEND, i, &sge, 1);
	wrs[0].wr.ud.remote_qkey = QKEY + 1;
	wrs[1].wr.ud.remote_qpn = c->qp->qp_num;
	CHAIN(wrs, 3);
	RECEIVE(b, 1, 0, 100);
	RECEIVE(b, 2, 0, 100);
	RECEIVE(c, 3, 0, 100);
	OK(try_post(a, wrs, &bad));
	RECEIVED(c, 3);
	RECEIVED(b, 1);
	CHECK(stays_empty(b->recv_cq));
}

CASE(ipv6, .on = RXE, .with = UD, .vary = EX)
{
	PAIR();
	struct ibv_ah_attr address = own_address(a->context);
	address.grh.sgid_index = 0;
	OK(ibv_query_gid(a->context, 1, 0, &address.grh.dgid));
	a->ah = MADE(ibv_create_ah(a->pd, &address));
	RECEIVE(b, 2, 0, 100);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	RECEIVED(b, 2);
	OK(memcmp(&((struct ibv_grh *)b->buffer)->sgid, &address.grh.dgid, sizeof address.grh.dgid));
}

CASE(bad_addresses, .on = RXE)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_ah_attr good = own_address(pd->context), address = good;
	address.is_global = 0;
	EQUAL(NOT_MADE(ibv_create_ah(pd, &address)), EINVAL);
	address = good;
	address.port_num = 2;
	EQUAL(NOT_MADE(ibv_create_ah(pd, &address)), EINVAL);
	address = good;
	address.grh.sgid_index = 200;
	CHECK(NOT_MADE(ibv_create_ah(pd, &address)) > 0);
	OK(ibv_dealloc_pd(pd));
}

/* The group is link-local and the guest's link leads nowhere; the kernel loops the packet back. */
CASE(multicast, .on = RXE, .with = UD, .vary = EX)
{
	PAIR();
	union ibv_gid group = { .raw = { [10] = 0xff, 0xff, 224, 0, 0, 1 } };
	OK(ibv_attach_mcast(b->qp, &group, 0));
	EQUAL(ibv_destroy_qp(b->qp), EBUSY);

	struct ibv_ah_attr address = own_address(a->context);
	address.grh.dgid = group;
	struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, ONE(a, 0, 30), 1);
	wr.wr.ud.ah = MADE(ibv_create_ah(a->pd, &address));
	wr.wr.ud.remote_qpn = 0xffffff;
	fill(a->buffer, 30, 1);
	RECEIVE(b, 2, 0, 100);
	OK(post_one(a, wr));
	SENT(a, 1);
	RECEIVED(b, 2);
	CHECK(filled(b->buffer + HEADER, 30, 1));

	OK(ibv_detach_mcast(b->qp, &group, 0));
	EQUAL(ibv_detach_mcast(b->qp, &group, 0), EINVAL);
	RECEIVE(b, 2, 0, 100);
	OK(post_one(a, wr));
	SENT(a, 1);
	CHECK(stays_empty(b->recv_cq));
	destroy_side(b);
}
