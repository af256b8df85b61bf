/* FERROCE_LOG: one line for each failure, with the facts that lead to its cause. */
#include "harness/work.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

static void log_level(const char *level)
{
	OK(setenv("FERROCE_LOG", level, 1));
}

static void check_log(int line, int lines, const char **facts)
{
	const char *text = take_stderr();
	int count = 0;
	for (const char *at = text; *at; count++) {
		const char *end = strchr(at, '\n');
		if (!end || strncmp(at, "ferroce: ", 9))
			fail_at(__FILE__, line, "not a line of ferroce's: %s", at);
		at = end + 1;
	}
	if (lines >= 0 && count != lines)
		fail_at(__FILE__, line, "%d lines, not %d: %s", count, lines, text);
	for (; *facts; facts++)
		if (!strstr(text, *facts))
			fail_at(__FILE__, line, "\"%s\" is missing from: %s", *facts, text);
}

#define LINES(count, ...) check_log(__LINE__, count, (const char *[]){ __VA_ARGS__, NULL })
#define ONE_LINE(...) LINES(1, __VA_ARGS__)
#define SOME_LINES(...) LINES(-1, __VA_ARGS__)
#define NO_LINE() LINES(0, "")

static const char *number(long value)
{
	char *text;
	CHECK(asprintf(&text, "%ld", value) > 0);
	return text;
}

static const char *hex(const char *label, uint64_t value)
{
	char *text;
	CHECK(asprintf(&text, "%s%#lx", label, value) > 0);
	return text;
}

CASE(success_is_silent, .on = BOTH, .vary = EX | SRQ)
{
	log_level("error");
	PAIR(.channel = true);
	RECEIVE(a, 1, 0, 100);
	OK(ibv_req_notify_cq(a->recv_cq, 0));
	EXCHANGE(a);
	CHECK(stays_empty(a->send_cq));
	destroy_side(a);
	destroy_side(b);
	NO_LINE();
}

CASE(each_missing_attribute, .on = RXE, .vary = UC | UD, .stock_fails = RXE)
{
#define NAMED(bit) { bit, #bit }
	static const struct { int bit; const char *name; } attributes[] = {
		NAMED(IBV_QP_ACCESS_FLAGS), NAMED(IBV_QP_PKEY_INDEX), NAMED(IBV_QP_PORT),
		NAMED(IBV_QP_QKEY), NAMED(IBV_QP_AV), NAMED(IBV_QP_PATH_MTU), NAMED(IBV_QP_TIMEOUT),
		NAMED(IBV_QP_RETRY_CNT), NAMED(IBV_QP_RNR_RETRY), NAMED(IBV_QP_RQ_PSN),
		NAMED(IBV_QP_MAX_QP_RD_ATOMIC), NAMED(IBV_QP_MIN_RNR_TIMER), NAMED(IBV_QP_SQ_PSN),
		NAMED(IBV_QP_MAX_DEST_RD_ATOMIC), NAMED(IBV_QP_DEST_QPN),
	};
	log_level("error");
	struct side *s = SIDE();
	for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++) {
		struct ibv_qp_attr attr;
		int mask = transition(s, to, s->qp->qp_num, &attr);
		for (int i = 0; i < LENGTH(attributes); i++) {
			if (!(mask & attributes[i].bit))
				continue;
			EQUAL(ibv_modify_qp(s->qp, &attr, mask & ~attributes[i].bit), EINVAL);
			ONE_LINE("ibv_modify_qp", attributes[i].name);
		}
		OK(ibv_modify_qp(s->qp, &attr, mask));
	}
}

#define MODIFY_FAILS(s, to, change)                                  \
	({                                                           \
		struct ibv_qp_attr attr;                             \
		int mask = transition(s, to, (s)->qp->qp_num, &attr); \
		change;                                              \
		CHECK(ibv_modify_qp((s)->qp, &attr, mask) > 0);      \
	})

