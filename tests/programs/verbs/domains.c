/* Thread domains, parent domains and single-threaded CQs. */
#include "harness/probes.h"
#include "harness/work.h"

#include <pthread.h>
#include <signal.h>

#define DOMAINS .on = BOTH, .stock_fails = BOTH

static struct ibv_td *make_td(struct ibv_context *context)
{
	return MADE(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));
}

static struct ibv_pd *make_parent(struct ibv_pd *pd, struct ibv_td *td)
{
	struct ibv_parent_domain_init_attr wanted = { .pd = pd, .td = td };
	return MADE(ibv_alloc_parent_domain(pd->context, &wanted));
}

static struct ibv_cq *cq_in(struct ibv_pd *parent)
{
	struct ibv_cq_init_attr_ex wanted = { .cqe = 64, .wc_flags = IBV_WC_STANDARD_FLAGS,
					      .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD,
					      .parent_domain = parent };
	return ibv_cq_ex_to_cq(ibv_create_cq_ex(parent->context, &wanted));
}

CASE(parent_domain_stands_for_its_pd, DOMAINS, .vary = EX | SRQ | UD)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_td *tds[] = { NULL, make_td(pd->context) };
	CHECK(tds[1]->context == pd->context);
	for (int i = 0; i < 2; i++) {
		struct ibv_pd *parent = make_parent(pd, tds[i]);
		struct ibv_cq *cq = MADE(cq_in(parent));
		struct side *a = SIDE(), *b = SIDE(.pd = parent, .cq = cq);
		CHECK(parent->context == pd->context && b->qp->pd == parent);
		connect_sides(a, b);
		EXCHANGE(a);
		OK(ibv_dereg_mr(b->mr));
		b->mr = MADE(ibv_reg_mr(pd, b->buffer, b->shape.bytes, ALL_ACCESS));
		for (int n = 0; n < 40; n++)
			EXCHANGE(n % 2 ? a : b);
		destroy_side(b);
		OK(ibv_destroy_cq(cq));
		OK(ibv_dealloc_pd(parent));
	}
	OK(ibv_dealloc_td(tds[1]));
	OK(ibv_dealloc_pd(pd));
}

CASE(domains_in_use_are_busy, DOMAINS)
{
	/* A context keeps the table that its first region makes. */
	struct ibv_context *context = SIDE()->context;
	struct footprint before = footprint(context);
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	struct ibv_td *td = make_td(context);
	struct ibv_pd *parent = make_parent(pd, td);
	EQUAL(ibv_dealloc_td(td), EBUSY);
	EQUAL(ibv_dealloc_pd(pd), EBUSY);

	struct ibv_cq *cq = MADE(cq_in(parent));
	EQUAL(ibv_dealloc_pd(parent), EBUSY);
	OK(ibv_destroy_cq(cq));

	struct ibv_srq *srq = MADE(ibv_create_srq(parent, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } }));
	EQUAL(ibv_dealloc_pd(parent), EBUSY);
	OK(ibv_destroy_srq(srq));

	struct side *s = SIDE(.pd = parent);
	OK(ibv_dereg_mr(s->mr));
	s->mr = NULL;
	EQUAL(ibv_dealloc_pd(parent), EBUSY);
	destroy_side(s);

	OK(ibv_dealloc_pd(parent));
	OK(ibv_dealloc_td(td));
	OK(ibv_dealloc_pd(pd));
	SAME_FOOTPRINT(context, before);
}

/* Either the region holds the domain, or it outlives it. */
CASE(region_of_a_parent_domain, DOMAINS)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device())), *parent = make_parent(pd, NULL);
	struct ibv_mr *mr = MADE(ibv_reg_mr(parent, pages(4096), 4096, 0));
	int error = ibv_dealloc_pd(parent);
	CHECK(!error || error == EBUSY);
	/* Takes the place of whatever was freed. */
	for (size_t size = 16; size < 512; size += 16)
		memset(MADE(malloc(size)), 0xa5, size);
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS));
	OK(ibv_dereg_mr(mr));
	if (error)
		OK(ibv_dealloc_pd(parent));
	OK(ibv_dealloc_pd(pd));
}

