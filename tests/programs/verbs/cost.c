/* What posting and polling may ask of the kernel and the allocator. */
#include "harness/probes.h"
#include "harness/work.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

CASE(one_doorbell_for_a_list, .on = BOTH, .vary = EX | UD, .kernel_path = true)
{
	PAIR();
	struct ibv_sge sge = SGE(a, 0, 8);
	struct ibv_send_wr wrs[12], *bad;
	for (int id = 0; id < LENGTH(wrs); id++) {
		wrs[id] = request(a, IBV_WR_SEND, id, &sge, 1);
		RECEIVE(b, id, 0, 100);
	}
	CHAIN(wrs, LENGTH(wrs));
	struct calls before = calls;
	OK(try_post(a, wrs, &bad));
	EQUAL(calls.commands - before.commands, 1);
	for (int id = 0; id < LENGTH(wrs); id++)
		RECEIVED(b, id);
}

CASE(one_command_for_a_send_with_an_armed_cq, .on = RXE, .vary = EX, .kernel_path = true)
{
	PAIR(.channel = true);
	OK(ibv_req_notify_cq(a->send_cq, 0));
	/* With no answer, each request is still in the queue when its doorbell returns. */
	set_state(b, IBV_QPS_RESET);
	struct calls before = calls;
	for (int id = 0; id < 10; id++)
		POST(a, IBV_WR_RDMA_WRITE, id, 0, 8);
	CHECK(calls.commands - before.commands <= 10);
}

CASE(no_allocation, .on = BOTH, .vary = EX | SRQ | UD, .kernel_path = true)
{
	PAIR(.channel = true);
	struct calls before = calls;
	for (int i = 0; i < 40; i++)
		EXCHANGE(a);
	CHECK(post_one(a, request(a, IBV_WR_SEND, 1, (struct ibv_sge[40]){ { 0 } }, 40)));
	RECEIVE(b, 1, 0, 100);
	struct ibv_wc wc;
	for (int i = 0; i < 3000; i++)
		EQUAL(poll_some(b->recv_cq, 1, &wc), 0);
	break_qp(a, 2);
	CHECK(NEXT(a->send_cq).status);
	EQUAL(calls.allocations - before.allocations, 0);
}

/* Any other system call ends the process with SIGSYS. */
static void allow_only_exit(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ LENGTH(rules), rules }));
}

CASE(no_system_call_to_receive_or_poll, .on = BOTH, .vary = EX | SRQ, .kernel_path = true)
{
	PAIR();
	struct ibv_wc wc;
	complete_receives(a, 0, 10);
	/* A receive in an empty ring earns one look at the QP's state; polls or arming use it up. */
	RECEIVE(b, 0, 0, 100);
	OK(ibv_req_notify_cq(b->recv_cq, 0));
	RECEIVE(a, 0, 0, 100);
	for (int i = 0; i < 3000; i++)
		EQUAL(poll_some(a->recv_cq, 1, &wc), 0);

	allow_only_exit();
	for (int id = 0; id < 10; id++) {
		RECEIVE(a, id, 0, 100);
		RECEIVE(b, id, 0, 100);
		RECEIVED(b, id);
	}
	for (int i = 0; i < 20000; i++)
		EQUAL(poll_some(a->recv_cq, 1, &wc), 0);
	_exit(0);
}
