/* The direct path within one process: what it carries, and that a program cannot tell. */
#include "direct/path.h"

#include <dirent.h>

enum { BIG = 1 << 20 };

/* Moves `size` bytes in up to three pieces, and checks them and the completions. */
static void transfer(struct side *a, enum ibv_wr_opcode opcode, int size, int pieces, int flags)
{
	static unsigned seed;
	struct side *b = a->peer;
	bool read = opcode == IBV_WR_RDMA_READ;
	bool immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool receives = immediate || opcode == IBV_WR_SEND;
	note("opcode %d, %d bytes in %d pieces, flags %#x", opcode, size, pieces, flags);
	struct ibv_sge here[3], there[3];
	for (int i = 0; i < pieces; i++) {
		int from = size * i / pieces, to = size * (i + 1) / pieces;
		here[i] = SGE(a, 1 + from, to - from);
		there[i] = SGE(b, 5 + from, to - from + (i + 1 == pieces ? 50 : 0));
	}
	uint8_t *source = read ? b->buffer + 5 : a->buffer + 1;
	uint8_t *target = read ? a->buffer + 1 : b->buffer + 5;
	memset(target - 1, 0, size + 100);
	fill(source, size, ++seed);

	if (receives)
		OK(receive_list(b, seed, there, pieces));
	struct ibv_send_wr wr = request(a, opcode, seed, here, pieces);
	wr.wr.rdma.remote_addr += 5;
	wr.send_flags |= flags;
	wr.imm_data = immediate ? ~seed : 0;
	OK(post_one(a, wr));
	EQUAL(SENT(a, seed).qp_num, a->qp->qp_num);
	if (receives) {
		struct ibv_wc wc = RECEIVED(b, seed);
		EQUAL(wc.byte_len, size);
		EQUAL(wc.qp_num, b->qp->qp_num);
		EQUAL(wc.opcode, opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
		EQUAL(!!(wc.wc_flags & IBV_WC_WITH_IMM), immediate);
		CHECK(!immediate || wc.imm_data == ~seed);
	}
	CHECK(filled(target, size, seed) && !target[-1] && zeroed(target + size, 99));
}

static void transfer_everything(struct side *a)
{
	static const int sizes[] = { 0, 1, 9, 64, 192, 193, 4097, 70000 };
	for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_RDMA_READ; opcode++)
		for (int i = 0; i < LENGTH(sizes); i++)
			for (int pieces = 1; pieces <= 3; pieces += 2) {
				transfer(a, opcode, sizes[i], pieces, 0);
				if (sizes[i] <= 200 && opcode != IBV_WR_RDMA_READ)
					transfer(a, opcode, sizes[i], pieces, IBV_SEND_INLINE);
			}
}

DIRECT_CASE(carries_every_request_in_scope, .vary = EX | SRQ)
{
	set_direct(true);
	PAIR(.bytes = BIG, .max_inline = 200);
	OK(PACKETS(a, transfer_everything(a), transfer_everything(b)));
	struct side *c = SIDE(.pd = a->pd), *d = SIDE(.pd = a->pd), *self = SIDE(.pd = a->pd);
	connect_sides(c, d);
	self->peer = self;
	connect_to(self, self->qp->qp_num);
	note("on one context");
	OK(PACKETS(a, EXCHANGE(c), EXCHANGE(d), EXCHANGE(self), write_and_read_back(c, 0, 5000, 1)));
}

DIRECT_CASE(follows_an_iova)
{
	set_direct(true);
	PAIR();
	/* The kernel wants the address's offset within a page, of whatever size. */
	enum { IOVA = (1 << 20) + 4096 };
	struct ibv_mr *mr = MADE(ibv_reg_mr_iova(b->pd, b->buffer + 4096, 4096, IOVA, ALL_ACCESS));
	OK(PACKETS(a, check_remote_write(a, mr->rkey, IOVA + 3996, b->buffer + 8092, true)));
	check_remote_write(a, mr->rkey, IOVA + 3997, b->buffer + 8093, false);
}

