#include "rig.h"

#include <sys/wait.h>

MISTAKE(unknown_lkey, "local-key")
{
	connect_ends();
	struct ibv_send_wr *wr = WRITE(SIGNALLED);
	wr->sg_list->lkey += wrong << 20;
	OK(ibv_post_send(a.qp, wr, &bad_send)); /* @posted */
}

MISTAKE(beyond_the_mr, "local-key")
{
	connect_ends();
	struct ibv_mr *mr = MADE(ibv_reg_mr(b.pd, b.buffer, 64 - wrong, ALL_RIGHTS)); /* @MR registered */
	OK(ibv_post_recv(b.qp, RECEIVE(mr), &bad_receive)); /* @posted */
}

MISTAKE(receives_without_the_right, "local-key")
{
	connect_ends();
	struct ibv_mr *mr = MADE(ibv_reg_mr(b.pd, b.buffer, SIZE, wrong ? 0 : IBV_ACCESS_LOCAL_WRITE)); /* @MR registered */
	OK(ibv_post_recv(b.qp, RECEIVE(mr), &bad_receive)); /* @posted */
}

MISTAKE(another_pd, "local-key")
{
	connect_ends();
	struct ibv_mr *mr = MADE(ibv_reg_mr(wrong ? a.pd : b.pd, b.buffer, SIZE, ALL_RIGHTS)); /* @MR registered */
	OK(ibv_post_recv(b.qp, RECEIVE(mr), &bad_receive)); /* @posted */
}

MISTAKE(unknown_rkey, "remote-key")
{
	connect_ends();
	uint32_t rkey = b.mr->rkey + (wrong << 20);
	OK(ibv_post_send(a.qp, RDMA(IBV_WR_RDMA_WRITE, b.buffer, rkey, SIGNALLED), &bad_send)); /* @posted */
}

MISTAKE(beyond_the_peers_mr, "remote-key")
{
	connect_ends();
	char *end = b.buffer + SIZE - 64 + wrong;
	OK(ibv_post_send(a.qp, RDMA(IBV_WR_RDMA_READ, end, b.mr->rkey, SIGNALLED), &bad_send)); /* @posted */
}

MISTAKE(writes_without_the_right, "remote-key")
{
	connect_ends();
	int rights = IBV_ACCESS_LOCAL_WRITE | (wrong ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
	struct ibv_mr *mr = MADE(ibv_reg_mr(b.pd, b.buffer, SIZE, rights)); /* @MR registered */
	OK(ibv_post_send(a.qp, RDMA(IBV_WR_RDMA_WRITE, b.buffer, mr->rkey, SIGNALLED), &bad_send)); /* @posted */
}

MISTAKE(qp_without_the_right, "remote-key", ROCE)
{
	make_ends();
	to_rts(&a, attributes_for(&b));
	to_rts(&b, attributes_for(&a));
	struct ibv_qp_attr attr = { .qp_access_flags = wrong ? 0 : IBV_ACCESS_REMOTE_WRITE };
	OK(ibv_modify_qp(b.qp, &attr, IBV_QP_ACCESS_FLAGS)); /* @flags set */
	OK(ibv_post_send(a.qp, WRITE(SIGNALLED), &bad_send)); /* @posted */
}

/* The child opens the device for itself, and the two tell each other what programs must. */
MISTAKE(beyond_another_process, "remote-key", ROCE)
{
	struct card { struct ibv_qp qp; struct ibv_mr mr; } own, far;
	int sockets[2];
	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
	pid_t child = fork();
	int peer = sockets[child == 0];
	OK(close(sockets[child != 0]));
	context = MADE(ibv_open_device(context->device));
	make_ends();
	own = (struct card){ *a.qp, *MADE(ibv_reg_mr(a.pd, a.buffer, 64, ALL_RIGHTS)) }; /* @MR registered */
	MUST(write(peer, &own, sizeof own) > 0 && read(peer, &far, sizeof far) > 0);
	struct ibv_qp_attr attr = attributes_for(&(struct end){ .qp = &far.qp });
	/* Linux 5.10 sends no NAK, so there the request ends only when its retries do. */
	attr.retry_cnt = 6;
	attr.timeout = 15;
	to_rts(&a, attr);
	MUST(write(peer, "", 1) > 0 && read(peer, &own, 1) > 0);
	if (child == 0)
		_exit(read(peer, &own, 1));
	char *address = (char *)far.mr.addr + wrong;
	OK(ibv_post_send(a.qp, RDMA(IBV_WR_RDMA_WRITE, address, far.mr.rkey, SIGNALLED), &bad_send)); /* @posted */
	await(a.cq);
	OK(close(peer));
	MUST(wait(NULL) == child);
}

/* Connects `b` with one attribute changed. */
#define CONNECT_WITH(change)                             \
	make_ends();                                     \
	struct ibv_qp_attr attr = attributes_for(&a);    \
	if (wrong)                                       \
		attr.change;                             \
	OK(ibv_modify_qp(b.qp, &attr, TO_RTR));          \
	to_rts(&b, attr);                                \
	to_rts(&a, attributes_for(&b))

MISTAKE(own_qp_number, "connection-mismatch", ROCE)
{
	CONNECT_WITH(dest_qp_num = b.qp->qp_num); /* @the other end set */
	OK(ibv_post_send(a.qp, WRITE(SIGNALLED), &bad_send)); /* @posted */
}

MISTAKE(other_psn, "connection-mismatch", ROCE)
{
	CONNECT_WITH(rq_psn = 0); /* @the other end set */
	OK(ibv_post_send(a.qp, WRITE(SIGNALLED), &bad_send)); /* @posted */
}

MISTAKE(other_mtu, "connection-mismatch", ROCE)
{
	CONNECT_WITH(path_mtu = IBV_MTU_512); /* @the other end set */
	OK(ibv_post_send(a.qp, WRITE(SIGNALLED), &bad_send)); /* @posted */
}

MISTAKE(other_read_depth, "connection-mismatch", ROCE)
{
	CONNECT_WITH(max_dest_rd_atomic = 1); /* @the other end set */
	OK(ibv_post_send(a.qp, RDMA(IBV_WR_RDMA_READ, b.buffer, b.mr->rkey, SIGNALLED), &bad_send)); /* @posted */
}