CASE(bad_requests, DOMAINS)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	make_td(context);
	REFUSED(NOT_MADE(ibv_alloc_td(context, &(struct ibv_td_init_attr){ .comp_mask = 1 })));
	struct ibv_parent_domain_init_attr wanted[] = {
		{ .pd = NULL },
		{ .pd = pd, .comp_mask = 1 << 9 },
		{ .pd = MADE(ibv_alloc_pd(open_device())) },
	};
	for (int i = 0; i < LENGTH(wanted); i++) {
		note("request %d", i);
		REFUSED(NOT_MADE(ibv_alloc_parent_domain(context, &wanted[i])));
	}
	struct ibv_cq_init_attr_ex cq = { .cqe = 4, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD };
	REFUSED(NOT_MADE(ibv_create_cq_ex(context, &cq)));
	OK(ibv_dealloc_pd(pd));
}

CASE(single_threaded_cq, .on = BOTH, .with = EX)
{
	PAIR(.cq_flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED, .cqe = 7);
	for (int i = 0; i < 40; i++) {
		run.ex = i % 2;
		EXCHANGE(a);
	}
	destroy_side(b);
}

/* Taking no lock must not mean making no check. */
CASE(unlocked_queues_keep_the_rules, DOMAINS, .with = EX)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	PAIR(.pd = make_parent(pd, make_td(pd->context)),
	     .cq_flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
	ibv_wr_send(a->qpx);
	EQUAL(ibv_wr_complete(a->qpx), EINVAL);
	ibv_wr_start(a->qpx);
	ibv_wr_send(a->qpx);
	ibv_wr_abort(a->qpx);
	ibv_end_poll((struct ibv_cq_ex *)b->recv_cq);
	EXCHANGE(a);

	set_state(b, IBV_QPS_ERR);
	RECEIVE(b, 1, 0, 100);
	EXPECT(b->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	POST(b, IBV_WR_SEND, 2, 0, 8);
	OK(ibv_destroy_qp(b->qp));
	CHECK(stays_empty(b->send_cq));
}

#ifdef __x86_64__
static volatile int locked_instructions;

static void count_if_locked(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)context;
	locked_instructions += *(uint8_t *)info->si_addr == 0xf0;
}

static void toggle_single_step(void)
{
	__builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() ^ 0x100);
}

static int locks_to_receive_and_poll(struct ibv_pd *pd)
{
	struct side *a = SIDE(), *b = SIDE(.pd = pd, .cq = MADE(cq_in(pd)));
	struct ibv_wc wc;
	connect_sides(a, b);
	/* A post to an empty queue is checked once, some polls or some time later, under a lock. */
	RECEIVE(b, 0, 0, 100);
	for (int polls = 0; polls < 1000; polls++)
		EQUAL(poll_some(b->recv_cq, 1, &wc), 0);
	complete_receives(a, 1, 1);
	locked_instructions = 0;
	toggle_single_step();
	RECEIVE(b, 2, 0, 100);
	int polled = poll_some(b->recv_cq, 1, &wc);
	toggle_single_step();
	EQUAL(polled, 1);
	return locked_instructions;
}

static void *sleep_for_ever(void *unused)
{
	pause();
	return unused;
}

CASE(thread_domain_takes_no_lock, DOMAINS, .vary = EX | SRQ, .kernel_path = true)
{
	/* With only one thread, no queue takes a lock. */
	OK(pthread_create(&(pthread_t){ 0 }, NULL, sleep_for_ever, NULL));
	OK(sigaction(SIGTRAP, &(struct sigaction){ .sa_sigaction = count_if_locked, .sa_flags = SA_SIGINFO }, NULL));
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	EQUAL(locks_to_receive_and_poll(make_parent(pd, NULL)), 2);
	EQUAL(locks_to_receive_and_poll(make_parent(pd, make_td(pd->context))), 0);
}
#endif
