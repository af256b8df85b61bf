/* A client that sends the device garbage, or writes it over its own queues, harms no other. */
#include "device.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>

static uint64_t seed;

/* Mostly small numbers, which pass for handles, sizes and flags. */
static void make_garbage(uint32_t *words, int count)
{
	for (int i = 0; i < count; i++) {
		uint32_t style = draw(&seed, 16);
		words[i] = style < 6 ? 0 : style < 14 ? draw(&seed, 40) : style == 14 ? ~0u : draw(&seed, ~0u) << 1;
	}
}

/* Straight to the socket, and its replies are never read. */
static void send_raw_garbage(int file)
{
	uint32_t words[80];
	make_garbage(words, LENGTH(words));
	words[0] = draw(&seed, 7);
	send(file, words, 1 + draw(&seed, sizeof words), MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* The kinds of request in `provider/wire`. */
enum { IOCTL = 3, WRITE = 4 };

/* Without the preload, which would store the reply at whatever address the garbage has. */
static bool ask_directly(int file, uint32_t kind, void *payload, size_t length)
{
	uint32_t request[8] = { kind, 0, 1 }, reply[300];
	struct iovec parts[] = { { request, sizeof request }, { payload, length } };
	CHECK(writev(file, parts, 2) > 0);
	do
		CHECK(recv(file, reply, sizeof reply, 0) > 0);
	while (reply[0] != 1);
	return !reply[2];
}

/* A well-formed ioctl, so that the garbage reaches the verb. True if that took it. */
static bool call_with_garbage(int file)
{
	static uint32_t in[64], out[256];
	make_garbage(in, LENGTH(in));
	uint32_t command = draw(&seed, IB_USER_VERBS_CMD_OPEN_QP + 1) | (draw(&seed, 8) ? 0 : IB_USER_VERBS_CMD_FLAG_EXTENDED);
	struct ib_uverbs_attr attrs[] = {
		{ .attr_id = UVERBS_ATTR_WRITE_CMD, .len = 8, .data = command },
		{ .attr_id = UVERBS_ATTR_CORE_IN, .len = sizeof in, .data = (uintptr_t)in },
		{ .attr_id = UVERBS_ATTR_CORE_OUT, .len = sizeof out, .data = (uintptr_t)out },
		{ .attr_id = UVERBS_ATTR_UHW_OUT, .len = 16, .data = (uintptr_t)out },
	};
	uint64_t words[(sizeof(struct ib_uverbs_ioctl_hdr) + sizeof attrs) / 8];
	struct ib_uverbs_ioctl_hdr header = { .length = sizeof words, .object_id = UVERBS_OBJECT_DEVICE,
					      .method_id = UVERBS_METHOD_INVOKE_WRITE,
					      .num_attrs = LENGTH(attrs), .driver_id = RDMA_DRIVER_RXE };
	bool is_method = !draw(&seed, 3);
	if (is_method) {
		header.object_id = draw(&seed, 16);
		header.method_id = draw(&seed, 8) | (draw(&seed, 4) ? 0 : 0x1000);
		for (int i = 0; i < LENGTH(attrs); i++)
			attrs[i] = (struct ib_uverbs_attr){ .attr_id = i | (header.method_id & 0x1000),
							    .len = 4 * draw(&seed, 3), .data = in[i] };
	}
	memcpy(mempcpy(words, &header, sizeof header), attrs, sizeof attrs);
	return is_method ? ask_directly(file, IOCTL, words, sizeof words) : !ioctl(file, RDMA_VERBS_IOCTL, words);
}

/* The same to the connection manager. */
static void command_garbage(int file)
{
	uint32_t words[128];
	make_garbage(words, LENGTH(words));
	words[0] = draw(&seed, 26);
	words[1] = (sizeof words - 8) | 1024 << 16;
	ask_directly(file, WRITE, words, sizeof words);
}

static void send_garbage(int rounds)
{
	PAIR(.channel = true);
	struct device_process device = device_of(a->context);
	for (int round = 0; round < rounds; round++) {
		note("round %d", round);
		seed = round;
		if (split()) {
			/* Has objects of its own for the garbage to name, beside its parent's. */
			struct side *c = SIDE(), *d = SIDE(.pd = c->pd);
			connect_sides(c, d);
			int raw[] = { open_device()->cmd_fd, MADE(rdma_create_event_channel())->fd };
			int cm = MADE(rdma_create_event_channel())->fd, taken = 0;
			for (int i = 0; i < 1000; i++) {
				send_raw_garbage(raw[i % 2]);
				taken += call_with_garbage(c->context->cmd_fd);
				command_garbage(cm);
			}
			say(taken);
			pause();
		}
		for (int i = 0; i < 20; i++)
			write_and_read_back(a, 0, LARGE, i);
		CHECK(hear() > 10);
		EXCHANGE(a);
		kill_child();
		destroy_side(SIDE(.pd = a->pd));
	}
	CHECK(!readable(a->context->async_fd, 0) && !readable(b->context->async_fd, 0));
	destroy_side(a);
	destroy_side(b);
	await_device_exit(device);
}

DIRECT_CASE(in_commands)
{
	send_garbage(3);
}

DIRECT_CASE(in_many_commands, .slow = true)
{
	send_garbage(100);
}

static uint8_t *own_memory;
static size_t own_length;

static void unmap(uint8_t *start, size_t length)
{
	OK(munmap(start, length));
}

static void note_own_memory(uint8_t *start, size_t length)
{
	own_memory = start;
	own_length = length;
}

/* Aims at the pages and the words that are in use, since most of the memory never is. */
static void scribble(void)
{
	uint8_t *resident = MADE(malloc(own_length / 4096));
	OK(mincore(own_memory, own_length, resident));
	uint32_t style = draw(&seed, 12);
	for (size_t page = 0; page < own_length / 4096; page++)
		for (int i = 0; resident[page] & 1 && i < 1024; i++) {
			uint32_t *word = (uint32_t *)(own_memory + 4096 * page) + i;
			if (style < 2)
				*word = -style;
			else if (style == 2 || !draw(&seed, *word ? 12 : 200))
				*word = style % 2 ? *word ^ 1u << draw(&seed, style < 6 ? 32 : 8) : draw(&seed, ~0u) >> draw(&seed, 31);
		}
	free(resident);
}

/* Completions mean nothing here, so neither side looks at them. */
static void churn(struct side *s)
{
	struct ibv_wc wc[4];
	ibv_req_notify_cq(s->recv_cq, 0);
	for (int i = 0; i < 24; i++) {
		receive_list(s, 0, ONE(s, 0, LARGE), 1);
		enum ibv_wr_opcode opcode = i % 12 == 11 ? IBV_WR_ATOMIC_FETCH_AND_ADD : draw(&seed, IBV_WR_RDMA_READ + 1);
		int bytes = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : draw(&seed, 2) ? SMALL : LARGE;
		post_one(s, request(s, opcode, 0, ONE(s, 0, bytes), 1));
		ibv_poll_cq(s->send_cq, 4, wc);
		ibv_poll_cq(s->recv_cq, 4, wc);
	}
}

/* It may crash or hang on its own garbage. */
static void scribble_and_churn(struct side *s)
{
	OK(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }));
	churn(s);
	meet_up();
	for (int step = 0; step < 5; step++) {
		scribble();
		churn(s);
	}
	ibv_modify_qp(s->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
	ibv_destroy_qp(s->qp);
	ibv_dereg_mr(s->mr);
	_exit(0);
}

/* Its peer loses the connection at worst, and nothing outside the region that it offered. */
static void overwrite_queues(int rounds)
{
	enum { MOAT = 1 << 20 };
	uint8_t *land = pages(2 * MOAT + LARGE);
	PAIR();
	for (int round = 0; round < rounds; round++) {
		note("round %d", round);
		seed = round;
		if (split()) {
			/* The only context that it then has mapped is its own. */
			mappings_of(getpid(), "/memfd:ferroce-context", unmap);
			struct side *s = SIDE(.channel = true, .depth = 200);
			EQUAL(mappings_of(getpid(), "/memfd:ferroce-context", note_own_memory), 1);
			scribble_and_churn(meet(s));
		}
		struct side *s = SIDE(.pd = b->pd, .channel = true, .depth = 200, .timeout = 1, .retry_cnt = NONE);
		uint8_t *buffer = s->buffer;
		OK(ibv_dereg_mr(s->mr));
		s->buffer = memset(land + MOAT, 0xaa, LARGE);
		s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, LARGE, ALL_ACCESS));
		churn(meet(s));
		meet_up();
		bool ended = false;
		/* The bound is for a child that hangs. */
		for (int step = 0; step < 100 && !ended; step++) {
			churn(s);
			EXCHANGE(a);
			write_and_read_back(b, 0, LARGE, step);
			usleep(300);
			ended = waitpid(other, NULL, WNOHANG) == other;
		}
		s->buffer = buffer;
		destroy_side(s);
		if (!ended) {
			OK(kill(other, SIGKILL));
			EQUAL(waitpid(other, NULL, 0), other);
		}
		CHECK(zeroed(land, MOAT) && zeroed(land + MOAT + LARGE, MOAT));
	}
	EXCHANGE(b);
}

DIRECT_CASE(in_its_queues, .vary = SRQ)
{
	overwrite_queues(24);
}

DIRECT_CASE(in_many_queues, .vary = SRQ, .slow = true)
{
	overwrite_queues(400);
}