static void connect_by_gids(struct side *s, struct side *peer, int own, int peers)
{
	s->peer = peer;
	step_to(s, IBV_QPS_INIT, 0);
	struct ibv_qp_attr attr;
	int mask = transition(s, IBV_QPS_RTR, peer->qp->qp_num, &attr);
	attr.ah_attr.grh.sgid_index = own;
	OK(ibv_query_gid(s->context, 1, peers, &attr.ah_attr.grh.dgid));
	OK(ibv_modify_qp(s->qp, &attr, mask));
	step_to(s, IBV_QPS_RTS, 0);
}

static int gid_ending_in(struct ibv_context *context, int last_byte)
{
	union ibv_gid gid;
	for (int index = GID_INDEX + 1; index < 8; index++)
		if (!ibv_query_gid(context, 1, index, &gid) && !gid.raw[0] && gid.raw[15] == last_byte)
			return index;
	return 0;
}

DIRECT_CASE(two_addresses_of_one_device)
{
	set_direct(true);
	OK(system("ip address add 10.0.0.77/24 dev eth0"));
	struct side *a = SIDE(), *b = SIDE();
	int second;
	EVENTUALLY((second = gid_ending_in(a->context, 77)));
	connect_by_gids(a, b, GID_INDEX, second);
	connect_by_gids(b, a, second, GID_INDEX);
	OK(PACKETS(a, EXCHANGE(a), EXCHANGE(b)));
	/* The kernel would have carried those too. */
	POST(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0, 8);
	SENT(a, 1);
	OK(system("ip address del 10.0.0.77/24 dev eth0"));
}

DIRECT_CASE(qp_without_receives)
{
	set_direct(true);
	PAIR();
	OK(ibv_destroy_qp(b->qp));
	struct ibv_qp_init_attr_ex none = qp_request(b);
	none.cap.max_recv_wr = none.cap.max_recv_sge = 0;
	b->qp = MADE(ibv_create_qp_ex(b->context, &none));
	set_state(a, IBV_QPS_RESET);
	connect_sides(a, b);
	OK(PACKETS(a, write_and_read_back(a, 0, 5000, 1), EXCHANGE(b)));
}

DIRECT_CASE(off_means_off)
{
	for (int round = 0; round < 2; round++) {
		OK(round ? setenv("FERROCE_DIRECT", "0", 1) : unsetenv("FERROCE_DIRECT"));
		PAIR();
		CHECK(PACKETS(a, EXCHANGE(a)) > 0);
		EQUAL(proc_field("/proc/self/status", "Threads:"), 1);
		EQUAL(shared_mappings(NULL), 0);
	}
}

DIRECT_CASE(log_says_which_path)
{
	char line[100];
	OK(setenv("FERROCE_LOG", "info", 1));
	set_direct(false);
	struct side *off = SIDE();
	set_direct(true);
	struct side *on = SIDE(.rnr_retry = NONE);
	PAIR();
	connect_sides(on, off);
	RECEIVE(on, 1, 0, 100);
	const char *log = take_stderr();
	note("%.190s", log);
	sprintf(line, "QP %d: direct path to QP %d", a->qp->qp_num, b->qp->qp_num);
	CHECK(strstr(log, line));
	sprintf(line, "QP %d: kernel path: the peer has not switched", on->qp->qp_num);
	CHECK(strstr(log, line));
	CHECK(PACKETS(on, send_pattern(off, 100, 1), expect_pattern(on, 0, 100, 1), EXCHANGE(on)) > 0);
}

enum fault {
	BAD_RKEY, BAD_RANGE, NO_MR_RIGHT, NO_QP_RIGHT, OTHER_PD, DEREGISTERED, BAD_LKEY, LOCAL_RANGE,
	SHORT_RECEIVE, BAD_RECEIVE_KEY, READ_ONLY_TARGET, NO_RECEIVE, NO_READ_RESOURCES, WRONG_PSN,
	PEER_IN_ERR, PEER_FAILED, PEER_RESET, PEER_DESTROYED, FAULTS
};

static void connect_with(struct side *s, struct side *peer, enum fault fault)
{
	s->peer = peer;
	step_to(s, IBV_QPS_INIT, peer->qp->qp_num);
	struct ibv_qp_attr attr;
	int mask = transition(s, IBV_QPS_RTR, peer->qp->qp_num, &attr);
	attr.rq_psn -= fault == WRONG_PSN ? 100 : 0;
	attr.max_dest_rd_atomic *= fault != NO_READ_RESOURCES;
	OK(ibv_modify_qp(s->qp, &attr, mask));
	step_to(s, IBV_QPS_RTS, peer->qp->qp_num);
}