CASE(wrong_attributes, .on = RXE, .stock_fails = RXE)
{
	log_level("error");
	struct side *s = SIDE();
	MODIFY_FAILS(s, IBV_QPS_RTS, );
	ONE_LINE("RESET", "RTS");
	MODIFY_FAILS(s, IBV_QPS_INIT, mask |= IBV_QP_QKEY);
	ONE_LINE("IBV_QP_QKEY");
	MODIFY_FAILS(s, IBV_QPS_INIT, attr.port_num = 0);
	ONE_LINE("port_num");
	step_to(s, IBV_QPS_INIT, 0);
	MODIFY_FAILS(s, IBV_QPS_RTR, attr.ah_attr.is_global = 0);
	ONE_LINE("is_global");
	MODIFY_FAILS(s, IBV_QPS_RTR, attr.ah_attr.grh.sgid_index = 77);
	ONE_LINE("sgid_index", "77");
	step_to(s, IBV_QPS_RTR, s->qp->qp_num);
	MODIFY_FAILS(s, IBV_QPS_RTS, attr.max_rd_atomic = 200);
	ONE_LINE("max_rd_atomic", "200", "128");
	MODIFY_FAILS(s, IBV_QPS_RTS, attr.timeout = 40);
	ONE_LINE("timeout", "40", "31");

	struct ibv_ah_attr address = own_address(s->context);
	address.is_global = 0;
	NOT_MADE(ibv_create_ah(s->pd, &address));
	ONE_LINE("ibv_create_ah", "is_global");
}

#define OVER_THE_LIMIT(s, field, limit)                                            \
	({                                                                         \
		struct ibv_qp_init_attr_ex wanted = qp_request(s);                 \
		wanted.cap.field = (limit) + 1111;                                 \
		EQUAL(NOT_MADE(ibv_create_qp_ex((s)->context, &wanted)), EINVAL);  \
		ONE_LINE("ibv_create_qp", #field, number(wanted.cap.field), number(limit)); \
	})

CASE(field_and_its_limit, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	log_level("error");
	struct side *s = SIDE();
	struct ibv_device_attr limits = device_limits(s->context);
	OVER_THE_LIMIT(s, max_send_wr, limits.max_qp_wr);
	OVER_THE_LIMIT(s, max_recv_wr, limits.max_qp_wr);
	OVER_THE_LIMIT(s, max_send_sge, limits.max_sge);
	OVER_THE_LIMIT(s, max_recv_sge, limits.max_sge);
	OVER_THE_LIMIT(s, max_inline_data, run.siw ? 80 : 512);

	NOT_MADE(ibv_create_cq(s->context, limits.max_cqe + 1111, NULL, NULL, 0));
	ONE_LINE("ibv_create_cq", "cqe", number(limits.max_cqe));
	struct ibv_srq_init_attr srq = { .attr = { 4, 1111, 0 } };
	NOT_MADE(ibv_create_srq(s->pd, &srq));
	ONE_LINE("ibv_create_srq", "max_sge", "1111", number(limits.max_srq_sge));
	srq.attr = (struct ibv_srq_attr){ limits.max_srq_wr + 1111, 1, 0 };
	NOT_MADE(ibv_create_srq(s->pd, &srq));
	ONE_LINE("ibv_create_srq", "max_wr", number(limits.max_srq_wr));
}

CASE(locked_memory_limit, .on = BOTH, .kernel_path = true, .stock_fails = BOTH)
{
	log_level("error");
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 64 << 10, 64 << 10 }));
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	OK(setuid(65534));
	EQUAL(NOT_MADE(ibv_reg_mr(pd, pages(2 << 20), 2 << 20, ALL_ACCESS)), ENOMEM);
	ONE_LINE("ibv_reg_mr", "ulimit -l", "64 KiB", "2097152");
}

CASE(region_faults, .on = BOTH, .stock_fails = BOTH)
{
	log_level("error");
	struct side *s = SIDE();
	NOT_MADE(ibv_reg_mr(s->pd, s->buffer, 4096, IBV_ACCESS_REMOTE_WRITE));
	ONE_LINE("ibv_reg_mr", "IBV_ACCESS_LOCAL_WRITE");
	CHECK(ibv_rereg_mr(s->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)4096, 4096, 0));
	ONE_LINE("ibv_rereg_mr");
}

CASE(state_of_the_qp, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	log_level("error");
	static const char *names[] = { "RESET", "INIT", "RTR" };
	struct side *s = SIDE();
	EQUAL(receive_list(s, 1, NULL, 0), EINVAL);
	ONE_LINE("ibv_post_recv", "RESET");
	for (int state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
		EQUAL(post_one(s, request(s, IBV_WR_SEND, 1, NULL, 0)), EINVAL);
		ONE_LINE(run.ex ? "ibv_wr_" : "ibv_post_send", names[state]);
		step_to(s, state + 1, s->qp->qp_num);
	}
}

