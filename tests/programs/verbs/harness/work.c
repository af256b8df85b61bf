#include "work.h"

#include <poll.h>

struct ibv_send_wr request(const struct side *s, enum ibv_wr_opcode opcode, uint64_t id,
			   struct ibv_sge *list, int count)
{
	struct ibv_send_wr wr = { .wr_id = id, .opcode = opcode, .sg_list = list, .num_sge = count,
				  .send_flags = IBV_SEND_SIGNALED };
	const struct side *peer = s->peer;
	if (!peer)
		return wr;
	if (s->qp->qp_type == IBV_QPT_UD) {
		wr.wr.ud.ah = s->ah;
		wr.wr.ud.remote_qpn = peer->qp->qp_num;
		wr.wr.ud.remote_qkey = QKEY;
	} else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = (uintptr_t)peer->buffer;
		wr.wr.atomic.rkey = peer->mr->rkey;
	} else if (opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM ||
		   opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_WRITE) {
		wr.wr.rdma.remote_addr = (uintptr_t)peer->buffer;
		wr.wr.rdma.rkey = peer->mr->rkey;
	}
	return wr;
}

/* Calls the builder. Returns whether the opcode takes data. */
static bool build(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	switch (wr->opcode) {
	case IBV_WR_SEND:
		ibv_wr_send(qp);
		return true;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, wr->imm_data);
		return true;
	case IBV_WR_SEND_WITH_INV:
		ibv_wr_send_inv(qp, wr->invalidate_rkey);
		return true;
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
		return true;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
		return true;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
		return true;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
				      wr->wr.atomic.compare_add, wr->wr.atomic.swap);
		return true;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
					wr->wr.atomic.compare_add);
		return true;
	case IBV_WR_LOCAL_INV:
		ibv_wr_local_inv(qp, wr->invalidate_rkey);
		return false;
	case IBV_WR_BIND_MW:
		ibv_wr_bind_mw(qp, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
		return false;
	default:
		FAIL("opcode %d has no builder", wr->opcode);
	}
}

static void set_data(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	const struct ibv_sge *list = wr->sg_list;
	if (!(wr->send_flags & IBV_SEND_INLINE)) {
		if (wr->num_sge == 1)
			ibv_wr_set_sge(qp, list->lkey, list->addr, list->length);
		else
			ibv_wr_set_sge_list(qp, wr->num_sge, list);
	} else if (wr->num_sge == 1) {
		ibv_wr_set_inline_data(qp, (void *)(uintptr_t)list->addr, list->length);
	} else {
		struct ibv_data_buf pieces[wr->num_sge + 1];
		for (int i = 0; i < wr->num_sge; i++)
			pieces[i] = (struct ibv_data_buf){ (void *)(uintptr_t)list[i].addr,
							   list[i].length };
		ibv_wr_set_inline_data_list(qp, wr->num_sge, pieces);
	}
}

int try_post(struct side *s, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
	struct ibv_qp_ex *qp = s->qpx;
	if (!qp)
		return ibv_post_send(s->qp, list, bad);
	ibv_wr_start(qp);
	for (struct ibv_send_wr *wr = list; wr; wr = wr->next) {
		qp->wr_id = wr->wr_id;
		qp->wr_flags = wr->send_flags;
		if (build(qp, wr))
			set_data(qp, wr);
		if (s->qp->qp_type == IBV_QPT_UD)
			ibv_wr_set_ud_addr(qp, wr->wr.ud.ah, wr->wr.ud.remote_qpn,
					   wr->wr.ud.remote_qkey);
	}
	*bad = list;
	return ibv_wr_complete(qp);
}

int post_one(struct side *s, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad_wr = NULL;
	int error = try_post(s, &wr, &bad_wr);
	CHECK(!error || bad_wr == &wr);
	return error;
}

int try_receive(struct side *s, struct ibv_recv_wr *list, struct ibv_recv_wr **bad)
{
	return s->srq ? ibv_post_srq_recv(s->srq, list, bad) : ibv_post_recv(s->qp, list, bad);
}

int receive_list(struct side *s, uint64_t id, struct ibv_sge *list, int count)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = list, .num_sge = count }, *bad_wr = NULL;
	int error = try_receive(s, &wr, &bad_wr);
	CHECK(!error || bad_wr == &wr);
	return error;
}

static struct ibv_wc current_entry(struct ibv_cq_ex *cq)
{
	return (struct ibv_wc){
		.wr_id = cq->wr_id,
		.status = cq->status,
		.opcode = ibv_wc_read_opcode(cq),
		.vendor_err = ibv_wc_read_vendor_err(cq),
		.byte_len = ibv_wc_read_byte_len(cq),
		.imm_data = ibv_wc_read_imm_data(cq),
		.qp_num = ibv_wc_read_qp_num(cq),
		.src_qp = ibv_wc_read_src_qp(cq),
		.wc_flags = ibv_wc_read_wc_flags(cq),
		.slid = ibv_wc_read_slid(cq),
		.sl = ibv_wc_read_sl(cq),
		.dlid_path_bits = ibv_wc_read_dlid_path_bits(cq),
	};
}