static void spoil(enum fault fault, struct side *a, struct ibv_send_wr *wr, struct ibv_sge *receive)
{
	struct side *b = a->peer;
	switch (fault) {
	case BAD_RKEY: wr->wr.rdma.rkey ^= 1; break;
	case BAD_RANGE: wr->wr.rdma.remote_addr += b->shape.bytes - 99; break;
	case BAD_LKEY: wr->sg_list->lkey ^= 1; break;
	case LOCAL_RANGE: wr->sg_list->addr -= 1; break;
	case SHORT_RECEIVE: receive->length = 99; break;
	case BAD_RECEIVE_KEY: receive->lkey ^= 1; break;
	case PEER_IN_ERR: set_state(b, IBV_QPS_ERR); break;
	case PEER_RESET: set_state(b, IBV_QPS_RESET); break;
	case PEER_FAILED:
		break_qp(b, 1);
		CHECK(NEXT(b->send_cq).status);
		break;
	case PEER_DESTROYED:
		OK(ibv_destroy_qp(b->qp));
		b->qp = NULL;
		break;
	case NO_QP_RIGHT:
		OK(ibv_modify_qp(b->qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_ACCESS_FLAGS));
		break;
	case NO_MR_RIGHT:
		wr->wr.rdma.rkey = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, IBV_ACCESS_LOCAL_WRITE))->lkey;
		break;
	case READ_ONLY_TARGET:
		receive->lkey = MADE(ibv_reg_mr(b->pd, b->buffer, 4096, 0))->lkey;
		wr->sg_list->lkey = MADE(ibv_reg_mr(a->pd, a->buffer, 4096, 0))->lkey;
		break;
	case OTHER_PD:
	case DEREGISTERED: {
		struct ibv_pd *pd = fault == OTHER_PD ? MADE(ibv_alloc_pd(b->context)) : b->pd;
		struct ibv_mr *mr = MADE(ibv_reg_mr(pd, b->buffer, 4096, ALL_ACCESS));
		wr->wr.rdma.rkey = receive->lkey = mr->rkey;
		if (fault == DEREGISTERED)
			OK(ibv_dereg_mr(mr));
		break;
	}
	default: break;
	}
}

struct outcome {
	int sent[2], received[2];
	bool a_changed, b_changed;
};

/* What becomes of a request with a fault, of a good one behind it, and of two receives. */
static struct outcome provoke(bool direct, enum fault fault, enum ibv_wr_opcode opcode)
{
	struct outcome outcome = { 0 };
	set_direct(direct);
	bool unanswered = fault >= WRONG_PSN;
	struct shape shape = { .bytes = 8192, .rnr_retry = NONE, .retry_cnt = 1, .timeout = unanswered ? 10 : 20 };
	struct side *a = make_side(shape), *b = make_side(shape);
	connect_with(a, b, FAULTS);
	connect_with(b, a, fault);
	if (!unanswered)
		EXCHANGE(a);
	fill(a->buffer, 100, 1);
	fill(b->buffer, 100, 2);
	struct ibv_sge data = SGE(a, 0, 100), receive = SGE(b, 0, 100);
	struct ibv_send_wr wrs[] = { request(a, opcode, 0, &data, 1), request(a, IBV_WR_RDMA_WRITE, 1, NULL, 0) };
	CHAIN(wrs, 2);
	spoil(fault, a, wrs, &receive);
	int receives = fault == NO_RECEIVE || fault >= PEER_RESET ? 0 : 2;
	for (int i = 0; i < receives; i++)
		OK(receive_list(b, i, &receive, 1));
	OK(try_post(a, wrs, &(struct ibv_send_wr *){ NULL }));
	for (int i = 0; i < 2; i++) {
		struct ibv_wc wc = NEXT(a->send_cq);
		EQUAL(wc.wr_id, i);
		outcome.sent[i] = wc.status;
	}
	/* A request that the peer refused fails it, and must flush its receives with no help. */
	int status = outcome.sent[0];
	if (receives && (status < IBV_WC_REM_INV_REQ_ERR || status > IBV_WC_REM_OP_ERR))
		set_state(b, IBV_QPS_ERR);
	for (int i = 0; i < receives; i++) {
		struct ibv_wc wc = NEXT(b->recv_cq);
		EQUAL(wc.wr_id, i);
		outcome.received[i] = wc.status;
	}
	outcome.a_changed = !filled(a->buffer, 100, 1);
	outcome.b_changed = !filled(b->buffer, 100, 2);
	OK(ibv_close_device(a->context));
	OK(ibv_close_device(b->context));
	return outcome;
}

