/* Seeded sequences of valid verbs. Each prints a transcript, which must equal stock's. */
#include "harness/work.h"

enum { SLOT = 4096, LONGEST_LIST = 8, BYTES = LONGEST_LIST * SLOT, MOST_SGES = 4 };
static uint64_t seed;

/* Some pieces within one slot of the buffer. Requests of a list use different slots, so none race. */
static int draw_pieces(struct side *s, int slot, int most_pieces, int longest, struct ibv_sge *list)
{
	int count = 1 + draw(&seed, most_pieces), part = SLOT / MOST_SGES;
	for (int i = 0; i < count; i++)
		list[i] = SGE(s, slot * SLOT + (count - 1 - i) * part + draw(&seed, 64),
			      1 + draw(&seed, longest));
	return count;
}

static enum ibv_wr_opcode draw_opcode(void)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
	};
	if (run.siw)
		return opcodes[2 * draw(&seed, 3)];
	return opcodes[draw(&seed, run.type == IBV_QPT_UD ? 2 : run.type == IBV_QPT_UC ? 4 : 7)];
}

static bool consumes_a_receive(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
	       opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static struct ibv_send_wr draw_request(struct side *s, int slot, struct ibv_sge *list)
{
	struct ibv_send_wr wr = request(s, draw_opcode(), 1000 * slot + draw(&seed, 1000), list, 1);
	wr.send_flags = draw(&seed, 8);
	wr.imm_data = draw(&seed, 1u << 31);
	if (wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		*list = SGE(s, slot * SLOT, 8);
		wr.wr.atomic.remote_addr += slot * SLOT + 8 * draw(&seed, 100);
		wr.wr.atomic.compare_add = draw(&seed, 2) ? *(uint64_t *)wr.wr.atomic.remote_addr : seed;
		wr.wr.atomic.swap = ~seed;
		return wr;
	}
	bool read = wr.opcode == IBV_WR_RDMA_READ;
	bool inlined = !read && !draw(&seed, 3);
	/* Stock's list setters are wrong, and a siw read has one SGE, no fence, and ends out of turn. */
	int most_pieces = run.ex || (read && run.siw) ? 1 : MOST_SGES;
	wr.num_sge = draw_pieces(s, slot, most_pieces, inlined ? 16 : HEADER ? 240 : 900, list);
	if (read && run.siw)
		wr.send_flags = IBV_SEND_SIGNALED;
	wr.send_flags |= inlined ? IBV_SEND_INLINE : 0;
	if (!HEADER)
		wr.wr.rdma.remote_addr += slot * SLOT + draw(&seed, 400);
	return wr;
}

static int by_id(const void *a, const void *b)
{
	return (int)((struct ibv_wc *)a)->wr_id - (int)((struct ibv_wc *)b)->wr_id;
}

static void print_completions(struct side *s, struct ibv_cq *cq, int count)
{
	struct ibv_wc all[LONGEST_LIST];
	for (int i = 0; i < count; i++)
		all[i] = NEXT(cq);
	if (run.siw)
		qsort(all, count, sizeof *all, by_id);
	for (struct ibv_wc *wc = all; wc < all + count; wc++) {
		OK(wc->status);
		EQUAL(wc->qp_num, s->qp->qp_num);
		/* Stock sets this on every receive, and cards only on a datagram's. */
		if (run.stock && !HEADER)
			wc->wc_flags &= ~IBV_WC_GRH;
		printf(" %lu:%d,%u,%x,%x", wc->wr_id, wc->opcode, wc->byte_len, wc->wc_flags,
		       wc->wc_flags & IBV_WC_WITH_IMM ? wc->imm_data : 0);
	}
}

static uint64_t digest(const struct side *s)
{
	uint64_t sum = 0;
	for (int i = 0; i < BYTES / 8; i++)
		sum = (sum ^ ((uint64_t *)s->buffer)[i]) * 0x100000001b3 + (sum >> 40);
	return sum;
}

static void post_a_list(struct side *s)
{
	struct side *peer = s->peer;
	struct ibv_sge lists[LONGEST_LIST][MOST_SGES];
	struct ibv_send_wr wrs[LONGEST_LIST], *bad;
	int count = 1 + draw(&seed, LONGEST_LIST), sends = 0, receives = 0;
	for (int slot = 0; slot < count; slot++) {
		wrs[slot] = draw_request(s, slot, lists[slot]);
		if (slot == count - 1)
			wrs[slot].send_flags |= IBV_SEND_SIGNALED;
		sends += s->shape.sig_all || wrs[slot].send_flags & IBV_SEND_SIGNALED;
		if (consumes_a_receive(wrs[slot].opcode)) {
			/* A routing header holds an IP id, so it goes where no digest looks. */
			int cut = 1 + draw(&seed, 300);
			struct ibv_sge room[] = { SGE(peer, BYTES, HEADER),
						  SGE(peer, (slot + 1) * SLOT - cut, cut),
						  SGE(peer, slot * SLOT, SLOT - cut) };
			OK(receive_list(peer, slot, room + !HEADER, 2 + !!HEADER));
			receives++;
		}
	}
	CHAIN(wrs, count);
	OK(try_post(s, wrs, &bad));
	print_completions(s, s->send_cq, sends);
	print_completions(peer, peer->recv_cq, receives);
	WRITES_LANDED(s);
	printf(" = %lx %lx\n", digest(s), digest(peer));
}

static void change_something(struct side *s)
{
	int choice = draw(&seed, run.siw ? 3 : 5);
	if (choice == 0) {
		fill(s->buffer, BYTES, draw(&seed, 251));
	} else if (choice == 1) {
		OK(ibv_dereg_mr(s->mr));
		s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, s->shape.bytes, ALL_ACCESS));
	} else if (choice == 2) {
		OK(ibv_req_notify_cq(s->recv_cq, draw(&seed, 2)));
	} else if (choice == 3) {
		OK(ibv_resize_cq(s->send_cq, 2 * LONGEST_LIST + draw(&seed, 100)));
	} else {
		set_state(s, IBV_QPS_RESET);
		set_state(s->peer, IBV_QPS_RESET);
		connect_sides(s, s->peer);
	}
}

static void play(int seeds, int steps)
{
	for (int first = 1; first <= seeds; first++) {
		seed = first * 1000 + run.type * 4 + run.ex * 2 + run.srq;
		int depth = LONGEST_LIST + draw(&seed, 30);
		PAIR(.depth = depth, .sig_all = first % 2 == 0, .channel = true);
		fill(a->buffer, BYTES, first);
		for (int step = 0; step < steps; step++) {
			note("seed %d, step %d", first, step);
			struct side *s = draw(&seed, 2) ? a : b;
			if (draw(&seed, 6))
				post_a_list(s);
			else
				change_something(s);
		}
		destroy_side(a);
		destroy_side(b);
	}
}

CASE(sequences, .on = RXE, .vary = EX | SRQ | UC | UD, .like_stock = true)
{
	play(2, 20);
}

CASE(iwarp_sequences, .on = SIW, .vary = SRQ, .like_stock = true)
{
	play(2, 60);
}

CASE(long_sequences, .on = RXE, .vary = EX | SRQ | UC | UD, .like_stock = true, .slow = true)
{
	play(6, 150);
}
