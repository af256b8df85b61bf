/* The request that fails a QP completes with the status that hardware gives it. */
#include "harness/work.h"

#include <sys/wait.h>

enum fault { BAD_LKEY, DEREGISTERED, PAST_THE_END, OTHER_PD, READ_ONLY, FAULTS };

/* 64 bytes of `s` that its QP may not write, nor, unless READ_ONLY, read. */
static struct ibv_sge faulty(struct side *s, enum fault fault)
{
	struct ibv_pd *pd = fault == OTHER_PD ? MADE(ibv_alloc_pd(s->context)) : s->pd;
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, s->buffer, fault == PAST_THE_END ? 4 : 64,
					    fault == READ_ONLY ? 0 : IBV_ACCESS_LOCAL_WRITE));
	struct ibv_sge sge = { (uintptr_t)s->buffer, 64, mr->lkey ^ (fault == BAD_LKEY) };
	if (fault == DEREGISTERED)
		OK(ibv_dereg_mr(mr));
	return sge;
}

static void reconnect(struct side *a)
{
	set_state(a, IBV_QPS_RESET);
	set_state(a->peer, IBV_QPS_RESET);
	connect_sides(a, a->peer);
}

/* Posts `wr`, unsignalled, and a request behind it with the same wr_id. */
static void check_culprit(struct side *a, struct ibv_send_wr wr, enum ibv_wc_status status)
{
	struct ibv_send_wr next = request(a, IBV_WR_SEND, wr.wr_id, NULL, 0), *bad;
	wr.send_flags &= ~IBV_SEND_SIGNALED;
	wr.next = &next;
	OK(try_post(a, &wr, &bad));
	EXPECT(a->send_cq, wr.wr_id, status);
	EXPECT(a->send_cq, wr.wr_id, IBV_WC_WR_FLUSH_ERR);
	reconnect(a);
}

CASE(send_with_a_bad_buffer, .on = RXE, .vary = EX | UC | UD, .stock_fails = RXE)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM,
						      IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
	PAIR();
	for (int i = 0; i < (run.type == IBV_QPT_UD ? 1 : run.type == IBV_QPT_UC ? 2 : 4); i++) {
		for (enum fault fault = 0; fault < (i < 2 ? READ_ONLY : FAULTS); fault++) {
			note("opcode %d, fault %d", opcodes[i], fault);
			struct ibv_sge list[] = { SGE(a, 100, 10), faulty(a, fault) };
			bool is_atomic = opcodes[i] == IBV_WR_ATOMIC_FETCH_AND_ADD;
			if (is_atomic)
				list[1].length = 8;
			RECEIVE(b, 9, 0, 1000);
			check_culprit(a, request(a, opcodes[i], 0, list + is_atomic, 2 - is_atomic),
				      IBV_WC_LOC_PROT_ERR);
		}
	}
}

/* Linux 5.10 would report success. */
CASE(signalled_read_into_a_bad_buffer, .on = RXE, .vary = EX)
{
	PAIR();
	struct ibv_sge sge = faulty(a, READ_ONLY);
	POST(a, IBV_WR_RDMA_READ, 1, 0, 64);
	OK(post_one(a, request(a, IBV_WR_RDMA_READ, 2, &sge, 1)));
	SENT(a, 1);
	EXPECT(a->send_cq, 2, IBV_WC_LOC_PROT_ERR);
}

CASE(only_the_culprit_is_blamed, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	for (int one_cq = 0; one_cq < 2; one_cq++) {
		PAIR(.one_cq = one_cq);
		RECEIVE(a, 2, 0, 100);
		POST(a, IBV_WR_RDMA_WRITE, 1, 0, 8);
		break_qp(a, 2);
		POST(a, IBV_WR_RDMA_WRITE, 3, 0, 8);
		int blamed = 0;
		if (!one_cq)
			EXPECT(a->recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
		for (int i = 0; i < 3 + one_cq; i++) {
			struct ibv_wc wc = NEXT(a->send_cq);
			if (wc.status == IBV_WC_LOC_PROT_ERR && wc.wr_id == 2)
				blamed++;
			else if (wc.status || wc.wr_id != 1)
				EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);
		}
		EQUAL(blamed, 1);
	}
}

CASE(culprit_is_known_after_its_slot_is_reused, .on = RXE, .vary = EX, .stock_fails = RXE)
{
	PAIR(.depth = 3, .cqe = 100);
	break_qp(a, 0);
	for (int id = 1; id < 20; id++) {
		EVENTUALLY(!post_one(a, request(a, IBV_WR_SEND, id, NULL, 0)) || !query_state(a));
		/* There, as on a card, posts alone free no slot of a failed QP. */
		if (run.kernel < LINUX(6, 1))
			set_state(a, IBV_QPS_ERR);
	}
	for (int id = 0; id < 20; id++)
		EXPECT(a->send_cq, id, id ? IBV_WC_WR_FLUSH_ERR : IBV_WC_LOC_PROT_ERR);
}