DIRECT_CASE(errors_are_the_kernels)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	for (enum fault fault = 0; fault < FAULTS; fault++) {
		int failures = 0;
		for (int i = 0; i < LENGTH(opcodes); i++) {
			note("fault %d, opcode %d", fault, opcodes[i]);
			struct outcome kernel = provoke(false, fault, opcodes[i]);
			struct outcome direct = provoke(true, fault, opcodes[i]);
			for (int j = 0; j < 2; j++) {
				EQUAL(direct.sent[j], kernel.sent[j]);
				EQUAL(direct.received[j], kernel.received[j]);
			}
			EQUAL(direct.a_changed, kernel.a_changed);
			EQUAL(direct.b_changed, kernel.b_changed);
			failures += kernel.sent[0] != IBV_WC_SUCCESS;
		}
		CHECK(failures);
	}
}

DIRECT_CASE(requests_keep_their_order_across_paths, .vary = EX | SRQ)
{
	enum { COUNT = 9, ROUNDS = 40 };
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_SEND, IBV_WR_ATOMIC_FETCH_AND_ADD };
	set_direct(true);
	PAIR(.depth = 2 * COUNT);
	uint64_t seed = 1;
	for (int round = 0; round < ROUNDS; round++) {
		struct ibv_send_wr wrs[COUNT];
		struct ibv_sge data[COUNT];
		int sizes[COUNT];
		for (int i = 0; i < COUNT; i++) {
			enum ibv_wr_opcode opcode = opcodes[draw(&seed, LENGTH(opcodes))];
			sizes[i] = opcode != IBV_WR_SEND ? 8 : draw(&seed, 2) ? 100 : 3000;
			data[i] = SGE(a, 4096 * i, sizes[i]);
			fill(a->buffer + 4096 * i, sizes[i], i);
			wrs[i] = request(a, opcode, i, &data[i], 1);
			if (opcode == IBV_WR_SEND)
				RECEIVE(b, i, 4096 * (i + 1), 4096);
		}
		if (round % 2) {
			CHAIN(wrs, COUNT);
			OK(try_post(a, wrs, &(struct ibv_send_wr *){ NULL }));
		}
		for (int i = 0; i < COUNT && round % 2 == 0; i++) {
			OK(post_one(a, wrs[i]));
			usleep(draw(&seed, 2) * 500);
		}
		for (int i = 0; i < COUNT; i++)
			SENT(a, i);
		for (int i = 0; i < COUNT; i++)
			if (wrs[i].opcode == IBV_WR_SEND)
				expect_pattern(b, 4096 * (i + 1), sizes[i], i);
		memset(b->buffer, 0, b->shape.bytes);
	}
	OK(PACKETS(a, EXCHANGE(a)));
}

/* A small send waits in shared memory until it is polled, which must not show. */
DIRECT_CASE(small_sends_land_before_what_follows)
{
	set_direct(true);
	PAIR();
	OK(PACKETS(a, {
		RECEIVE(b, 1, 0, 4000);
		send_pattern(a, 100, 1);
		POST(a, IBV_WR_RDMA_READ, 2, 8000, 100);
		SENT(a, 2);
		CHECK(filled(a->buffer + 8000, 100, 1));

		RECEIVE(b, 3, 0, 4000);
		RECEIVE(b, 4, 0, 4000);
		send_pattern(a, 100, 3);
		send_pattern(a, 4000, 4);
		RECEIVED(b, 1);
		RECEIVED(b, 3);
		expect_pattern(b, 0, 4000, 4);

		RECEIVE(b, 5, 0, 100);
		send_pattern(a, 100, 5);
		OK(ibv_dereg_mr(b->mr));
		CHECK(filled(b->buffer, 100, 5));
		memset(b->buffer, 0, 100);
		RECEIVED(b, 5);
		CHECK(zeroed(b->buffer, 100));
	}));
}

