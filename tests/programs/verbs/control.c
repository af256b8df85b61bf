/* Queries, and creation with input that must be refused. */
#include "harness/probes.h"
#include "harness/work.h"

/* Prints what both providers must report alike. */
CASE(device_and_port, .on = BOTH, .like_stock = true)
{
	struct ibv_context *context = open_device();
	struct ibv_device_attr_ex device;
	struct ibv_port_attr port;
	OK(ibv_query_device_ex(context, NULL, &device));
	OK(ibv_query_port(context, 1, &port));
	struct ibv_device_attr plain = device_limits(context), *d = &device.orig_attr;
	CHECK(d->max_qp_wr == plain.max_qp_wr && !strcmp(d->fw_ver, plain.fw_ver));
	EQUAL(d->node_guid, ibv_get_device_guid(context->device));
	EQUAL(port.state, IBV_PORT_ACTIVE);
	EQUAL(ibv_query_port(context, 2, &(struct ibv_port_attr){ 0 }), EINVAL);
	if (!run.stock)
		EQUAL(d->max_cqe, (1 << 22) - 1);
	d->max_cqe = 0;

	printf("%s, %d vectors, flags %lx, paging %lx %x\n", d->fw_ver, context->num_comp_vectors,
	       device.device_cap_flags_ex, device.odp_caps.general_caps,
	       device.odp_caps.per_transport_caps.rc_odp_caps);
	for (size_t at = offsetof(typeof(*d), node_guid); at <= offsetof(typeof(*d), phys_port_cnt); at++)
		printf("%02x", ((uint8_t *)d)[at]);
	printf("\n");
	for (size_t at = 0; at < sizeof port; at++)
		printf("%02x", ((uint8_t *)&port)[at]);
	printf("\n");
}

CASE(queries_stay_within_the_callers_struct, .on = BOTH)
{
	struct ibv_context *context = open_device();
	struct verbs_context *verbs = verbs_get_ctx(context);
	uint8_t room[1024] __attribute__((aligned(8)));
	for (size_t size = sizeof(struct ibv_device_attr); size <= sizeof(struct ibv_device_attr_ex);
	     size += 8) {
		note("size %zu", size);
		fill(room + size, 400, 1);
		OK(verbs->query_device_ex(context, NULL, (void *)room, size));
		CHECK(filled(room + size, 400, 1) && ((struct ibv_device_attr *)room)->max_qp > 0);
	}
	fill(room + sizeof(struct ibv_port_attr), 100, 1);
	OK(ibv_query_port(context, 1, (void *)room));
	CHECK(filled(room + sizeof(struct ibv_port_attr), 100, 1));
}