CASE(a_bad_request_that_never_ran_is_flushed, .on = RXE, .vary = EX)
{
	PAIR();
	set_state(a, IBV_QPS_ERR);
	break_qp(a, 1);
	EXPECT(a->send_cq, 1, IBV_WC_WR_FLUSH_ERR);
}

CASE(failed_bind_and_invalidate, .on = RXE, .vary = EX, .min_linux = LINUX(5, 14), .stock_fails = RXE)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(a->pd, IBV_MW_TYPE_2));
	struct ibv_mr *unbindable = MADE(ibv_reg_mr(a->pd, a->buffer, 4096, IBV_ACCESS_LOCAL_WRITE));
	struct ibv_send_wr wr = request(a, IBV_WR_BIND_MW, 1, NULL, 0);
	wr.bind_mw.mw = mw;
	wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){ unbindable, (uintptr_t)a->buffer, 4096,
							  IBV_ACCESS_REMOTE_READ };
	check_culprit(a, wr, IBV_WC_MW_BIND_ERR);

	wr = request(a, IBV_WR_LOCAL_INV, 2, NULL, 0);
	wr.invalidate_rkey = mw->rkey ^ 0x55;
	check_culprit(a, wr, IBV_WC_MW_BIND_ERR);

	struct ibv_mw_bind bind = { .wr_id = 3, .bind_info = { unbindable, (uintptr_t)a->buffer, 4096,
							       IBV_ACCESS_REMOTE_READ } };
	OK(ibv_bind_mw(a->qp, MADE(ibv_alloc_mw(a->pd, IBV_MW_TYPE_1)), &bind));
	EXPECT(a->send_cq, 3, IBV_WC_MW_BIND_ERR);
}

CASE(datagram_over_the_mtu, .on = RXE, .with = UD, .vary = EX, .stock_fails = RXE)
{
	PAIR();
	struct ibv_port_attr port;
	OK(ibv_query_port(a->context, 1, &port));
	int mtu = 128 << port.active_mtu;
	RECEIVE(b, 1, 0, 10000);
	RECEIVE(b, 2, 0, 10000);
	POST(a, IBV_WR_SEND, 1, 0, mtu);
	SENT(a, 1);
	EQUAL(RECEIVED(b, 1).byte_len, HEADER + mtu);
	POST(a, IBV_WR_SEND_WITH_IMM, 2, 0, mtu + 1);
	EXPECT(a->send_cq, 2, IBV_WC_LOC_LEN_ERR);
	CHECK(stays_empty(b->recv_cq));
}

CASE(datagram_after_the_mtu_has_grown, .on = RXE, .with = UD, .kernel_path = true)
{
	add_rxe_device("growing");
	PAIR();
	OK(system("ip link set growing mtu 9000"));
	RECEIVE(b, 1, 0, 10000);
	POST(a, IBV_WR_SEND, 1, 0, 4096);
	SENT(a, 1);
	RECEIVED(b, 1);
	destroy_side(a);
	destroy_side(b);
	OK(pclose(delete_rxe_device("growing")));
}

/* Linux 5.10 tells the requester nothing of a failure at the responder. */
static void check_sender(struct side *a, uint64_t id, enum ibv_wc_status status)
{
	if (run.type != IBV_QPT_RC)
		SENT(a, id);
	else if (run.kernel >= LINUX(6, 1))
		EXPECT(a->send_cq, id, status);
}

CASE(receive_with_a_bad_buffer, .on = RXE, .vary = EX | SRQ | UC | UD, .stock_fails = RXE)
{
	PAIR(.one_cq = true);
	for (enum fault fault = 0; fault < FAULTS; fault++) {
		note("fault %d", fault);
		struct ibv_sge list[] = { SGE(b, 100, HEADER + 10), faulty(b, fault) };
		OK(receive_list(b, fault, list, 2));
		POST(a, IBV_WR_SEND, 1, 0, 50);
		EXPECT(b->recv_cq, fault, IBV_WC_LOC_PROT_ERR);
		check_sender(a, 1, IBV_WC_REM_OP_ERR);
		reconnect(a);
	}
}

