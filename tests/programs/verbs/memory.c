/* Memory regions: addresses, rights, fork protection, on-demand paging and re-registration. */
#include "harness/work.h"

#include <sys/mman.h>
#include <sys/wait.h>

static void check_region(struct side *a, struct ibv_mr *mr, bool writable)
{
	check_remote_write(a, mr->rkey, (uintptr_t)mr->addr, mr->addr, writable);
}

CASE(iova, .on = BOTH)
{
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr_iova(b->pd, b->buffer, 8192, 1ull << 40, ALL_ACCESS));
	CHECK(mr->addr == b->buffer && mr->length == 8192 && mr->pd == b->pd);
	/* siw registers by virtual address, whatever the iova. */
	uint64_t base = run.siw ? (uintptr_t)b->buffer : 1ull << 40;
	check_remote_write(a, mr->rkey, base + 4050, b->buffer + 4050, true);
}

CASE(rights_are_enforced, .on = BOTH)
{
	PAIR();
	EQUAL(NOT_MADE(ibv_reg_mr(b->pd, b->buffer, 4096, IBV_ACCESS_REMOTE_WRITE)), EINVAL);
	check_region(a, MADE(ibv_reg_mr(b->pd, b->buffer, 4096, IBV_ACCESS_REMOTE_READ)), false);
}

CASE(deregistered_key_is_refused, .on = BOTH)
{
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, ALL_ACCESS)), old = *mr;
	check_region(a, mr, true);
	OK(ibv_dereg_mr(mr));
	check_region(a, &old, false);
}

CASE(unmapped_memory, .on = BOTH)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	void *gone = pages(4096);
	OK(munmap(gone, 4096));
	CHECK(NOT_MADE(ibv_reg_mr(pd, gone, 4096, ALL_ACCESS)) > 0);
	OK(ibv_dealloc_pd(pd));
}

static bool inherited(void *page)
{
	int status;
	pid_t child = fork();
	if (!child)
		_exit(mincore(page, 1, (unsigned char[1]){ 0 }) != 0);
	EQUAL(waitpid(child, &status, 0), child);
	return !status;
}

/* Exported, but declared only in a private header. */
int ibv_dontfork_range(void *base, size_t size);

/* Newer libraries leave it to the kernel to copy pinned pages, and protect nothing. */
static bool protected(void *page)
{
	void *sample = pages(4096);
	OK(ibv_dontfork_range(sample, 4096));
	return inherited(page) == inherited(sample);
}

CASE(fork_protection, .on = BOTH)
{
	OK(ibv_fork_init());
	PAIR();
	void *page = pages(4096);
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, page, 4096, ALL_ACCESS));
	CHECK(protected(page));
	check_region(a, mr, true);
	OK(ibv_dereg_mr(mr));
	CHECK(inherited(page));
}

CASE(on_demand_paging_as_advertised, .on = BOTH)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	struct ibv_device_attr_ex device;
	OK(ibv_query_device_ex(pd->context, NULL, &device));
	struct ibv_mr *mr = ibv_reg_mr(pd, pages(4096), 4096, IBV_ACCESS_ON_DEMAND);
	EQUAL(!!mr, !!(device.odp_caps.general_caps & IBV_ODP_SUPPORT));
	if (!mr)
		EQUAL(ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &(struct ibv_sge){ 0 }, 1),
		      EOPNOTSUPP);
}