CASE(query_qp, .on = RXE, .vary = EX | SRQ)
{
	PAIR(.sig_all = true, .timeout = 13, .retry_cnt = 5, .rnr_retry = 6, .rnr_timer = 9);
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	OK(ibv_query_qp(a->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
	CHECK(attr.qp_state == IBV_QPS_RTS && a->qp->state == IBV_QPS_RTS);
	CHECK(attr.path_mtu == IBV_MTU_1024 && attr.dest_qp_num == b->qp->qp_num);
	CHECK(attr.timeout == 13 && attr.retry_cnt == 5 && attr.rnr_retry == 6);
	CHECK(attr.min_rnr_timer == 9 && attr.max_rd_atomic == 4 && attr.max_dest_rd_atomic == 4);
	CHECK(attr.port_num == 1 && attr.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC);
	struct ibv_ah_attr address = own_address(a->context);
	CHECK(attr.ah_attr.is_global && attr.ah_attr.grh.sgid_index == GID_INDEX);
	CHECK(attr.ah_attr.grh.hop_limit == address.grh.hop_limit);
	OK(memcmp(&attr.ah_attr.grh.dgid, &address.grh.dgid, sizeof address.grh.dgid));
	CHECK(init.send_cq == a->send_cq && init.recv_cq == a->recv_cq && init.srq == a->srq);
	CHECK(init.qp_context == a && init.qp_type == IBV_QPT_RC && init.sq_sig_all);
	CHECK(init.cap.max_send_wr >= 16 && init.cap.max_inline_data >= 64);
}

CASE(public_fields, .on = BOTH, .vary = EX | SRQ)
{
	struct side *s = SIDE(.channel = true);
	struct ibv_qp *qp = s->qp;
	CHECK(qp->context == s->context && qp->qp_context == s && qp->pd == s->pd);
	CHECK(qp->send_cq == s->send_cq && qp->recv_cq == s->recv_cq && qp->srq == s->srq);
	CHECK(qp->state == IBV_QPS_RESET && qp->qp_type == IBV_QPT_RC && qp->qp_num);
	CHECK(!s->qpx || &s->qpx->qp_base == qp);
	CHECK(s->send_cq->context == s->context && s->send_cq->cq_context == s);
	CHECK(s->send_cq->channel == s->channel && s->send_cq->cqe >= s->shape.cqe);
	EQUAL(s->channel->refcnt, 2);
	CHECK(s->cap.max_send_wr >= 16 && s->cap.max_send_sge >= 4 && s->cap.max_inline_data >= 64);
}

CASE(unknown_cq_bits, .on = BOTH, .stock_fails = RXE)
{
	struct ibv_context *context = open_device();
	struct ibv_cq_init_attr_ex wanted[] = {
		{ .cqe = 4, .comp_mask = 1 << 7 },
		{ .cqe = 4, .comp_mask = 1u << 31 },
		{ .cqe = 4, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = 1 << 7 },
		{ .cqe = 4, .wc_flags = 1 << 20 },
		{ .cqe = 4, .wc_flags = 1ull << 40 },
		{ .cqe = 4, .wc_flags = IBV_WC_EX_WITH_TM_INFO },
	};
	for (int i = 0; i < LENGTH(wanted); i++) {
		note("request %d", i);
		REFUSED(NOT_MADE(ibv_create_cq_ex(context, &wanted[i])));
	}
}

CASE(bad_cq_sizes, .on = BOTH)
{
	struct ibv_context *context = open_device();
	int sizes[] = { 0, -1, device_limits(context).max_cqe + 1 };
	for (int i = 0; i < LENGTH(sizes); i++)
		EQUAL(NOT_MADE(ibv_create_cq(context, sizes[i], NULL, NULL, 0)), EINVAL);
	EQUAL(NOT_MADE(ibv_create_cq(context, 4, NULL, NULL, context->num_comp_vectors)), EINVAL);
	EQUAL(NOT_MADE(ibv_create_cq(context, 4, NULL, NULL, -1)), EINVAL);
}

#define QP_REFUSED(s, change)                                             \
	({                                                                \
		struct ibv_qp_init_attr_ex wanted = qp_request(s);        \
		note(#change);                                            \
		change;                                                   \
		REFUSED(NOT_MADE(ibv_create_qp_ex((s)->context, &wanted))); \
	})

CASE(unknown_qp_bits, .on = BOTH, .with = EX)
{
	struct side *s = SIDE();
	QP_REFUSED(s, wanted.comp_mask |= 1 << 20);
	QP_REFUSED(s, wanted.comp_mask |= IBV_QP_INIT_ATTR_MAX_TSO_HEADER);
	QP_REFUSED(s, wanted.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS; wanted.create_flags = 1 << 20);
	QP_REFUSED(s, wanted.send_ops_flags |= 1ull << 40);
	QP_REFUSED(s, wanted.send_ops_flags |= IBV_QP_EX_WITH_TSO);
	QP_REFUSED(s, wanted.qp_type = IBV_QPT_UD);
	QP_REFUSED(s, wanted.qp_type = IBV_QPT_UC);
}

CASE(qp_past_the_limits, .on = BOTH, .vary = EX)
{
	struct side *s = SIDE();
	struct ibv_device_attr limits = device_limits(s->context);
	struct footprint before = footprint(s->context);
	QP_REFUSED(s, wanted.cap.max_send_wr = limits.max_qp_wr + 1);
	QP_REFUSED(s, wanted.cap.max_recv_wr = UINT32_MAX);
	QP_REFUSED(s, wanted.cap.max_send_sge = limits.max_sge + 1);
	QP_REFUSED(s, wanted.cap.max_recv_sge = 1 << 28);
	QP_REFUSED(s, wanted.cap.max_inline_data = 513);
	QP_REFUSED(s, wanted.cap.max_inline_data = UINT32_MAX);
	SAME_FOOTPRINT(s->context, before);
}

CASE(qp_with_wrong_members, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	struct side *s = SIDE(), *foreign = SIDE();
	QP_REFUSED(s, wanted.send_cq = NULL);
	QP_REFUSED(s, wanted.recv_cq = NULL);
	QP_REFUSED(s, wanted.recv_cq = foreign->recv_cq);
	QP_REFUSED(s, wanted.qp_type = IBV_QPT_XRC_SEND);
	QP_REFUSED(s, wanted.qp_type = IBV_QPT_RAW_PACKET);
	QP_REFUSED(s, wanted.qp_type = 0x100 | IBV_QPT_RC);
	QP_REFUSED(s, wanted.comp_mask &= ~IBV_QP_INIT_ATTR_PD);
}

CASE(unknown_modify_bits, .on = BOTH, .with = SRQ, .stock_fails = BOTH)
{
	PAIR();
	REFUSED(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ 0 }, 1 << 5));
	static const int bits[] = { 21, 24, 28, 31 };
	for (int i = 0; i < LENGTH(bits); i++) {
		note("bit %d", bits[i]);
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
		REFUSED(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE | 1u << bits[i]));
	}
	struct ibv_qp_attr wrapped = { .qp_state = 0x100 | IBV_QPS_ERR };
	REFUSED(ibv_modify_qp(a->qp, &wrapped, IBV_QP_STATE));
	EXCHANGE(a);
}

