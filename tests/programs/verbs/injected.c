/* Each system call and mapping of each create and resize fails in turn: an error, and no leak. */
#include "harness/probes.h"
#include "harness/work.h"

#include <sys/resource.h>

#define INJECTED .kernel_path = true

/* `attempt` gives whether it worked; `undo` follows one that did. */
#define FAIL_EACH_CALL(context, attempt, undo)                                       \
	({                                                                           \
		/* What the first use sets up for good is no leak. */                \
		CHECK(attempt);                                                      \
		undo;                                                                \
		struct footprint before = footprint(context);                        \
		for (int nth = 1;; nth++) {                                          \
			note("call %d of %s", nth, #attempt);                        \
			fail_call(COMMAND | MAPPING, nth);                           \
			errno = 0;                                                   \
			bool worked = attempt, injected = call_failed();             \
			CHECK(injected ? !worked && errno == ENOMEM : worked && nth > 1); \
			if (worked)                                                  \
				undo;                                                \
			SAME_FOOTPRINT(context, before);                             \
			if (worked)                                                  \
				break;                                               \
		}                                                                    \
	})

#define FAIL_CREATION(context, create, destroy)                                \
	({                                                                     \
		typeof(create) object;                                         \
		FAIL_EACH_CALL(context, (object = create), OK(destroy(object))); \
	})

CASE(pd_mr_and_srq, .on = BOTH, INJECTED)
{
	struct side *s = SIDE();
	FAIL_CREATION(s->context, ibv_alloc_pd(s->context), ibv_dealloc_pd);
	FAIL_CREATION(s->context, ibv_reg_mr(s->pd, s->buffer, 4096, ALL_ACCESS), ibv_dereg_mr);
	FAIL_CREATION(s->context, ibv_create_srq(s->pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } }),
		      ibv_destroy_srq);
}

CASE(window, .on = RXE, INJECTED, .min_linux = LINUX(5, 14))
{
	struct side *s = SIDE();
	FAIL_CREATION(s->context, ibv_alloc_mw(s->pd, IBV_MW_TYPE_2), ibv_dealloc_mw);
}

CASE(address_handle, .on = RXE, INJECTED, .min_linux = LINUX(5, 16))
{
	struct side *s = SIDE();
	struct ibv_ah_attr address = own_address(s->context);
	FAIL_CREATION(s->context, ibv_create_ah(s->pd, &address), ibv_destroy_ah);
}

CASE(cq, .on = BOTH, .vary = EX, INJECTED)
{
	struct side *s = SIDE(.channel = true);
	struct ibv_cq_init_attr_ex wanted = { .cqe = 8, .channel = s->channel };
	FAIL_CREATION(s->context,
		      run.ex ? ibv_cq_ex_to_cq(ibv_create_cq_ex(s->context, &wanted)) :
			       ibv_create_cq(s->context, 8, NULL, s->channel, 0),
		      ibv_destroy_cq);
	destroy_side(s);
}

static struct ibv_qp *another_qp(struct side *s)
{
	struct ibv_qp_init_attr_ex wanted = qp_request(s);
	return ibv_create_qp_ex(s->context, &wanted);
}

CASE(qp, .on = BOTH, .vary = EX | SRQ, INJECTED)
{
	struct side *s = SIDE();
	FAIL_CREATION(s->context, another_qp(s), ibv_destroy_qp);
	destroy_side(s);
}

/* libibverbs does without some of its own calls, so an open may work all the same. */
CASE(context, .on = BOTH, INJECTED)
{
	struct ibv_context *witness = open_device();
	struct footprint before = footprint(witness);
	int failures = 0;
	for (int nth = 1, injected = true; injected; nth++) {
		note("call %d", nth);
		fail_call(COMMAND | MAPPING, nth);
		struct ibv_context *context = ibv_open_device(witness->device);
		injected = call_failed();
		failures += !context;
		if (context) {
			struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
			destroy_side(SIDE(.pd = pd));
			OK(ibv_dealloc_pd(pd));
			OK(ibv_close_device(context));
		}
		SAME_FOOTPRINT(witness, before);
	}
	CHECK(failures);
}

CASE(rereg, .on = BOTH, INJECTED, .stock_fails = BOTH)
{
	PAIR();
	FAIL_EACH_CALL(b->context,
		       !ibv_rereg_mr(b->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b->buffer,
				     b->shape.bytes, 0),
		       EXCHANGE(a));
}

CASE(failed_destroy_leaves_a_working_object, .on = BOTH, .vary = SRQ, INJECTED, .stock_fails = SIW)
{
	PAIR();
	complete_receives(a, 1, 1);
	fail_call(COMMAND, 1);
	EQUAL(ibv_destroy_qp(b->qp), ENOMEM);
	fail_call(COMMAND, 1);
	EQUAL(ibv_dereg_mr(b->mr), ENOMEM);
	RECEIVED(b, 1);
	EXCHANGE(a);
	EXCHANGE(b);
	destroy_side(b);
}