int poll_some(struct ibv_cq *cq, int most, struct ibv_wc *wc)
{
	if (!run.ex) {
		int count = ibv_poll_cq(cq, most, wc);
		CHECK(count >= 0 && count <= most);
		return count;
	}
	struct ibv_cq_ex *cqx = (struct ibv_cq_ex *)cq;
	int count = 0, error = ibv_start_poll(cqx, &(struct ibv_poll_cq_attr){ 0 });
	while (!error) {
		wc[count++] = current_entry(cqx);
		if (count == most)
			break;
		error = ibv_next_poll(cqx);
	}
	CHECK(!error || error == ENOENT);
	if (count)
		ibv_end_poll(cqx);
	return count;
}

struct ibv_wc next_at(const char *file, int line, struct ibv_cq *cq)
{
	struct ibv_wc wc;
	for (int tries = 0; !poll_some(cq, 1, &wc); tries++)
		if (!wait_longer(tries))
			fail_at(file, line, "no completion came");
	return wc;
}

struct ibv_wc expect_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
			enum ibv_wc_status status)
{
	struct ibv_wc wc = next_at(file, line, cq);
	if (wc.wr_id != id || wc.status != status)
		fail_at(file, line, "request %lu completed with \"%s\", not %lu with \"%s\"",
			wc.wr_id, ibv_wc_status_str(wc.status), id, ibv_wc_status_str(status));
	return wc;
}

bool stays_empty(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	usleep(10000);
	return !poll_some(cq, 1, &wc);
}

bool readable(int fd, double within_seconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, within_seconds * 1000) == 1;
}

struct ibv_async_event await_event(struct ibv_context *context, enum ibv_event_type type)
{
	for (;;) {
		struct ibv_async_event event;
		if (!readable(context->async_fd, patience()))
			FAIL("no event \"%s\" came", ibv_event_type_str(type));
		OK(ibv_get_async_event(context, &event));
		if (event.event_type == type)
			return event;
		ibv_ack_async_event(&event);
	}
}

/* Never 0, and with a period that no page, packet or ring size divides. */
static uint8_t pattern(size_t offset, unsigned seed)
{
	return 1 + (offset + seed * 37) % 251;
}

void fill(void *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)bytes)[i] = pattern(i, seed);
}

bool filled(const void *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		if (((const uint8_t *)bytes)[i] != pattern(i, seed))
			return false;
	return true;
}

bool zeroed(const void *bytes, size_t length)
{
	const uint8_t *first = bytes;
	return !length || (!*first && !memcmp(first, first + 1, length - 1));
}

/* Uses the last bytes of both buffers, which cases leave alone. */
void exchange_at(const char *file, int line, struct side *s)
{
	enum { ID = 7777, BYTES = 50, ROOM = 128 };
	static unsigned seed;
	struct side *peer = s->peer;
	int from = s->shape.bytes - ROOM, to = peer->shape.bytes - ROOM;
	fill(s->buffer + from, BYTES, ++seed);
	int error = receive_list(peer, ID, ONE(peer, to, ROOM), 1) ?:
			    post_one(s, request(s, IBV_WR_SEND, ID, ONE(s, from, BYTES), 1));
	if (error)
		fail_at(file, line, "a valid post was refused: %s", strerror(error));
	expect_at(file, line, s->send_cq, ID, IBV_WC_SUCCESS);
	struct ibv_wc wc = expect_at(file, line, peer->recv_cq, ID, IBV_WC_SUCCESS);
	if (wc.byte_len != HEADER + BYTES + 0u || !filled(peer->buffer + to + HEADER, BYTES, seed))
		fail_at(file, line, "a message arrived with the wrong bytes (%u)", wc.byte_len);
}

void complete_receives(struct side *a, int first, int count)
{
	for (int id = first; id < first + count; id++) {
		RECEIVE(a->peer, id, 0, 100);
		POST(a, IBV_WR_SEND, id, 0, 8);
		SENT(a, id);
	}
	/* The answer to a read follows everything that was sent before it. */
	POST(a, IBV_WR_RDMA_READ, 0, 0, 8);
	SENT(a, 0);
}

void break_qp(struct side *s, uint64_t id)
{
	struct ibv_sge unregistered = { (uintptr_t)s->buffer, 8, 0x7fffff00 };
	OK(post_one(s, request(s, IBV_WR_SEND, id, &unregistered, 1)));
}

void await_refusal(struct side *s, uint64_t id)
{
	if (run.siw) {
		/* A write completes once it is sent; the refusal ends the connection. */
		EQUAL(NEXT(s->send_cq).wr_id, id);
		usleep(100000);
		return;
	}
	/* Linux 5.10 fails the responder and tells the requester nothing. */
	if (run.kernel >= LINUX(6, 1))
		EXPECT(s->send_cq, id, IBV_WC_REM_ACCESS_ERR);
	else
		usleep(100000);
}

void check_remote_write(struct side *s, uint32_t rkey, uint64_t address, const void *target,
			bool allowed)
{
	static unsigned seed;
	fill(s->buffer, 100, ++seed);
	struct ibv_send_wr wr = request(s, IBV_WR_RDMA_WRITE, 1, ONE(s, 0, 100), 1);
	wr.wr.rdma.remote_addr = address;
	wr.wr.rdma.rkey = rkey;
	OK(post_one(s, wr));
	if (allowed) {
		SENT(s, 1);
		WRITES_LANDED(s);
	} else {
		await_refusal(s, 1);
	}
	EQUAL(filled(target, 100, seed), allowed);
}