CASE(unknown_bits_elsewhere, .on = BOTH)
{
	struct side *s = SIDE();
	REFUSED(NOT_MADE(ibv_reg_mr(s->pd, s->buffer, 4096, 1 << 15)));
	struct ibv_device_attr_ex device;
	REFUSED(ibv_query_device_ex(s->context, &(struct ibv_query_device_ex_input){ 1 }, &device));

	struct ibv_srq_init_attr_ex srq = { .attr = { 4, 1, 0 }, .pd = s->pd };
	srq.comp_mask = IBV_SRQ_INIT_ATTR_PD | 1 << 9;
	REFUSED(NOT_MADE(ibv_create_srq_ex(s->context, &srq)));
	srq.comp_mask = 0;
	REFUSED(NOT_MADE(ibv_create_srq_ex(s->context, &srq)));
	srq.comp_mask = IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_TYPE;
	srq.srq_type = IBV_SRQT_XRC;
	REFUSED(NOT_MADE(ibv_create_srq_ex(s->context, &srq)));
}

CASE(refused_modify_changes_nothing, .on = RXE)
{
	struct side *a = SIDE(), *b = SIDE();
	struct ibv_qp_attr attr;
	step_to(a, IBV_QPS_INIT, 0);
	int mask = transition(a, IBV_QPS_RTS, 0, &attr);
	EQUAL(ibv_modify_qp(a->qp, &attr, mask), EINVAL);
	EQUAL(a->qp->state, IBV_QPS_INIT);
	connect_sides(a, b);
	mask = transition(a, IBV_QPS_INIT, 0, &attr);
	EQUAL(ibv_modify_qp(a->qp, &attr, mask), EINVAL);
	EXCHANGE(a);
}

CASE(what_iwarp_lacks, .on = SIW, .stock_fails = SIW)
{
	PAIR();
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_ATOMIC_CMP_AND_SWP,
		IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_BIND_MW, IBV_WR_ATOMIC_WRITE,
	};
	for (int i = 0; i < LENGTH(opcodes); i++)
		REFUSED(post_one(a, request(a, opcodes[i], 1, ONE(a, 0, 8), 1)));
	struct ibv_sge two[] = { SGE(a, 0, 8), SGE(a, 8, 8) };
	REFUSED(post_one(a, request(a, IBV_WR_RDMA_READ, 1, two, 2)));
	EXCHANGE(a);

	REFUSED(NOT_MADE(ibv_alloc_mw(a->pd, IBV_MW_TYPE_1)));
	REFUSED(NOT_MADE(ibv_create_ah(a->pd, &(struct ibv_ah_attr){ .port_num = 1 })));
	REFUSED(ibv_attach_mcast(a->qp, &(union ibv_gid){ .raw = { 0xff } }, 0));
	REFUSED(ibv_resize_cq(a->send_cq, 1000));
	QP_REFUSED(a, wanted.qp_type = IBV_QPT_UD);
	run.ex = true;
	QP_REFUSED(a, wanted.send_ops_flags |= IBV_QP_EX_WITH_SEND_WITH_IMM);
	QP_REFUSED(a, wanted.send_ops_flags |= IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);
}