/* Whatever the post says must be true, and the next one must ring again. */
CASE(doorbell, .on = BOTH, .vary = EX, INJECTED, .stock_fails = BOTH)
{
	PAIR();
	fill(a->buffer, 64, 1);
	fail_call(COMMAND, 1);
	int error = post_one(a, request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, 64), 1));
	CHECK(call_failed() && error >= 0);
	if (!error)
		SENT(a, 1);
	EXCHANGE(a);
	CHECK(error ? zeroed(b->buffer, 64) : filled(b->buffer, 64, 1));
}

static int resize(struct side *s, int size)
{
	if (run.srq)
		return ibv_modify_srq(s->srq, &(struct ibv_srq_attr){ .max_wr = size }, IBV_SRQ_MAX_WR);
	return ibv_resize_cq(s->recv_cq, size);
}

/* Leaves five entries in the queue that is to be resized. */
static void load(struct side *a)
{
	for (int i = 0; i < 3; i++)
		EXCHANGE(a);
	for (int id = 0; id < 5 && run.srq; id++)
		RECEIVE(a->peer, id, 0, 100);
	if (!run.srq)
		complete_receives(a, 0, 5);
}

static void unload(struct side *a)
{
	for (int id = 0; id < 5; id++) {
		if (run.srq) {
			POST(a, IBV_WR_SEND, id, 0, 8);
			SENT(a, id);
		}
		RECEIVED(a->peer, id);
	}
	for (int i = 0; i < 20; i++)
		EXCHANGE(a);
}

CASE(resize, .on = RXE, .vary = EX | SRQ, INJECTED, .stock_fails = RXE)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	/* These stay, and so do the tables that the first connection allocates. */
	connect_sides(SIDE(.pd = pd), SIDE(.pd = pd));
	for (int nth = 1, injected = true; injected; nth++) {
		note("call %d", nth);
		struct footprint before = footprint(pd->context);
		PAIR(.pd = pd);
		long rings = footprint(pd->context).device_mappings;
		load(a);
		fail_call(COMMAND | MAPPING, nth);
		int error = resize(b, 1000);
		injected = call_failed();
		/* Having tried again, it may have worked. */
		CHECK(!error || (injected && error == ENOMEM));
		unload(a);
		EQUAL(footprint(pd->context).device_mappings, rings);
		destroy_side(a);
		destroy_side(b);
		SAME_FOOTPRINT(pd->context, before);
	}
}

/* Here the large ring can never be mapped, however often that is tried. */
CASE(resize_without_address_space, .on = RXE, .vary = EX | SRQ, INJECTED, .stock_fails = RXE)
{
	PAIR();
	load(a);
	rlim_t pages_in_use;
	EQUAL(fscanf(MADE(fopen("/proc/self/statm", "r")), "%lu", &pages_in_use), 1);
	rlim_t limit = pages_in_use * getpagesize() + (512 << 10);
	OK(setrlimit(RLIMIT_AS, &(struct rlimit){ limit, limit }));
	EQUAL(resize(b, 30000), ENOMEM);
	unload(a);
	destroy_side(b);
}

#define FAIL_ALLOCATIONS(context, create, destroy)                          \
	for (int nth = 1, injected = true; injected; nth++) {               \
		note("allocation %d of %s", nth, #create);                  \
		long objects = footprint(context).kernel_objects;           \
		fail_call(ALLOCATION, nth);                                 \
		errno = 0;                                                  \
		typeof(create) object = create;                             \
		injected = call_failed();                                   \
		CHECK(object || (injected && errno == ENOMEM));             \
		if (object)                                                 \
			OK(destroy(object));                                \
		EQUAL(footprint(context).kernel_objects, objects);          \
	}

CASE(out_of_memory, .on = BOTH, .vary = EX, INJECTED)
{
	struct ibv_context *context = open_device();
	FAIL_ALLOCATIONS(context, ibv_alloc_pd(context), ibv_dealloc_pd);
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	FAIL_ALLOCATIONS(context, ibv_reg_mr(pd, &run, sizeof run, 0), ibv_dereg_mr);
	FAIL_ALLOCATIONS(context, ibv_create_cq(context, 8, NULL, NULL, 0), ibv_destroy_cq);
	FAIL_ALLOCATIONS(context, ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1, 0 } }),
			 ibv_destroy_srq);
	struct side *s = SIDE(.pd = pd);
	s->send_cq = make_cq(context, 8);
	s->recv_cq = make_cq(context, 8);
	FAIL_ALLOCATIONS(context, another_qp(s), ibv_destroy_qp);
}