CASE(on_demand_paging_and_advice, .on = RXE, .min_linux = LINUX(6, 17))
{
	OK(ibv_fork_init());
	PAIR();
	uint8_t *area = pages(3 * 4096);
	unsigned char resident[3];
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, area, 3 * 4096, ALL_ACCESS | IBV_ACCESS_ON_DEMAND));
	struct ibv_sge advised[] = { { (uintptr_t)area, 4096, mr->lkey },
				     { (uintptr_t)area + 8192, 4096, mr->lkey } };
	OK(ibv_advise_mr(b->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH,
			 advised, 2));
	OK(mincore(area, 3 * 4096, resident));
	CHECK(resident[0] && !resident[1] && resident[2]);
	REFUSED(ibv_advise_mr(b->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 1 << 9, advised, 1));
	check_remote_write(a, mr->rkey, (uintptr_t)area + 4096, area + 4096, true);

	/* Ending a region that took no fork protection must not end another's. */
	MADE(ibv_reg_mr(b->pd, area, 3 * 4096, ALL_ACCESS));
	OK(ibv_dereg_mr(mr));
	CHECK(protected(area));
}

CASE(rereg_rights, .on = BOTH, .stock_fails = BOTH)
{
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, IBV_ACCESS_LOCAL_WRITE));
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS));
	check_region(a, mr, true);
	struct ibv_mr before = *mr;
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ));
	check_region(a, &before, false);
	OK(ibv_dereg_mr(mr));
	destroy_side(b);
}

CASE(rereg_pd, .on = BOTH, .stock_fails = BOTH)
{
	PAIR();
	struct ibv_pd *other = MADE(ibv_alloc_pd(b->context));
	struct ibv_mr *mr = MADE(ibv_reg_mr(other, b->buffer, 4096, ALL_ACCESS));
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, b->pd, NULL, 0, 0));
	CHECK(mr->pd == b->pd);
	check_region(a, mr, true);
	OK(ibv_dealloc_pd(other));

	other = MADE(ibv_alloc_pd(b->context));
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0));
	EQUAL(ibv_dealloc_pd(other), EBUSY);
	check_region(a, mr, false);
}

CASE(rereg_range, .on = BOTH, .stock_fails = BOTH)
{
	OK(ibv_fork_init());
	PAIR();
	void *first = pages(4096), *second = pages(8192);
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, first, 4096, ALL_ACCESS)), before = *mr;
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, 8192, 0));
	CHECK(mr->addr == second && mr->length == 8192);
	CHECK(inherited(first) && protected(second));
	check_region(a, mr, true);

	/* A later change starts from the new range, and the lkey follows too. */
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS));
	OK(receive_list(b, 2, &(struct ibv_sge){ (uintptr_t)second + 5000, 100, mr->lkey }, 1));
	POST(a, IBV_WR_SEND, 1, 0, 100);
	SENT(a, 1);
	RECEIVED(b, 2);
	check_region(a, &before, false);
	OK(ibv_dereg_mr(mr));
	CHECK(inherited(second));
}

CASE(rereg_keeps_the_iova, .on = RXE, .stock_fails = RXE)
{
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr_iova(b->pd, b->buffer, 4096, 1 << 20, 0));
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
			ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING));
	check_remote_write(a, mr->rkey, 1 << 20, b->buffer, true);
}

/* The kernel pinned the pages for reading only, so they are still the shared zero page. */
CASE(rereg_pins_anew_for_writing, .on = BOTH, .stock_fails = BOTH)
{
	PAIR();
	void *untouched = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, untouched, 4096, IBV_ACCESS_REMOTE_READ));
	OK(mprotect(untouched, 4096, PROT_READ | PROT_WRITE));
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS));
	memset(untouched, 1, 4096);
	check_region(a, mr, true);
}

CASE(failed_rereg_keeps_the_region, .on = BOTH)
{
	PAIR();
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, ALL_ACCESS));
	errno = 0;
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)4096, 4096, 0),
	      IBV_REREG_MR_ERR_CMD);
	CHECK(run.stock || errno > 0);
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE),
	      IBV_REREG_MR_ERR_CMD);
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_CMD);
	/* Its handle means something else, or nothing, on this context. */
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, a->pd, NULL, 0, 0), IBV_REREG_MR_ERR_CMD);
	check_region(a, mr, true);
	OK(ibv_dereg_mr(mr));
	destroy_side(b);
}
