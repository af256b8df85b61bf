/* The peer or the device goes away under a running program: no crash, and every destroy returns. */
#include "harness/work.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

struct introduction {
	uint32_t qpn, rkey;
	uint64_t address;
};

static struct introduction meet(struct side *s, int line)
{
	struct introduction own = { s->qp->qp_num, s->mr->rkey, (uintptr_t)s->buffer }, other;
	EQUAL(write(line, &own, sizeof own), sizeof own);
	EQUAL(read(line, &other, sizeof other), sizeof other);
	connect_to(s, other.qpn);
	EQUAL(write(line, "", 1), 1);
	EQUAL(read(line, &own, 1), 1);
	return other;
}

/* Keeps transfers in flight until one fails. Kills `victim` after some have worked. */
static void stream(struct side *s, struct introduction peer, pid_t victim, int kill_after)
{
	enum { IN_FLIGHT = 6 };
	uint64_t posted = 0, done = 0;
	for (;; done++) {
		for (; posted < done + IN_FLIGHT; posted++) {
			struct ibv_send_wr wr = request(s, posted % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
							posted, ONE(s, 0, 20000), 1);
			wr.wr.rdma.remote_addr = peer.address + 30000;
			wr.wr.rdma.rkey = peer.rkey;
			OK(post_one(s, wr));
		}
		if (victim && done == (uint64_t)kill_after)
			OK(kill(victim, SIGKILL));
		struct ibv_wc wc = NEXT(s->send_cq);
		EQUAL(wc.wr_id, done);
		if (wc.status)
			break;
	}
	CHECK(done >= (uint64_t)kill_after);
	while (++done < posted)
		EXPECT(s->send_cq, done, IBV_WC_WR_FLUSH_ERR);
}

CASE(peer_killed_mid_transfer, .on = RXE, .vary = EX)
{
	int line[2], status;
	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line));
	pid_t child = fork();
	CHECK(child >= 0);
	if (!child)
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	struct side *s = SIDE(.timeout = 16, .retry_cnt = child ? 4 : 7);
	struct introduction peer = meet(s, line[!child]);
	RECEIVE(s, 99, 0, 100);
	stream(s, peer, child, 20);
	if (!child)
		pause();
	EXPECT(s->recv_cq, 99, IBV_WC_WR_FLUSH_ERR);
	destroy_side(s);
	EQUAL(waitpid(child, &status, 0), child);
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

/* Deletes a device of the case's own, so that the guest's stays for the others. */
CASE(device_deleted, .on = RXE, .vary = EX, .kernel_path = true)
{
	OK(setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1));
	add_rxe_device("doomed");
	run.srq = run.ex;
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	PAIR(.pd = pd, .channel = true);
	EXCHANGE(a);

	FILE *deletion = delete_rxe_device("doomed");
	struct ibv_wc wc;
	for (int i = 0; i < 200; i++) {
		/* These may work or fail. They must return. */
		receive_list(b, i, ONE(b, 0, 100), 1);
		post_one(a, request(a, IBV_WR_SEND, i, ONE(a, 0, 8), 1));
		ibv_req_notify_cq(b->recv_cq, 0);
		usleep(2000);
		poll_some(a->send_cq, 1, &wc);
		poll_some(b->recv_cq, 1, &wc);
	}
	EVENTUALLY(access(context->device->dev_path, F_OK));
	destroy_side(a);
	destroy_side(b);
	OK(ibv_dealloc_pd(pd));
	OK(ibv_close_device(context));
	OK(pclose(deletion));
	CHECK(access("/sys/class/infiniband/doomed", F_OK));
}
