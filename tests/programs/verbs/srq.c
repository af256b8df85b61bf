/* Shared receive queues. */
#include "harness/work.h"

CASE(serves_many_qps_in_order, .on = BOTH, .with = SRQ, .vary = EX | UD)
{
	PAIR();
	struct side *c = SIDE(), *d = SIDE(.pd = b->pd, .srq = b->srq);
	connect_sides(c, d);
	for (int id = 0; id < 10; id++)
		RECEIVE(b, id, 100 * id, 100);
	for (int id = 0; id < 10; id++) {
		struct side *sender = id % 3 ? a : c;
		fill(sender->buffer, 20, id);
		POST(sender, IBV_WR_SEND, id, 0, 20);
		SENT(sender, id);
		EQUAL(RECEIVED(sender->peer, id).qp_num, sender->peer->qp->qp_num);
		CHECK(filled(b->buffer + 100 * id + HEADER, 20, id));
	}
}

CASE(query_and_limit, .on = BOTH, .with = SRQ, .stock_fails = SIW)
{
	struct side *s = SIDE(.depth = 20, .sge = 3);
	struct ibv_srq_attr attr;
	OK(ibv_modify_srq(s->srq, &(struct ibv_srq_attr){ .srq_limit = 5 }, IBV_SRQ_LIMIT));
	OK(ibv_query_srq(s->srq, &attr));
	CHECK(attr.max_wr >= 20 && attr.max_sge >= 3);
	EQUAL(attr.srq_limit, 5);
	REFUSED(ibv_modify_srq(s->srq, &(struct ibv_srq_attr){ .srq_limit = 1000 }, IBV_SRQ_LIMIT));
	CHECK(s->srq->context == s->context && s->srq->pd == s->pd && s->qp->srq == s->srq);
}

/* With no more than a PD and the basic type, libibverbs would call ibv_create_srq instead. */
CASE(extended, .on = RXE, .stock_fails = RXE)
{
	struct side *a = SIDE();
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	struct ibv_srq_init_attr_ex wanted = {
		.srq_context = a, .attr = { .max_wr = 10, .max_sge = 2 }, .pd = pd,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD, .srq_type = IBV_SRQT_BASIC,
	};
	struct ibv_srq *srq = MADE(verbs_get_ctx(context)->create_srq_ex(context, &wanted));
	CHECK(srq->context == context && srq->pd == pd && srq->srq_context == a);
	CHECK(wanted.attr.max_wr >= 10 && wanted.attr.max_sge >= 2);
	struct side *b = SIDE(.pd = pd, .srq = srq);
	connect_sides(a, b);
	EXCHANGE(a);
	destroy_side(b);
	OK(ibv_destroy_srq(srq));
}

CASE(resize_keeps_receives, .on = RXE, .with = SRQ)
{
	PAIR(.depth = 7);
	for (int id = 0; id < 6; id++)
		RECEIVE(b, id, id, 1);
	OK(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ .max_wr = 100 }, IBV_SRQ_MAX_WR));
	struct ibv_srq_attr attr;
	OK(ibv_query_srq(b->srq, &attr));
	CHECK(attr.max_wr >= 100);
	for (int id = 6; id < 100; id++)
		RECEIVE(b, id, id, 1);
	for (int id = 0; id < 100; id++) {
		a->buffer[0] = id;
		POST(a, IBV_WR_SEND, id, 0, 1);
		SENT(a, id);
		RECEIVED(b, id);
		EQUAL(b->buffer[id], id);
	}
}

CASE(resize_of_a_used_queue, .on = RXE, .with = SRQ)
{
	PAIR(.depth = 7);
	static const uint32_t sizes[] = { 60, 5, 200, 7 };
	for (int i = 0; i < LENGTH(sizes); i++) {
		note("max_wr %u", sizes[i]);
		for (int n = 0; n < 13; n++)
			EXCHANGE(a);
		struct ibv_sge room[] = { SGE(b, 0, 1), SGE(b, 10, 1), SGE(b, 20, 1), SGE(b, 30, 5) };
		for (int id = 0; id < 4; id++)
			OK(receive_list(b, id, room, 4));
		OK(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ .max_wr = sizes[i] }, IBV_SRQ_MAX_WR));
		for (int id = 0; id < 4; id++) {
			fill(a->buffer, 8, id);
			POST(a, IBV_WR_SEND, id, 0, 8);
			SENT(a, id);
			RECEIVED(b, id);
			OK(memcmp(b->buffer + 30, a->buffer + 3, 5));
		}
	}
}

/*
 * Linux 6.1 frees the ring when it refuses to shrink it, and crashes at the next message.
 * Stock lets that happen, so this is not run against it.
 */
CASE(refused_resize_keeps_receives, .on = BOTH, .with = SRQ)
{
	PAIR();
	for (int id = 0; id < 10; id++)
		RECEIVE(b, id, 0, 100);
	uint32_t sizes[] = { 0, 2, device_limits(b->context).max_srq_wr + 1 };
	for (int i = 0; i < LENGTH(sizes); i++)
		REFUSED(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ .max_wr = sizes[i] },
				       IBV_SRQ_MAX_WR));
	for (int id = 0; id < 10; id++) {
		POST(a, IBV_WR_SEND, id, 0, 8);
		SENT(a, id);
		RECEIVED(b, id);
	}
	EXCHANGE(a);
}
