/* As a learner builds it: ibv_post_send is then a function in this file, and not inlined. */
#pragma GCC optimize("O0")
#include "rig.h"

#include <sys/mman.h>

static struct ibv_mr *region(struct end *end, void *buffer, int rights)
{
	return MADE(ibv_reg_mr(end->pd, buffer, SIZE, rights));
}

static void *map(void *address, int flags)
{
	void *pages = mmap(address, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	MUST(pages != MAP_FAILED);
	return pages;
}

static void connect_with_receives(void)
{
	connect_ends();
	for (int i = 0; i < 4; i++)
		post_receive(&b);
}

MISTAKE(changes_a_posted_buffer, "buffer-changed")
{
	connect_with_receives();
	OK(ibv_post_send(a.qp, SEND(a.mr, SIGNALLED), &bad_send));
	await_success(a.cq);
	struct ibv_send_wr *wr = SEND(a.mr, SIGNALLED | (wrong ? 0 : IBV_SEND_INLINE));
	wr->sg_list->length = 32;
	OK(ibv_post_send(a.qp, wr, &bad_send)); /* @posted */
	a.buffer[17]++;
	struct ibv_wc wc;
	while (!ibv_poll_cq(a.cq, 1, &wc)) /* @seen */
		;
}

MISTAKE(changes_a_buffer_before_the_answer, "buffer-changed")
{
	connect_with_receives();
	OK(ibv_post_send(a.qp, SEND(a.mr, 0), &bad_send)); /* @posted */
	a.buffer[0] += wrong;
	await_success(b.cq);
	a.buffer[0]++;
	OK(ibv_post_send(a.qp, SEND(a.mr, SIGNALLED), &bad_send));
	await_success(a.cq);
}

MISTAKE(changes_a_large_buffer_of_a_batch, "buffer-changed")
{
	a.extended = true;
	struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 16 }));
	a.cq = ibv_cq_ex_to_cq(cq);
	connect_ends();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	ibv_wr_start(qp);
	qp->wr_flags = SIGNALLED;
	ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.buffer);
	ibv_wr_set_sge_list(qp, 1, SGE(a.mr, SIZE));
	OK(ibv_wr_complete(qp)); /* @posted */
	a.buffer[SIZE / 3] += wrong;
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}) == ENOENT) /* @seen */
		;
	ibv_end_poll(cq);
	a.buffer[SIZE / 3]++;
}

MISTAKE(deregisters_early, "memory-deregistered")
{
	connect_with_receives();
	struct ibv_mr *mr = MADE(ibv_reg_mr(a.pd, a.buffer, SIZE, 0)); /* @MR registered */
	OK(ibv_post_send(a.qp, SEND(mr, SIGNALLED), &bad_send)); /* @posted */
	if (!wrong)
		await_success(a.cq);
	OK(ibv_dereg_mr(mr)); /* @deregistered */
	if (wrong)
		await(a.cq);
}

MISTAKE(deregisters_under_the_peer, "memory-deregistered")
{
	connect_ends();
	struct ibv_mr *mr = region(&b, b.buffer, ALL_RIGHTS);
	struct ibv_send_wr *wr = RDMA(IBV_WR_RDMA_READ, b.buffer, mr->rkey, SIGNALLED);
	if (wrong)
		OK(ibv_dereg_mr(mr)); /* @deregistered */
	OK(ibv_post_send(a.qp, wr, &bad_send)); /* @posted */
}

MISTAKE(frees_early, "memory-freed")
{
	connect_with_receives();
	struct ibv_mr *mr = region(&a, MADE(calloc(1, SIZE)), 0);
	OK(ibv_post_send(a.qp, SEND(mr, SIGNALLED), &bad_send)); /* @posted */
	if (!wrong)
		await_success(a.cq);
	/* As a registration cache does, it frees first and deregisters later. */
	free(mr->addr); /* @freed */
	if (wrong)
		await(a.cq);
	OK(ibv_dereg_mr(mr));
}

MISTAKE(sends_from_freed_memory, "memory-freed")
{
	connect_with_receives();
	/* glibc hands out a small block again at once. */
	enum { SMALL = 1000 };
	struct ibv_mr *mr = MADE(ibv_reg_mr(a.pd, MADE(calloc(1, SMALL)), SMALL, 0));
	free(mr->addr); /* @freed */
	if (!wrong)
		MUST(malloc(SMALL) == mr->addr);
	OK(ibv_post_send(a.qp, SEND(mr, SIGNALLED), &bad_send)); /* @posted */
	await(a.cq);
}

MISTAKE(unmaps_under_a_receive, "memory-unmapped")
{
	connect_ends();
	struct ibv_mr *mr = region(&b, map(NULL, 0), ALL_RIGHTS);
	OK(ibv_post_recv(b.qp, RECEIVE(mr), &bad_receive)); /* @posted */
	if (wrong)
		OK(munmap(mr->addr, SIZE)); /* @unmapped */
	OK(ibv_post_send(a.qp, SEND(a.mr, SIGNALLED), &bad_send));
	/* The direct device would fault as this end polls. */
	if (!wrong)
		await_success(b.cq);
	OK(munmap(mr->addr, SIZE));
}

MISTAKE(keeps_the_key_of_replaced_pages, "memory-unmapped")
{
	connect_with_receives();
	struct ibv_mr *mr = MADE(ibv_reg_mr(a.pd, map(NULL, 0), SIZE, 0)); /* @MR registered */
	map(mr->addr, MAP_FIXED);
	if (!wrong)
		mr = region(&a, mr->addr, 0);
	OK(ibv_post_send(a.qp, SEND(mr, SIGNALLED), &bad_send)); /* @posted */
	await_success(a.cq);
}

MISTAKE(keeps_the_key_of_a_large_block, "memory-unmapped")
{
	enum { LARGE = 64 << 20 };
	connect_with_receives();
	struct ibv_mr *mr = region(&a, MADE(malloc(LARGE)), 0);
	free(mr->addr); /* @unmapped */
	char *again = MADE(malloc(LARGE));
	if (!wrong)
		mr = region(&a, again, 0);
	OK(ibv_post_send(a.qp, SEND(mr, SIGNALLED), &bad_send)); /* @posted */
	await(a.cq);
}
