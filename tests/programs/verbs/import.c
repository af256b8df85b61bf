/* Sharing a device, a PD and an MR through the command descriptor. */
#include "harness/probes.h"
#include "harness/work.h"

#include <sys/wait.h>

#define IMPORTS .on = BOTH, .stock_fails = BOTH

static struct ibv_context *import_device(struct side *owner)
{
	return MADE(ibv_import_device(dup(owner->context->cmd_fd)));
}

CASE(qp_on_an_imported_pd_uses_an_imported_mr, IMPORTS, .vary = EX | SRQ)
{
	struct side *owner = SIDE();
	struct ibv_context *context = import_device(owner);
	struct ibv_pd *pd = MADE(ibv_import_pd(context, owner->pd->handle));
	struct ibv_mr *mr = MADE(ibv_import_mr(pd, owner->mr->handle));
	CHECK(pd->context == context && pd->handle == owner->pd->handle);
	CHECK(mr->context == context && mr->pd == pd && mr->handle == owner->mr->handle);
	CHECK(mr->lkey == owner->mr->lkey && mr->rkey == owner->mr->rkey);
	EQUAL(mr->length, owner->mr->length);

	struct side *a = SIDE(), *b = SIDE(.pd = pd);
	connect_sides(a, b);
	check_remote_write(a, mr->rkey, (uintptr_t)owner->buffer, owner->buffer, true);
	EXCHANGE(b);
	destroy_side(b);
	ibv_unimport_mr(mr);
	ibv_unimport_pd(pd);
	OK(ibv_close_device(context));

	connect_sides(a = SIDE(), owner);
	EXCHANGE(a);
	destroy_side(owner);
}

CASE(unimport_leaves_nothing, IMPORTS)
{
	struct side *owner = SIDE();
	struct footprint before = footprint(owner->context);
	struct ibv_context *context = import_device(owner);
	struct ibv_pd *pd = MADE(ibv_import_pd(context, owner->pd->handle));
	ibv_unimport_mr(MADE(ibv_import_mr(pd, owner->mr->handle)));
	ibv_unimport_pd(pd);
	OK(ibv_close_device(context));
	SAME_FOOTPRINT(owner->context, before);
}

CASE(importer_may_destroy, IMPORTS)
{
	OK(ibv_fork_init());
	struct side *owner = SIDE();
	struct ibv_pd *pd = MADE(ibv_alloc_pd(owner->context));
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, owner->buffer, 4096, ALL_ACCESS));
	struct ibv_pd *imported = MADE(ibv_import_pd(import_device(owner), pd->handle));
	struct ibv_mr *imported_mr = MADE(ibv_import_mr(imported, mr->handle));
	EQUAL(ibv_rereg_mr(imported_mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0),
	      IBV_REREG_MR_ERR_INPUT);
	OK(ibv_dereg_mr(imported_mr));
	OK(ibv_dealloc_pd(imported));
	CHECK(NOT_MADE(ibv_reg_mr(pd, owner->buffer, 4096, ALL_ACCESS)) > 0);
	ibv_unimport_mr(mr);
	ibv_unimport_pd(pd);
}

CASE(wrong_handles, IMPORTS)
{
	struct side *owner = SIDE();
	struct ibv_pd *pd = MADE(ibv_import_pd(import_device(owner), owner->pd->handle));
	CHECK(NOT_MADE(ibv_import_mr(pd, 9999)) > 0);
	CHECK(NOT_MADE(ibv_import_mr(pd, owner->qp->handle)) > 0);
	CHECK(NOT_MADE(ibv_import_pd(pd->context, 9999)) > 0);
	CHECK(NOT_MADE(ibv_import_pd(pd->context, owner->mr->handle)) > 0);
}

CASE(events_reach_the_importer, IMPORTS, .with = SRQ)
{
	struct side *owner = SIDE(), *a = SIDE();
	struct side *b = SIDE(.pd = MADE(ibv_import_pd(import_device(owner), owner->pd->handle)));
	connect_sides(a, b);
	RECEIVE(b, 1, 0, 100);
	RECEIVE(b, 2, 0, 100);
	OK(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){ .srq_limit = 2 }, IBV_SRQ_LIMIT));
	POST(a, IBV_WR_SEND, 1, 0, 8);
	CHECK(await_event(b->context, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == b->srq);
	CHECK(!readable(owner->context->async_fd, 0));
}

CASE(qp_events_reach_the_importer, .on = RXE, .stock_fails = RXE, .vary = EX)
{
	struct side *owner = SIDE();
	struct side *b = SIDE(.pd = MADE(ibv_import_pd(import_device(owner), owner->pd->handle)));
	connect_sides(SIDE(), b);
	set_state(b, IBV_QPS_SQD);
	CHECK(await_event(b->context, IBV_EVENT_SQ_DRAINED).element.qp == b->qp);
	CHECK(!readable(owner->context->async_fd, 0));
}

CASE(by_another_process, IMPORTS)
{
	struct side *owner = SIDE();
	int status;
	pid_t child = fork();
	if (!child) {
		struct ibv_pd *pd = MADE(ibv_import_pd(import_device(owner), owner->pd->handle));
		struct ibv_mr *mr = MADE(ibv_import_mr(pd, owner->mr->handle));
		struct side *a = SIDE(), *b = SIDE(.pd = pd);
		connect_sides(a, b);
		fill(a->buffer, 100, 1);
		OK(receive_list(b, 2, &(struct ibv_sge){ (uintptr_t)owner->buffer, 100, mr->lkey }, 1));
		POST(a, IBV_WR_SEND, 1, 0, 100);
		RECEIVED(b, 2);
		destroy_side(b);
		_exit(0);
	}
	EQUAL(waitpid(child, &status, 0), child);
	OK(status);
	CHECK(filled(owner->buffer, 100, 1));
}
