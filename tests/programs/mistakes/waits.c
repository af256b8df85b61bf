#include "rig.h"

#include <pthread.h>

MISTAKE(never_acknowledges, "unacknowledged-events", HANGS)
{
	struct ibv_cq *cq;
	void *unused;
	a.channel = MADE(ibv_create_comp_channel(context));
	a.cq = MADE(ibv_create_cq(context, 16, NULL, a.channel, 0)); /* @created */
	connect_ends();
	OK(ibv_req_notify_cq(a.cq, 0));
	OK(ibv_post_send(a.qp, WRITE(SIGNALLED), &bad_send));
	OK(ibv_get_cq_event(a.channel, &cq, &unused));
	ibv_ack_cq_events(cq, !wrong);
	OK(ibv_destroy_qp(a.qp));
	OK(ibv_destroy_cq(a.cq)); /* @blocked */
}

MISTAKE(arms_too_late, "missed-event", HANGS)
{
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *unused;
	connect_ends();
	OK(ibv_post_send(a.qp, WRITE(SIGNALLED), &bad_send));
	settle();
	OK(ibv_req_notify_cq(a.cq, 0)); /* @armed */
	if (wrong || ibv_poll_cq(a.cq, 1, &wc) == 0)
		OK(ibv_get_cq_event(a.channel, &cq, &unused)); /* @sleeping */
}

MISTAKE(polls_with_no_receive, "stall", ROCE, HANGS, SEND_WAITS)
{
	struct ibv_wc wc;
	connect_ends();
	OK(ibv_post_send(a.qp, SEND(a.mr, SIGNALLED), &bad_send)); /* @posted */
	if (!wrong)
		post_receive(&b);
	while (!ibv_poll_cq(a.cq, 1, &wc)) /* @waiting */
		usleep(1000);
}

MISTAKE(sleeps_with_no_receive, "stall", ROCE, HANGS, SEND_WAITS)
{
	struct ibv_cq *cq;
	void *unused;
	connect_ends();
	OK(ibv_req_notify_cq(a.cq, 0));
	OK(ibv_post_send(a.qp, SEND(a.mr, SIGNALLED), &bad_send)); /* @posted */
	if (!wrong)
		post_receive(&b);
	OK(ibv_get_cq_event(a.channel, &cq, &unused)); /* @waiting */
}

MISTAKE(deallocates_a_busy_pd, "leak")
{
	static char buffer[64];
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, buffer, sizeof buffer, 0)); /* @created */
	if (!wrong)
		OK(ibv_dereg_mr(mr));
	MUST(!ibv_dealloc_pd(pd) != wrong); /* @deallocated */
}

MISTAKE(closes_a_busy_device, "leak")
{
	struct ibv_context *second = MADE(ibv_open_device(context->device));
	struct ibv_cq *cq = MADE(ibv_create_cq(second, 1, NULL, NULL, 0)); /* @created */
	if (!wrong)
		OK(ibv_destroy_cq(cq));
	OK(ibv_close_device(second)); /* @closed */
}

static void *receive_on_b(void *unused)
{
	post_receive(&b);
	return unused;
}

MISTAKE(shares_a_thread_domain, "thread-domain")
{
	struct ibv_parent_domain_init_attr attr = {
		.pd = MADE(ibv_alloc_pd(context)),
		.td = MADE(ibv_alloc_td(context, &(struct ibv_td_init_attr){})),
	};
	a.pd = b.pd = MADE(ibv_alloc_parent_domain(context, &attr));
	a.extended = true;
	connect_ends();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	pthread_t other;
	ibv_wr_start(qp); /* @the other thread */
	if (!wrong)
		OK(ibv_wr_complete(qp));
	OK(pthread_create(&other, NULL, receive_on_b, NULL));
	OK(pthread_join(other, NULL));
}

MISTAKE(asks_for_many_sges, "size", ROCE)
{
	struct ibv_cq *cq = MADE(ibv_create_cq(context, 1, NULL, NULL, 0));
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	attr.cap.max_send_sge = wrong ? 31 : 6;
	MUST(ibv_create_qp(pd, &attr)); /* @asked */
}