CASE(receive_too_short, .on = RXE, .vary = EX | SRQ, .stock_fails = RXE)
{
	static const struct { int sges, room, message; } sizes[] = {
		{ 1, 100, 101 }, { 2, 1500, 3001 }, { 1, 1024, 1025 }, { 1, 0, 1 }, { 0, 0, 1 },
	};
	PAIR(.one_cq = true);
	for (int i = 0; i < LENGTH(sizes); i++) {
		note("%d SGEs of %d bytes", sizes[i].sges, sizes[i].room);
		struct ibv_sge list[] = { SGE(b, 0, sizes[i].room), SGE(b, sizes[i].room, sizes[i].room) };
		fill(a->buffer, sizes[i].message, 1);
		memset(b->buffer, 0, 8000);
		OK(receive_list(b, 1, list, sizes[i].sges));
		POST(a, IBV_WR_SEND, 1, 0, sizes[i].message);
		EXPECT(b->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
		check_sender(a, 1, IBV_WC_REM_INV_REQ_ERR);
		CHECK(zeroed(b->buffer + sizes[i].sges * sizes[i].room, 4000));
		reconnect(a);
	}
	EXCHANGE(a);
}

CASE(unreliable_receive_too_short, .on = RXE, .with = UC, .vary = EX, .stock_fails = RXE)
{
	PAIR();
	RECEIVE(b, 1, 0, 1500);
	POST(a, IBV_WR_SEND, 1, 0, 3000);
	EXPECT(b->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
}

CASE(shared_receive_too_short_for_a_datagram, .on = RXE, .with = UD | SRQ, .vary = EX, .stock_fails = RXE)
{
	PAIR();
	RECEIVE(b, 1, 0, 100);
	POST(a, IBV_WR_SEND, 1, 0, 100);
	EXPECT(b->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
}

/* Newer kernels drop it, and keep the receive for the next. */
CASE(receive_too_short_for_a_datagram, .on = RXE, .with = UD, .vary = EX, .kernel_path = true)
{
	PAIR();
	RECEIVE(b, 1, 0, 100);
	POST(a, IBV_WR_SEND, 1, 0, 100);
	POST(a, IBV_WR_SEND, 2, 0, 60);
	if (run.kernel < LINUX(6, 12))
		EXPECT(b->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
	else
		EQUAL(RECEIVED(b, 1).byte_len, 100);
}

/* Left in RTS, the kernel's QP would wait for the rest of the message and drop all others. */
CASE(shared_receive_too_short_fails_a_uc_qp, .on = RXE, .with = UC | SRQ, .kernel_path = true)
{
	PAIR();
	RECEIVE(b, 1, 0, 1500);
	POST(a, IBV_WR_SEND, 1, 0, 3000);
	CHECK(NEXT(b->recv_cq).status);
	EVENTUALLY(query_state(b) == IBV_QPS_ERR);
}

CASE(bad_key_to_invalidate_is_no_length_error, .on = RXE, .vary = EX | SRQ, .min_linux = LINUX(6, 1))
{
	PAIR();
	RECEIVE(b, 1, 0, 100);
	struct ibv_send_wr wr = request(a, IBV_WR_SEND_WITH_INV, 1, ONE(a, 0, 8), 1);
	wr.invalidate_rkey = 0x7fffff00;
	OK(post_one(a, wr));
	enum ibv_wc_status status = NEXT(b->recv_cq).status;
	CHECK(status != IBV_WC_SUCCESS && status != IBV_WC_LOC_LEN_ERR);
}

CASE(write_with_immediate_and_a_bad_rkey, .on = RXE, .vary = EX | SRQ, .stock_fails = RXE)
{
	PAIR(.one_cq = true);
	RECEIVE(b, 1, 0, 100);
	struct ibv_send_wr wr = request(a, IBV_WR_RDMA_WRITE_WITH_IMM, 1, ONE(a, 0, 8), 1);
	wr.wr.rdma.rkey ^= 1;
	OK(post_one(a, wr));
	EXPECT(b->recv_cq, 1, IBV_WC_LOC_ACCESS_ERR);
	check_sender(a, 1, IBV_WC_REM_ACCESS_ERR);
}

/* Newer kernels leave no trace by which the receiver could tell this from a bad key to invalidate. */
CASE(receive_too_short_for_another_process, .on = RXE, .min_linux = LINUX(6, 1), .stock_fails = RXE)
{
	int down[2], up[2], status;
	OK(pipe(down) || pipe(up));
	pid_t child = fork();
	int in = child ? up[0] : down[0], out = child ? down[1] : up[1];
	struct side *s = SIDE();
	uint32_t peer_qpn;
	EQUAL(write(out, &s->qp->qp_num, 4), 4);
	EQUAL(read(in, &peer_qpn, 4), 4);
	connect_to(s, peer_qpn);
	if (!child) {
		EQUAL(read(in, &peer_qpn, 1), 1);
		POST(s, IBV_WR_SEND, 1, 0, 101);
		EXPECT(s->send_cq, 1, IBV_WC_REM_INV_REQ_ERR);
		exit(0);
	}
	RECEIVE(s, 1, 0, 100);
	EQUAL(write(out, "", 1), 1);
	enum ibv_wc_status got = NEXT(s->recv_cq).status;
	if (run.kernel == LINUX(6, 1) || got != IBV_WC_REM_INV_REQ_ERR)
		EQUAL(got, IBV_WC_LOC_LEN_ERR);
	EQUAL(waitpid(child, &status, 0), child);
	OK(status);
}

CASE(iwarp_bad_buffers, .on = SIW, .vary = EX)
{
	{
		PAIR();
		RECEIVE(b, 1, 0, 100);
		break_qp(a, 1);
		EXPECT(a->send_cq, 1, IBV_WC_LOC_PROT_ERR);
	}
	for (int too_short = 0; too_short < 2; too_short++) {
		PAIR();
		struct ibv_sge sge = too_short ? SGE(b, 0, 10) : faulty(b, BAD_LKEY);
		OK(receive_list(b, 1, &sge, 1));
		POST(a, IBV_WR_SEND, 1, 0, 50);
		EXPECT(b->recv_cq, 1, too_short ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR);
	}
}