DIRECT_CASE(stream_returns_after_a_missing_receive, .vary = SRQ)
{
	enum { WINDOW = 64, COUNT = 3000 };
	set_direct(true);
	PAIR(.depth = 2 * WINDOW);
	long packets = PACKETS(a, {
		for (int i = 0; i < WINDOW; i++)
			POST(a, IBV_WR_SEND, i, 0, 64);
		for (int i = 0; i < 2 * WINDOW; i++)
			RECEIVE(b, i, 0, 64);
		/* The window stays full, so the kernel's queue never runs empty by itself. */
		for (int i = 0; i < COUNT; i++) {
			SENT(a, i);
			POST(a, IBV_WR_SEND, i + WINDOW, 0, 64);
			RECEIVED(b, i);
			RECEIVE(b, i + 2 * WINDOW, 0, 64);
		}
	});
	note("%ld packets", packets);
	CHECK(packets >= 2 * WINDOW && packets < COUNT);
}

DIRECT_CASE(one_cq_keeps_the_order_of_arrival, .with = SRQ)
{
	enum { PEERS = 5, COUNT = 30 };
	set_direct(true);
	struct side *hub = SIDE(.depth = COUNT), *senders[PEERS];
	for (int i = 0; i < PEERS; i++) {
		senders[i] = SIDE();
		connect_sides(senders[i], SIDE(.pd = hub->pd, .cq = hub->recv_cq, .srq = hub->srq));
	}
	uint64_t seed = 1;
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < COUNT; i++)
			RECEIVE(hub, i, 1000 * i, 1000);
		/* A peer that uses the kernel takes the SRQ there, with the receives that it holds. */
		if (round) {
			set_direct(false);
			senders[0] = SIDE(.rnr_retry = NONE);
			set_direct(true);
			connect_sides(senders[0], SIDE(.pd = hub->pd, .cq = hub->recv_cq, .srq = hub->srq));
		}
		long packets = PACKETS(hub, for (int i = 0; i < COUNT; i++)
			send_pattern(senders[draw(&seed, PEERS)], 30 * i, i));
		EQUAL(packets > 0, round);
		for (int i = 0; i < COUNT; i++)
			expect_pattern(hub, 1000 * i, 30 * i, i);
	}
	OK(PACKETS(hub, write_and_read_back(senders[1], 0, 5000, 1)));
}