CASE(refused_posts, .on = BOTH, .vary = EX | SRQ, .stock_fails = BOTH)
{
	log_level("error");
	PAIR();
	struct ibv_send_wr wrs[64], *bad;
	struct ibv_sge sge = SGE(a, 0, 1111);
	for (int i = 0; i < LENGTH(wrs); i++)
		wrs[i] = request(a, IBV_WR_RDMA_WRITE, i, &sge, 1);

	wrs[0].send_flags |= IBV_SEND_INLINE;
	EQUAL(post_one(a, wrs[0]), EINVAL);
	ONE_LINE("max_inline_data", "1111");
	EQUAL(post_one(a, request(a, IBV_WR_SEND, 1, &sge, 1111)), EINVAL);
	ONE_LINE("max_send_sge", "1111");
	EQUAL(receive_list(b, 1, &sge, 1111), EINVAL);
	ONE_LINE("sge", "1111");

	CHAIN(wrs, LENGTH(wrs));
	EQUAL(try_post(a, wrs + 1, &bad), ENOMEM);
	ONE_LINE("full");
	while (!receive_list(b, 1, NULL, 0))
		NO_LINE();
	ONE_LINE("full");
}

CASE(objects_in_use, .on = BOTH, .with = SRQ, .stock_fails = BOTH)
{
	log_level("error");
	struct side *s = SIDE();
	EQUAL(ibv_destroy_cq(s->send_cq), EBUSY);
	ONE_LINE("ibv_destroy_cq", "QP", number(s->qp->qp_num));
	EQUAL(ibv_destroy_srq(s->srq), EBUSY);
	ONE_LINE("ibv_destroy_srq", "QP", number(s->qp->qp_num));
	EQUAL(ibv_dealloc_pd(s->pd), EBUSY);
	ONE_LINE("ibv_dealloc_pd", "QP", number(s->qp->qp_num), "SRQ", hex("MR ", s->mr->lkey));
	OK(ibv_destroy_qp(s->qp));
	OK(ibv_destroy_srq(s->srq));
	EQUAL(ibv_dealloc_pd(s->pd), EBUSY);
	ONE_LINE(hex("used by MR ", s->mr->lkey));
	CHECK(ibv_query_port(s->context, 9, &(struct ibv_port_attr){ 0 }));
	ONE_LINE("ibv_query_port");
}

CASE(no_receive_posted, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	log_level("error");
	PAIR(.rnr_retry = 1);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	EXPECT(a->send_cq, 1, IBV_WC_RNR_RETRY_EXC_ERR);
	ONE_LINE("RNR", "receive", run.direct ? "rnr_retry" : "rcvd_rnr_err", number(a->qp->qp_num));
}

CASE(no_receive_uses_up_retry_cnt, .on = RXE, .min_linux = LINUX(6, 1), .kernel_path = true)
{
	log_level("error");
	PAIR(.retry_cnt = 3, .timeout = 12, .rnr_timer = NONE);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	EXPECT(a->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	ONE_LINE("no receive", "rcvd_rnr_err rose");
}

CASE(bad_local_buffer, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	log_level("error");
	PAIR();
	POST(a, IBV_WR_RDMA_WRITE, 1, a->shape.bytes - 10, 11);
	EXPECT(a->send_cq, 1, IBV_WC_LOC_PROT_ERR);
	ONE_LINE(hex("lkey ", a->mr->lkey), hex("11 bytes at ", (uintptr_t)a->buffer + a->shape.bytes - 10),
		 hex("65536 bytes at ", (uintptr_t)a->buffer));
	if (run.siw)
		return;
	POST(a, IBV_WR_SEND, 2, 0, 8);
	EXPECT(a->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	ONE_LINE("since wr_id 1 failed");
}

CASE(bad_remote_buffer, .on = RXE, .vary = EX, .min_linux = LINUX(6, 1), .stock_fails = RXE)
{
	log_level("error");
	PAIR();
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_READ, 1, ONE(a, 0, 77), 1);
	wr.wr.rdma.rkey ^= 1;
	OK(post_one(a, wr));
	EXPECT(a->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
	ONE_LINE(hex("rkey ", wr.wr.rdma.rkey), hex("", wr.wr.rdma.remote_addr), "77 bytes");
}

CASE(receive_without_local_write, .on = BOTH, .vary = EX | SRQ, .stock_fails = BOTH)
{
	log_level("error");
	PAIR();
	b->mr = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, 0));
	RECEIVE(b, 1, 0, 100);
	POST(a, IBV_WR_SEND, 1, 0, 8);
	CHECK(NEXT(b->recv_cq).status);
	ONE_LINE(hex("lkey ", b->mr->lkey), "that lacks IBV_ACCESS_LOCAL_WRITE");
}

