/* Many QPs and many processes work, and what is past a stated limit is refused cleanly. */
#include "device.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* A QP that shares everything else with `s`. */
static struct side sibling(const struct side *s)
{
	struct side new = *s;
	struct ibv_qp_init_attr_ex attr = qp_request(s);
	new.qp = MADE(ibv_create_qp_ex(s->context, &attr));
	return new;
}

/* Shared memory counts once, in the device. */
static long kib_in_use(pid_t device)
{
	return status_field(getpid(), "RssAnon") + status_field(device, "VmRSS");
}

DIRECT_CASE(ten_thousand_qps)
{
	enum { PAIRS = 5000, QUARTER = PAIRS / 4 };
	PAIR();
	EXCHANGE(a);
	EXCHANGE(b);
	pid_t device = device_of(a->context).pid;
	struct side (*pairs)[2] = MADE(calloc(PAIRS, sizeof *pairs));
	long mappings = mappings_of(getpid(), "", NULL), descriptors = entries_in("/proc/%d/fd", device);
	long kib[5] = { kib_in_use(device) };
	for (int i = 0; i < PAIRS; i++) {
		note("pair %d", i);
		pairs[i][0] = sibling(a);
		pairs[i][1] = sibling(b);
		connect_sides(&pairs[i][0], &pairs[i][1]);
		EXCHANGE(&pairs[i][0]);
		if ((i + 1) % QUARTER == 0)
			kib[(i + 1) / QUARTER] = kib_in_use(device);
	}
	CHECK(mappings_of(getpid(), "", NULL) < mappings + 20);
	CHECK(entries_in("/proc/%d/fd", device) < descriptors + 5);
	note("%ld, %ld, %ld, %ld and %ld KiB", kib[0], kib[1], kib[2], kib[3], kib[4]);
	CHECK(kib[4] - kib[3] < 2 * (kib[1] - kib[0]));
	CHECK(kib[4] - kib[0] < 2 * PAIRS * 16);
	for (int i = 0; i < PAIRS; i++) {
		note("pair %d", i);
		write_and_read_back(&pairs[i][1], 0, LARGE, i);
	}
	for (int i = 0; i < 2 * PAIRS; i++)
		OK(ibv_destroy_qp(pairs[i / 2][i % 2].qp));
	EXCHANGE(a);
}

enum { MOST_RANKS = 150 };

struct job {
	pthread_barrier_t barrier;
	uint32_t qp_nums[MOST_RANKS][MOST_RANKS];
};

/* Each rank sends each of its peers a small and a large message. The first `hubs` are everyone's peers. */
static void run_rank(struct job *job, int rank, int ranks, int hubs)
{
	int peers = rank < hubs ? ranks : hubs, expected = 2 * (peers - (rank < hubs));
	struct side *s = SIDE(.depth = 2 * ranks, .sge = 1, .bytes = (2 * ranks + 1) * LARGE), *sides = pages(peers * sizeof *s);
	s->shape.depth = 2;
	for (int peer = 0; peer < peers; peer++) {
		sides[peer] = sibling(s);
		job->qp_nums[rank][peer] = sides[peer].qp->qp_num;
	}
	for (int id = 1; id <= expected; id++)
		RECEIVE(s, id, LARGE * id, LARGE);
	fill(s->buffer, LARGE, rank);
	pthread_barrier_wait(&job->barrier);
	for (int peer = 0; peer < peers; peer++)
		connect_to(&sides[peer], job->qp_nums[peer][rank]);
	pthread_barrier_wait(&job->barrier);
	for (int i = 0; i < 2 * peers; i++)
		if (i / 2 != rank) {
			POST(&sides[i / 2], IBV_WR_SEND, i, 0, i % 2 ? LARGE : SMALL);
			SENT(s, i);
		}
	pthread_barrier_wait(&job->barrier);
	int arrived[MOST_RANKS] = { 0 };
	for (int i = 0; i < expected; i++) {
		struct ibv_wc wc = NEXT(s->recv_cq);
		int peer = 0;
		while (sides[peer].qp->qp_num != wc.qp_num)
			CHECK(++peer < peers);
		OK(wc.status);
		EQUAL(wc.byte_len, arrived[peer]++ ? LARGE : SMALL);
		CHECK(arrived[peer] <= 2 && filled(s->buffer + LARGE * wc.wr_id, wc.byte_len, peer));
	}
	exit(0);
}

static void run_job(int ranks, int hubs)
{
	struct job *job = mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_t attr;
	OK(pthread_barrierattr_init(&attr));
	OK(pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED));
	OK(pthread_barrier_init(&job->barrier, &attr, ranks));
	for (int rank = 0; rank < ranks; rank++)
		if (split())
			run_rank(job, rank, ranks, hubs);
	for (int status, rank = 0; rank < ranks; rank++) {
		CHECK(wait(&status) > 0);
		OK(status);
	}
}

/* They all start the device at once, and make 10,000 QPs between them. */
DIRECT_CASE(a_hundred_processes_all_to_all, .with = SRQ)
{
	run_job(100, 100);
}

/* More senders than a CQ has subrings. */
DIRECT_CASE(many_processes_and_one_server, .with = SRQ)
{
	run_job(MOST_RANKS, 1);
}

