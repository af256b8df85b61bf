/*
 * For ThreadSanitizer: one thread sends and another receives, and only completions order them.
 * With any argument the program also has a race of its own.
 */
#include <assert.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <string.h>

enum { MESSAGES = 3000, DEPTH = 16, SLOT = 4096 };

static struct end {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	unsigned char slots[DEPTH][SLOT];
} sender, receiver;
static int races, raced;

static void create(struct end *end, struct ibv_pd *pd)
{
	assert((end->cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0)));
	assert((end->mr = ibv_reg_mr(pd, end->slots, sizeof end->slots, IBV_ACCESS_LOCAL_WRITE)));
	struct ibv_qp_init_attr attr = { .send_cq = end->cq, .recv_cq = end->cq, .qp_type = IBV_QPT_RC,
					 .cap = { DEPTH, DEPTH, 1, 1, 64 }, .sq_sig_all = 1 };
	assert((end->qp = ibv_create_qp(pd, &attr)));
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
				    .dest_qp_num = peer->qp_num, .rnr_retry = 7,
				    .ah_attr = { .is_global = 1, .port_num = 1 } };
	assert(!ibv_query_gid(qp->context, 1, 0, &attr.ah_attr.grh.dgid));
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					 IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static unsigned size_of(int n)
{
	return n % 3 == 0 ? 40 : n % 3 == 1 ? 200 : SLOT;
}

static struct ibv_wc next(struct end *end)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(end->cq, 1, &wc)))
		;
	assert(count == 1 && !wc.status);
	return wc;
}

static void *send_all(void *unused)
{
	for (int n = 0; n < MESSAGES + DEPTH; n++) {
		if (n >= DEPTH)
			next(&sender);
		if (n >= MESSAGES)
			continue;
		unsigned char *slot = memset(sender.slots[n % DEPTH], n, size_of(n));
		struct ibv_sge sge = { (uintptr_t)slot, size_of(n), sender.mr->lkey };
		struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
						.send_flags = n % 6 ? 0 : IBV_SEND_INLINE };
		assert(!ibv_post_send(sender.qp, &wr, &bad));
		if (races)
			raced++;
	}
	return unused;
}

static void *receive_all(void *unused)
{
	for (int n = 0; n < MESSAGES + DEPTH; n++) {
		unsigned char *slot = receiver.slots[n % DEPTH];
		if (n >= DEPTH) {
			unsigned char mark = n - DEPTH;
			unsigned length = next(&receiver).byte_len;
			assert(length == size_of(n - DEPTH) && slot[0] == mark && slot[length - 1] == mark);
		}
		struct ibv_sge sge = { (uintptr_t)slot, SLOT, receiver.mr->lkey };
		struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
		assert(!ibv_post_recv(receiver.qp, &wr, &bad));
		if (races)
			raced++;
	}
	return unused;
}

int main(int argc, char **argv)
{
	races = argc > 1 && argv[1];
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	assert(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	create(&sender, pd);
	create(&receiver, pd);
	connect_to(sender.qp, receiver.qp);
	connect_to(receiver.qp, sender.qp);
	pthread_t threads[2];
	assert(!pthread_create(&threads[0], NULL, send_all, NULL));
	assert(!pthread_create(&threads[1], NULL, receive_all, NULL));
	assert(!pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
	assert(!ibv_destroy_qp(sender.qp) && !ibv_destroy_qp(receiver.qp));
}
