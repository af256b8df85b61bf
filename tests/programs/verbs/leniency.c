/* What hardware providers accept, and programs therefore do. */
#include "harness/work.h"

#include <sys/resource.h>

CASE(no_sge_at_all, .on = BOTH, .vary = EX | SRQ, .stock_fails = SIW)
{
	PAIR();
	OK(receive_list(b, 2, NULL, 0));
	OK(post_one(a, request(a, IBV_WR_SEND, 1, NULL, 0)));
	SENT(a, 1);
	EQUAL(RECEIVED(b, 2).byte_len, 0);
	OK(post_one(a, request(a, IBV_WR_RDMA_WRITE, 3, NULL, 0)));
	SENT(a, 3);
	OK(post_one(a, request(a, IBV_WR_RDMA_WRITE, 4, &(struct ibv_sge){ 0 }, 1)));
	SENT(a, 4);
	EXCHANGE(a);
}

CASE(read_of_nothing, .on = BOTH, .vary = EX)
{
	PAIR();
	POST(a, IBV_WR_RDMA_READ, 1, 0, 0);
	SENT(a, 1);
	OK(post_one(a, request(a, IBV_WR_RDMA_READ, 2, NULL, 0)));
	SENT(a, 2);
	EXCHANGE(a);
}

CASE(empty_inline_send, .on = BOTH, .vary = EX)
{
	PAIR();
	struct ibv_sge nothing = { 0 };
	for (int count = 0; count < 2; count++) {
		struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, count ? &nothing : NULL, count);
		wr.send_flags |= IBV_SEND_INLINE;
		RECEIVE(b, 2, 0, 100);
		OK(post_one(a, wr));
		SENT(a, 1);
		EQUAL(RECEIVED(b, 2).byte_len, 0);
	}
}

CASE(builder_without_a_setter_sends_nothing, .on = BOTH, .with = EX)
{
	PAIR(.depth = 1);
	for (int i = 0; i < 4; i++)
		EXCHANGE(a);
	RECEIVE(b, 2, 0, 100);
	ibv_wr_start(a->qpx);
	a->qpx->wr_id = 1;
	a->qpx->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(a->qpx);
	OK(ibv_wr_complete(a->qpx));
	SENT(a, 1);
	EQUAL(RECEIVED(b, 2).byte_len, 0);
}

CASE(fields_that_the_opcode_ignores_hold_rubbish, .on = BOTH, .vary = UC)
{
	PAIR();
	struct ibv_send_wr wr;
	memset(&wr, 0xa5, sizeof wr);
	wr.wr_id = 1;
	wr.next = NULL;
	wr.sg_list = ONE(a, 0, 30);
	wr.num_sge = 1;
	wr.opcode = IBV_WR_SEND;
	wr.send_flags = IBV_SEND_SIGNALED;
	RECEIVE(b, 2, 0, 100);
	OK(post_one(a, wr));
	SENT(a, 1);
	EQUAL(RECEIVED(b, 2).byte_len, 30);
}

CASE(flags_that_mean_nothing_for_the_opcode, .on = BOTH, .vary = EX | UD)
{
	PAIR();
	struct ibv_send_wr wr = request(a, run.type == IBV_QPT_UD ? IBV_WR_SEND : IBV_WR_RDMA_WRITE,
					1, ONE(a, 0, 30), 1);
	wr.send_flags |= IBV_SEND_SOLICITED | IBV_SEND_FENCE;
	OK(post_one(a, wr));
	SENT(a, 1);
}

CASE(receives_posted_before_connecting, .on = BOTH, .vary = SRQ | UD)
{
	struct side *a = SIDE(), *b = SIDE();
	step_to(b, IBV_QPS_INIT, 0);
	RECEIVE(b, 2, 0, 100);
	connect_sides(a, b);
	POST(a, IBV_WR_SEND, 1, 0, 30);
	EQUAL(RECEIVED(b, 2).byte_len, HEADER + 30);
}

CASE(receiver_stays_in_rtr, .on = RXE, .vary = UC)
{
	struct side *a = SIDE(), *b = SIDE();
	a->peer = b;
	connect_to(a, b->qp->qp_num);
	step_to(b, IBV_QPS_INIT, 0);
	step_to(b, IBV_QPS_RTR, a->qp->qp_num);
	EXCHANGE(a);
}

CASE(classic_calls_on_extended_objects, .on = BOTH, .with = EX)
{
	PAIR();
	struct ibv_qp_ex *qpx = a->qpx;
	for (int i = 0; i < 40; i++) {
		a->qpx = i % 2 ? qpx : NULL;
		run.ex = i % 3;
		EXCHANGE(a);
	}
}