CASE(iwarp_send_before_the_receive, .on = SIW, .vary = EX, .stock_fails = SIW)
{
	log_level("error");
	PAIR();
	RECEIVE(a, 1, 0, 100);
	POST(a, IBV_WR_SEND, 2, 0, 8);
	EXPECT(a->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	ONE_LINE("iWARP does not retry");
}

CASE(stalled_request_is_named_once, .on = RXE, SENDS_CAN_WAIT, .stock_fails = RXE)
{
	log_level("error");
	struct side *senders[3];
	struct ibv_wc wc;
	for (int i = 0; i < 3; i++) {
		PAIR(.rnr_timer = 24);
		senders[i] = a;
		if (i == 1)
			set_state(b, IBV_QPS_ERR);
		POST(a, i == 1 ? IBV_WR_RDMA_WRITE : IBV_WR_SEND, 770 + i, 0, 8);
	}
	EQUAL(poll_some(senders[0]->send_cq, 1, &wc), 0);
	NO_LINE();
	usleep(3200000);
	EQUAL(poll_some(senders[0]->send_cq, 1, &wc), 0);
	ONE_LINE("wr_id 770", "no progress", "no receive");
	POST(senders[1], IBV_WR_SEND, 5, 0, 8);
	ONE_LINE("wr_id 771", "no progress", "does not answer", run.direct ? "PSN" : "retry_cnt 7");
	EQUAL(poll_some(senders[2]->recv_cq, 1, &wc), 0);
	ONE_LINE("wr_id 772");
	usleep(200000);
	for (int i = 0; i < 3; i++)
		EQUAL(poll_some(senders[i]->send_cq, 1, &wc), 0);
	NO_LINE();
}

CASE(memory_that_cannot_be_pinned, .on = BOTH, .kernel_path = true, .stock_fails = BOTH)
{
	log_level("error");
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	size_t page = getpagesize();
	uint8_t *memory = pages(3 * page);
	OK(mprotect(memory + page, page, PROT_READ));
	NOT_MADE(ibv_reg_mr(pd, memory, 3 * page, ALL_ACCESS));
	ONE_LINE(hex("", (uintptr_t)memory + page), "read-only");
	OK(munmap(memory + page, page));
	NOT_MADE(ibv_reg_mr(pd, memory, 3 * page, ALL_ACCESS));
	ONE_LINE(hex("nothing is mapped at ", (uintptr_t)memory + page));
}

/* The guest's root is ext4. */
CASE(shared_file_mapping, .on = RXE, .min_linux = LINUX(6, 5), .kernel_path = true)
{
	log_level("error");
	struct ibv_pd *pd = MADE(ibv_alloc_pd(open_device()));
	int file = open("/var/tmp", O_TMPFILE | O_RDWR, 0600);
	OK(ftruncate(file, 1 << 16));
	void *memory = mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	EQUAL(NOT_MADE(ibv_reg_mr(pd, memory, 1 << 16, ALL_ACCESS)), EFAULT);
	ONE_LINE("/var/tmp", "file mapping cannot be pinned", "tmpfs", "IBV_ACCESS_ON_DEMAND");
}

CASE(two_devices_on_one_veth_pair, .on = RXE, .kernel_path = true, .slow = true)
{
	log_level("error");
	OK(system("set -e; ip link add near type veth peer name far; n=1; for end in near far; do"
		  " ip link set $end addrgenmode none up; ip address add 198.51.100.$n/24 dev $end;"
		  " rdma link add $end type rxe netdev $end; n=2; done; sleep 1"));
	run.device = "near";
	struct side *s = SIDE();
	step_to(s, IBV_QPS_INIT, 0);
	MODIFY_FAILS(s, IBV_QPS_RTR, attr.ah_attr.grh.dgid.raw[15] = 2);
	ONE_LINE("accept_local=1", "rp_filter=0");
	destroy_side(s);
	OK(system("rdma link delete near && rdma link delete far && ip link delete near"));
}

CASE(peer_gone, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	log_level("error");
	PAIR(.retry_cnt = 1, .timeout = 10);
	struct ibv_send_wr wr = request(a, IBV_WR_SEND, 1, NULL, 0);
	destroy_side(b);
	OK(post_one(a, wr));
	EXPECT(a->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	ONE_LINE("peer", run.direct ? "PSN is wrong" : "retry_exceeded_err");
}

CASE(each_error_completion, .on = BOTH, .vary = EX, .stock_fails = BOTH)
{
	log_level("error");
	PAIR();
	for (int id = 0; id < 5; id++)
		RECEIVE(b, 1000 + id, 0, 100);
	set_state(b, IBV_QPS_ERR);
	struct ibv_wc wc[5];
	int count = 0;
	EVENTUALLY((count += poll_some(b->recv_cq, 5 - count, wc)) == 5);
	LINES(5, "1000", "1004");
}

CASE(info_names_the_device_and_trace_each_verb, .on = BOTH, .stock_fails = BOTH)
{
	log_level("trace");
	struct ibv_context *context = open_device();
	SOME_LINES("libibverbs", context->device->name);
	struct side *s = SIDE(.pd = MADE(ibv_alloc_pd(context)));
	step_to(s, IBV_QPS_INIT, 0);
	destroy_side(s);
	SOME_LINES("ibv_alloc_pd", "ibv_create_cq", "ibv_reg_mr", "ibv_create_qp", "ibv_modify_qp",
		   "ibv_destroy_qp", "ibv_dereg_mr", "ibv_destroy_cq");
}

CASE(info_does_not_trace, .on = RXE, .kernel_path = true, .stock_fails = RXE)
{
	log_level("info");
	struct ibv_context *context = open_device();
	SOME_LINES("libibverbs", context->device->name);
	destroy_side(SIDE(.pd = MADE(ibv_alloc_pd(context))));
	NO_LINE();
}

CASE(logging_keeps_errno_and_survives_a_closed_stderr, .on = RXE)
{
	log_level("error");
	struct side *s = SIDE();
	OK(close(STDERR_FILENO));
	EQUAL(NOT_MADE(ibv_create_cq(s->context, -1, NULL, NULL, 0)), EINVAL);
}

/* The flush of one receive more than the CQ holds. */
static struct side *overflow_cq(void)
{
	log_level("error");
	PAIR(.cqe = 3);
	for (int id = 0; id <= b->recv_cq->cqe; id++)
		RECEIVE(b, id, 0, 100);
	set_state(b, IBV_QPS_ERR);
	CHECK(readable(b->context->async_fd, patience()));
	return b;
}

static const char *overflow_of(struct ibv_cq *cq)
{
	char *text;
	CHECK(asprintf(&text, "CQ %u overflowed and lost completions: it holds %d entries",
		       cq->handle, cq->cqe) > 0);
	return text;
}

CASE(cq_overflow_at_a_poll, .on = BOTH, .vary = EX)
{
	struct side *s = overflow_cq();
	NEXT(s->recv_cq);
	SOME_LINES(overflow_of(s->recv_cq));
	await_event(s->context, IBV_EVENT_CQ_ERR);
	NO_LINE();
}

CASE(cq_overflow_at_its_event, .on = BOTH)
{
	struct side *s = overflow_cq();
	await_event(s->context, IBV_EVENT_CQ_ERR);
	ONE_LINE(overflow_of(s->recv_cq));
}

CASE(a_full_cq_has_not_overflowed, .on = BOTH, .vary = EX)
{
	log_level("error");
	struct side *a = SIDE(), *b = SIDE(.cqe = 3);
	connect_sides(a, b);
	complete_receives(a, 0, b->recv_cq->cqe);
	RECEIVED(b, 0);
	NO_LINE();
}
