#include "rig.h"

/* A software device frees a slot when the request is done, so waiting is enough here. */
#define UNTIL_TAKEN(post) while ((post) != 0) usleep(1000)

MISTAKE(never_signals, "send-queue-overflow")
{
	connect_ends();
	for (int i = 1; i <= 200; i++) {
		bool signals = !wrong && i % DEPTH == 0;
		UNTIL_TAKEN(ibv_post_send(a.qp, WRITE(signals ? SIGNALLED : 0), &bad_send)); /* @posted */
		if (signals)
			await_success(a.cq);
	}
}

MISTAKE(never_polls_a_batch, "send-queue-overflow")
{
	a.extended = true;
	connect_ends();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	for (int i = 0; i < 100;) {
		ibv_wr_start(qp);
		qp->wr_flags = SIGNALLED;
		ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.buffer);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, 64);
		i += ibv_wr_complete(qp) == 0; /* @posted */
		if (!wrong)
			await_success(a.cq);
	}
}

MISTAKE(reposts_receives_unpolled, "receive-queue-overflow")
{
	connect_ends();
	for (unsigned i = capacity(b.qp).max_recv_wr; i > 0; i--)
		post_receive(&b);
	/* A post that is refused has told the program, and is no finding. */
	MUST(ibv_post_recv(b.qp, RECEIVE(b.mr), &bad_receive) == ENOMEM);
	OK(ibv_post_send(a.qp, SEND(a.mr, SIGNALLED), &bad_send));
	await_success(a.cq);
	if (!wrong)
		await_success(b.cq);
	UNTIL_TAKEN(ibv_post_recv(b.qp, RECEIVE(b.mr), &bad_receive)); /* @posted */
}

MISTAKE(reposts_to_an_srq_unpolled, "receive-queue-overflow")
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 4, .max_sge = 1 } };
	b.pd = MADE(ibv_alloc_pd(context));
	b.srq = MADE(ibv_create_srq(b.pd, &init)); /* @queue created */
	connect_ends();
	for (unsigned i = 0; i < init.attr.max_wr; i++)
		OK(ibv_post_srq_recv(b.srq, RECEIVE(b.mr), &bad_receive));
	OK(ibv_post_send(a.qp, SEND(a.mr, SIGNALLED), &bad_send));
	await_success(a.cq);
	if (!wrong)
		await_success(b.cq);
	UNTIL_TAKEN(ibv_post_srq_recv(b.srq, RECEIVE(b.mr), &bad_receive)); /* @posted */
}

MISTAKE(small_cq, "cq-overflow")
{
	a.cq = MADE(ibv_create_cq(context, wrong ? 3 : 12, NULL, NULL, 0)); /* @CQ created */
	connect_ends();
	for (int i = 0; i < 12; i++)
		OK(ibv_post_send(a.qp, WRITE(SIGNALLED), &bad_send));
	usleep(500000);
	struct ibv_wc wc[12];
	MUST(ibv_poll_cq(a.cq, 12, wc) > 0); /* @seen */
}