CASE(sender_without_a_receive_queue, .on = BOTH, .vary = EX, .stock_fails = SIW)
{
	struct side *a = SIDE(), *b = SIDE();
	OK(ibv_destroy_qp(a->qp));
	struct ibv_qp_init_attr_ex wanted = qp_request(a);
	wanted.cap.max_recv_wr = wanted.cap.max_recv_sge = 0;
	a->qp = MADE(ibv_create_qp_ex(a->context, &wanted));
	a->qpx = run.ex ? ibv_qp_to_qp_ex(a->qp) : NULL;
	connect_sides(a, b);
	EXCHANGE(a);
	EQUAL(wanted.cap.max_recv_wr, 0);
	int error = receive_list(a, 1, NULL, 0);
	CHECK(error == ENOMEM || error == EINVAL);
	destroy_side(a);
}

CASE(receiver_without_a_send_queue, .on = RXE)
{
	struct side *a = SIDE(), *b = SIDE();
	OK(ibv_destroy_qp(b->qp));
	struct ibv_qp_init_attr_ex wanted = qp_request(b);
	wanted.cap.max_send_wr = wanted.cap.max_send_sge = wanted.cap.max_inline_data = 0;
	b->qp = MADE(ibv_create_qp_ex(b->context, &wanted));
	connect_sides(a, b);
	EXCHANGE(a);
	EQUAL(post_one(b, request(b, IBV_WR_SEND, 1, NULL, 0)), ENOMEM);
}

CASE(qp_connected_to_itself, .on = RXE, .vary = EX | UC | UD)
{
	struct side *a = SIDE();
	a->peer = a;
	connect_to(a, a->qp->qp_num);
	fill(a->buffer, 50, 1);
	RECEIVE(a, 2, 1000, 100);
	POST(a, IBV_WR_SEND, 1, 0, 50);
	SENT(a, 1);
	RECEIVED(a, 2);
	CHECK(filled(a->buffer + 1000 + HEADER, 50, 1));
}

CASE(unused_attributes_hold_rubbish, .on = RXE)
{
	PAIR();
	struct ibv_qp_attr attr;
	memset(&attr, 0xa5, sizeof attr);
	attr.min_rnr_timer = 5;
	OK(ibv_modify_qp(a->qp, &attr, IBV_QP_MIN_RNR_TIMER));
	EQUAL(a->qp->state, IBV_QPS_RTS);
	EXCHANGE(a);
	attr.qp_state = IBV_QPS_ERR;
	OK(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE));
	EQUAL(query_state(a), IBV_QPS_ERR);
}

CASE(members_outside_the_mask_hold_rubbish, .on = BOTH, .with = EX)
{
	struct side *s = SIDE();
	struct ibv_cq_init_attr_ex cq = { .cqe = 4, .flags = ~0u, .parent_domain = (void *)8 };
	OK(ibv_destroy_cq(ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(s->context, &cq)))));

	struct ibv_qp_init_attr_ex qp = qp_request(s);
	qp.xrcd = (void *)8;
	qp.rwq_ind_tbl = (void *)8;
	qp.create_flags = qp.source_qpn = ~0u;
	OK(ibv_destroy_qp(MADE(ibv_create_qp_ex(s->context, &qp))));
}

CASE(relaxed_ordering_is_optional, .on = BOTH)
{
	PAIR();
	a->mr = MADE(ibv_reg_mr(a->pd, a->buffer, a->shape.bytes,
				ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING));
	EXCHANGE(a);
}

CASE(closing_a_device_with_live_objects, .on = BOTH, .vary = SRQ)
{
	PAIR();
	EXCHANGE(a);
	RECEIVE(b, 1, 0, 100);
	OK(ibv_close_device(a->context));
	OK(ibv_close_device(b->context));
}

CASE(posting_after_setuid, .on = BOTH, .kernel_path = true, .vary = EX, .stock_fails = BOTH)
{
	PAIR();
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 1 << 20, 1 << 20 }));
	OK(setuid(65534));
	EXCHANGE(a);
	OK(ibv_req_notify_cq(a->send_cq, 0));
	OK(ibv_dereg_mr(MADE(ibv_reg_mr(a->pd, a->buffer, 64, ALL_ACCESS))));
	OK(ibv_destroy_cq(make_cq(a->context, 4)));
}

CASE(one_receive_for_a_huge_buffer, .on = RXE, .vary = SRQ, .stock_fails = RXE)
{
	PAIR();
	static const uint32_t lengths[] = { INT32_MAX, 1u << 31, UINT32_MAX };
	for (int i = 0; i < LENGTH(lengths); i++) {
		RECEIVE(b, 2, 0, lengths[i]);
		POST(a, IBV_WR_SEND, 1, 0, 2000);
		SENT(a, 1);
		EQUAL(RECEIVED(b, 2).byte_len, 2000);
	}
}

CASE(query_with_every_mask_bit, .on = BOTH)
{
	struct side *s = SIDE();
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	OK(ibv_query_qp(s->qp, &attr, IBV_QP_RATE_LIMIT - 1, &init));
	OK(ibv_query_qp(s->qp, &attr, 0, &init));
	CHECK(attr.cap.max_send_wr >= 16 && init.cap.max_send_wr >= 16);
}