static void expect_one_event(struct side *s, struct ibv_cq *wanted)
{
	struct ibv_cq *cq;
	void *context;
	CHECK(readable(s->channel->fd, patience()));
	OK(ibv_get_cq_event(s->channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
	CHECK(cq == wanted && !readable(s->channel->fd, 0.02));
}

DIRECT_CASE(events_need_no_packets, .vary = EX)
{
	set_direct(true);
	PAIR(.channel = true);
	for (int i = 0; i < 8; i++)
		RECEIVE(b, i, 0, 1000);
	OK(PACKETS(a, {
		send_pattern(a, 10, 0);
		OK(ibv_req_notify_cq(a->send_cq, 0));
		OK(ibv_req_notify_cq(b->recv_cq, 0));
		CHECK(!readable(b->channel->fd, 0.02));
		send_pattern(a, 10, 1);
		send_pattern(a, 1000, 2);
		expect_one_event(a, a->send_cq);
		expect_one_event(b, b->recv_cq);

		OK(ibv_req_notify_cq(b->recv_cq, 1));
		send_pattern(a, 10, 3);
		CHECK(!readable(b->channel->fd, 0.02));
		struct ibv_send_wr wr = request(a, IBV_WR_SEND, 4, NULL, 0);
		wr.send_flags |= IBV_SEND_SOLICITED;
		OK(post_one(a, wr));
		expect_one_event(b, b->recv_cq);
	}));
	for (int i = 0; i < 5; i++)
		RECEIVED(b, i);
	CHECK(stays_empty(b->recv_cq));

	note("a sleeper whose QP its peer fails");
	SENT(a, 4);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE, 1, ONE(a, 0, 8), 1);
	wr.wr.rdma.rkey ^= 1;
	OK(post_one(a, wr));
	expect_one_event(b, b->recv_cq);
	for (int i = 5; i < 8; i++)
		EXPECT(b->recv_cq, i, IBV_WC_WR_FLUSH_ERR);
	destroy_side(a);
	destroy_side(b);
}

DIRECT_CASE(overflow_fails_both_ends_as_in_the_kernel)
{
	for (int direct = 0; direct < 2; direct++) {
		note("direct %d", direct);
		set_direct(direct);
		struct side *a = SIDE(.retry_cnt = 1, .timeout = 16), *b = SIDE(.cqe = 3);
		connect_sides(a, b);
		int room = b->recv_cq->cqe;
		for (int i = 0; i <= room; i++)
			RECEIVE(b, i, 0, 10);
		EQUAL(!PACKETS(a, for (int i = 0; i < room; i++) send_pattern(a, 10, i)), direct);
		CHECK(!readable(b->context->async_fd, 0.01));
		POST(a, IBV_WR_SEND, room, 0, 10);
		CHECK(await_event(b->context, IBV_EVENT_CQ_ERR).element.cq == b->recv_cq);
		EXPECT(a->send_cq, room, IBV_WC_RETRY_EXC_ERR);
		EQUAL(query_state(b), IBV_QPS_ERR);
		for (int i = 0; i < room; i++)
			RECEIVED(b, i);
	}
}

DIRECT_CASE(reset_and_connect_again, .vary = SRQ)
{
	set_direct(true);
	PAIR();
	for (int round = 0; round < 3; round++) {
		OK(PACKETS(a, EXCHANGE(a), EXCHANGE(b)));
		set_state(a, IBV_QPS_ERR);
		set_state(b, IBV_QPS_ERR);
		set_state(a, IBV_QPS_RESET);
		set_state(b, IBV_QPS_RESET);
		connect_sides(a, b);
	}
}

/* How often the other threads have gone to sleep, and so had woken. */
static long helper_wakeups(void)
{
	long count = 0;
	DIR *tasks = MADE(opendir("/proc/self/task"));
	for (struct dirent *task; (task = readdir(tasks));) {
		char path[300];
		sprintf(path, "/proc/self/task/%s/status", task->d_name);
		if (atoi(task->d_name) && atoi(task->d_name) != getpid())
			count += proc_field(path, "voluntary_ctxt_switches:");
	}
	closedir(tasks);
	return count;
}

static bool helpers_sleep(void)
{
	long before = helper_wakeups();
	usleep(1200000);
	return before > 0 && helper_wakeups() == before;
}

DIRECT_CASE(idle_process_sleeps)
{
	set_direct(true);
	PAIR(.channel = true);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	POST(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0, 8);
	SENT(a, 1);
	EXCHANGE(a);
	usleep(100000);
	CHECK(helpers_sleep() || helpers_sleep() || helpers_sleep());
}

DIRECT_CASE(shared_memory_is_small_and_comes_back)
{
	set_direct(true);
	struct side *first = SIDE(.depth = 512, .sge = 1), *second = SIDE(.depth = 512, .sge = 1);
	CHECK(shared_mappings(NULL) < 1 << 20);
	long before = 0;
	for (int round = 0; round < 100; round++) {
		struct side *a = SIDE(.pd = first->pd), *b = SIDE(.pd = second->pd);
		connect_sides(a, b);
		EXCHANGE(a);
		EXCHANGE(b);
		destroy_side(a);
		destroy_side(b);
		before = before ?: proc_field("/proc/meminfo", "Shmem:");
	}
	/* In KiB. Leaking a page a round would make it 400. */
	CHECK(proc_field("/proc/meminfo", "Shmem:") - before < 300);
	destroy_side(first);
	OK(ibv_close_device(second->context));
	EVENTUALLY(proc_field("/proc/self/status", "Threads:") == 1);
	OK(system("! ls -l /proc/$PPID/fd | grep ferroce-direct"));
}