DIRECT_CASE(sizes)
{
	PAIR();
	struct ibv_device_attr limits = device_limits(a->context);
	for (int field = 0; field < 5; field++) {
		note("field %d of the QP's capacities", field);
		struct ibv_qp_init_attr_ex attr = qp_request(a);
		uint32_t *fields[] = { &attr.cap.max_send_wr, &attr.cap.max_recv_wr, &attr.cap.max_send_sge,
				       &attr.cap.max_recv_sge, &attr.cap.max_inline_data };
		uint32_t limit = field < 2 ? limits.max_qp_wr : field < 4 ? limits.max_sge : 512;
		*fields[field] = limit + 1;
		EQUAL(NOT_MADE(ibv_create_qp_ex(a->context, &attr)), EINVAL);
		*fields[field] = ~0u;
		EQUAL(NOT_MADE(ibv_create_qp_ex(a->context, &attr)), EINVAL);
		*fields[field] = limit;
		OK(ibv_destroy_qp(MADE(ibv_create_qp_ex(a->context, &attr))));
	}
	for (int over = 1; over >= 0; over--) {
		struct ibv_srq_init_attr deep = { .attr = { limits.max_srq_wr + over, 1, 0 } };
		struct ibv_srq_init_attr wide = { .attr = { 1, limits.max_srq_sge + over, 0 } };
		EQUAL(ibv_create_srq(a->pd, &deep) ? 0 : errno, over * EINVAL);
		EQUAL(ibv_create_srq(a->pd, &wide) ? 0 : errno, over * EINVAL);
		EQUAL(ibv_create_cq(a->context, limits.max_cqe + over, NULL, NULL, 0) ? 0 : errno, over * EINVAL);
	}
	/* In KiB: a queue costs memory as it fills. */
	CHECK(kib_in_use(device_of(a->context).pid) < 32 << 10);
	EXCHANGE(a);
}

static struct side *owner;

static void *make_pd(void)
{
	return ibv_alloc_pd(owner->context);
}

static void *make_small_cq(void)
{
	return ibv_create_cq(owner->context, 1, NULL, NULL, 0);
}

static void *make_mr(void)
{
	return ibv_reg_mr(owner->pd, owner->buffer, 1, IBV_ACCESS_ON_DEMAND);
}

static void *make_ah(void)
{
	static struct ibv_ah_attr address;
	address = address.port_num ? address : own_address(owner->context);
	return ibv_create_ah(owner->pd, &address);
}

static void *make_srq(void)
{
	return ibv_create_srq(owner->pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } });
}

static void *make_qp(void)
{
	struct ibv_qp_init_attr_ex attr = qp_request(owner);
	return ibv_create_qp_ex(owner->context, &attr);
}

/* `in_use` is how many the owner has already. After a refusal, one that is freed can be had again. */
#define EXHAUST(make, destroy, limit, in_use)                               \
	({                                                                  \
		note(#limit);                                               \
		owner = SIDE(.depth = 1, .sge = 1, .max_inline = NONE);     \
		void *last = NULL;                                          \
		for (int n = device_limits(owner->context).limit; n > (in_use); n--) \
			last = MADE(make());                                \
		EQUAL(NOT_MADE(make()), ENOMEM);                            \
		OK(destroy(last));                                          \
		MADE(make());                                               \
	})

#define COUNT_CASE(name, ...)                  \
	DIRECT_CASE(name, .slow = true)        \
	{                                      \
		if (split()) {                 \
			EXHAUST(__VA_ARGS__);  \
			_exit(0);              \
		}                              \
		await_exit();                  \
		PAIR();                        \
		EXCHANGE(a);                   \
	}

COUNT_CASE(count_of_pds, make_pd, ibv_dealloc_pd, max_pd, 1)
COUNT_CASE(count_of_cqs, make_small_cq, ibv_destroy_cq, max_cq, 2)
COUNT_CASE(count_of_mrs, make_mr, ibv_dereg_mr, max_mr, 1)
COUNT_CASE(count_of_ahs, make_ah, ibv_destroy_ah, max_ah, 0)
COUNT_CASE(count_of_srqs, make_srq, ibv_destroy_srq, max_srq, 0)
COUNT_CASE(count_of_qps, make_qp, ibv_destroy_qp, max_qp, 1)

static int attach(struct ibv_qp *qp, int group)
{
	union ibv_gid gid = { .raw = { 0xff, 0x0e, [14] = group >> 8, group } };
	return ibv_attach_mcast(qp, &gid, 0);
}

DIRECT_CASE(count_of_groups_and_members, .with = UD)
{
	PAIR();
	struct ibv_device_attr limits = device_limits(a->context);
	for (int member = 0; member <= limits.max_mcast_qp_attach; member++)
		EQUAL(attach(sibling(a).qp, 0), member < limits.max_mcast_qp_attach ? 0 : ENOMEM);
	for (int group = 1; group <= limits.max_mcast_grp; group++)
		EQUAL(attach(b->qp, group), group < limits.max_mcast_grp ? 0 : ENOMEM);
	EXCHANGE(a);
}

/* At each limit in turn, so that it runs out at each step of an open. */
DIRECT_CASE(the_device_runs_out_of_descriptors)
{
	PAIR();
	pid_t device = device_of(a->context).pid;
	struct rlimit limit;
	OK(prlimit(device, RLIMIT_NOFILE, NULL, &limit));
	struct ibv_context *context = NULL;
	int spare;
	for (spare = 0; !context; spare++) {
		note("%d spare descriptors", spare);
		CHECK(spare < 20);
		struct rlimit low = { entries_in("/proc/%d/fd", device) + spare, limit.rlim_max };
		OK(prlimit(device, RLIMIT_NOFILE, &low, NULL));
		context = ibv_open_device(a->context->device);
		EXCHANGE(a);
		write_and_read_back(b, 0, LARGE, spare);
		destroy_side(SIDE(.pd = a->pd));
	}
	CHECK(spare > 1);
	check_provider(context);
}
