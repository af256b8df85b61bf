#include "pair.h"

#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>

void check_provider(struct ibv_context *context)
{
	Dl_info library;
	CHECK(dladdr(context->ops.poll_cq, &library));
	const char *expected = !run.stock ? "libferroce" : run.siw ? "libsiw" : "librxe";
	if (!strstr(basename(library.dli_fname), expected))
		FAIL("%s serves the device, not %s", library.dli_fname, expected);
	EQUAL(be64toh(ibv_get_device_guid(context->device)) == 0x02fe770ce0000001, run.direct);
}

struct ibv_context *open_device(void)
{
	const char *kind = run.device ?: run.siw ? "siw" : "rxe";
	struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
	for (struct ibv_device **device = devices; *device; device++) {
		if (strncmp(ibv_get_device_name(*device), kind, strlen(kind)))
			continue;
		struct ibv_context *context = MADE(ibv_open_device(*device));
		ibv_free_device_list(devices);
		check_provider(context);
		return context;
	}
	FAIL("there is no %s device", kind);
}

static FILE *shell(const char *name, const char *script)
{
	OK(setenv("NAME", name, 1));
	return MADE(popen(script, "r"));
}

void add_rxe_device(const char *name)
{
	OK(pclose(shell(name, "set -e; modprobe -a dummy rdma_rxe; ip link add $NAME up type dummy;"
			      "ip address add 203.0.113.1/32 dev $NAME;"
			      "rdma link add $NAME type rxe netdev $NAME")));
	run.device = name;
	run.siw = false;
	struct ibv_context *context = open_device();
	struct ibv_gid_entry gid;
	EVENTUALLY(!ibv_query_gid_ex(context, 1, GID_INDEX, &gid, 0));
	OK(ibv_close_device(context));
}

FILE *delete_rxe_device(const char *name)
{
	return shell(name, "rdma link delete $NAME && ip link delete $NAME");
}

struct ibv_device_attr device_limits(struct ibv_context *context)
{
	struct ibv_device_attr limits;
	OK(ibv_query_device(context, &limits));
	return limits;
}

struct ibv_ah_attr own_address(struct ibv_context *context)
{
	struct ibv_ah_attr address = {
		.is_global = 1, .port_num = 1, .grh = { .sgid_index = GID_INDEX, .hop_limit = 64 }
	};
	OK(ibv_query_gid(context, 1, GID_INDEX, &address.grh.dgid));
	return address;
}

void *pages(size_t bytes)
{
	void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(start != MAP_FAILED);
	return start;
}

static struct ibv_cq *make_side_cq(struct side *s)
{
	if (s->shape.cq)
		return s->shape.cq;
	if (!run.ex)
		return MADE(ibv_create_cq(s->context, s->shape.cqe, s, s->channel, 0));
	struct ibv_cq_init_attr_ex request = {
		.cqe = s->shape.cqe,
		.cq_context = s,
		.channel = s->channel,
		.wc_flags = IBV_WC_STANDARD_FLAGS | s->shape.more_wc_flags,
		.comp_mask = s->shape.cq_flags ? IBV_CQ_INIT_ATTR_MASK_FLAGS : 0,
		.flags = s->shape.cq_flags,
	};
	return ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(s->context, &request)));
}

struct ibv_cq *make_cq(struct ibv_context *context, int cqe)
{
	return make_side_cq(&(struct side){ .context = context, .shape.cqe = cqe });
}

static struct ibv_srq *make_srq(struct side *s)
{
	struct ibv_srq_init_attr request = {
		.srq_context = s, .attr = { .max_wr = s->shape.depth, .max_sge = s->shape.sge }
	};
	return MADE(ibv_create_srq(s->pd, &request));
}

static uint64_t send_ops(void)
{
	uint64_t ops = IBV_QP_EX_WITH_SEND;
	if (run.type != IBV_QPT_UD)
		ops |= IBV_QP_EX_WITH_RDMA_WRITE;
	if (run.type == IBV_QPT_RC)
		ops |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND_WITH_INV;
	if (run.siw)
		return ops;
	ops |= IBV_QP_EX_WITH_SEND_WITH_IMM;
	if (run.type != IBV_QPT_UD)
		ops |= IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
		       (run.kernel >= LINUX(5, 14) ? IBV_QP_EX_WITH_BIND_MW : 0);
	if (run.type == IBV_QPT_RC)
		ops |= IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
		       IBV_QP_EX_WITH_LOCAL_INV;
	return ops;
}

struct ibv_qp_init_attr_ex qp_request(const struct side *s)
{
	const struct shape *shape = &s->shape;
	return (struct ibv_qp_init_attr_ex){
		.qp_context = (void *)s,
		.send_cq = s->send_cq,
		.recv_cq = s->recv_cq,
		.srq = s->srq,
		.cap = { shape->depth, s->srq ? 0 : shape->depth, shape->sge,
			 s->srq ? 0 : shape->sge, shape->max_inline },
		.qp_type = run.type,
		.sq_sig_all = shape->sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (run.ex ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = s->pd,
		.send_ops_flags = run.ex ? send_ops() | shape->more_send_ops : 0,
	};
}

static void settle(int *value, int usual)
{
	*value = *value == NONE ? 0 : *value ?: usual;
}

struct side *make_side(struct shape shape)
{
	settle(&shape.depth, 16);
	settle(&shape.cqe, 4 * shape.depth);
	settle(&shape.sge, 4);
	settle(&shape.max_inline, 64);
	settle(&shape.bytes, 1 << 16);
	settle(&shape.rd_atomic, 4);
	settle(&shape.timeout, 18);
	settle(&shape.retry_cnt, 7);
	settle(&shape.rnr_retry, 7);
	settle(&shape.rnr_timer, 1);

	struct side *s = MADE(calloc(1, sizeof *s));
	s->shape = shape;
	s->context = shape.pd ? shape.pd->context : open_device();
	s->pd = shape.pd ?: MADE(ibv_alloc_pd(s->context));
	if (shape.channel)
		s->channel = MADE(ibv_create_comp_channel(s->context));
	s->send_cq = make_side_cq(s);
	s->recv_cq = shape.one_cq ? s->send_cq : make_side_cq(s);
	if (run.srq || shape.srq)
		s->srq = shape.srq ?: make_srq(s);
	s->buffer = pages(shape.bytes);
	s->mr = MADE(ibv_reg_mr(s->pd, s->buffer, shape.bytes, ALL_ACCESS));

	/* Without send ops, libibverbs turns this into ibv_create_qp. */
	struct ibv_qp_init_attr_ex request = qp_request(s);
	s->qp = MADE(ibv_create_qp_ex(s->context, &request));
	s->cap = request.cap;
	if (run.ex)
		s->qpx = MADE(ibv_qp_to_qp_ex(s->qp));
	return s;
}

void destroy_side(struct side *s)
{
	if (s->qp)
		OK(ibv_destroy_qp(s->qp));
	if (s->cm_id)
		OK(rdma_destroy_id(s->cm_id));
	if (s->ah)
		OK(ibv_destroy_ah(s->ah));
	if (s->mr)
		OK(ibv_dereg_mr(s->mr));
	OK(munmap(s->buffer, s->shape.bytes));
	if (s->srq && !s->shape.srq)
		OK(ibv_destroy_srq(s->srq));
	if (s->recv_cq && s->recv_cq != s->send_cq)
		OK(ibv_destroy_cq(s->recv_cq));
	if (s->send_cq && !s->shape.cq)
		OK(ibv_destroy_cq(s->send_cq));
	if (s->channel)
		OK(ibv_destroy_comp_channel(s->channel));
	if (!s->shape.pd) {
		OK(ibv_dealloc_pd(s->pd));
		OK(ibv_close_device(s->context));
	}
	free(s);
}

int transition(const struct side *s, enum ibv_qp_state to, uint32_t peer_qpn,
	       struct ibv_qp_attr *attr)
{
	*attr = (struct ibv_qp_attr){
		.qp_state = to,
		.port_num = 1,
		.qkey = QKEY,
		.qp_access_flags = ALL_ACCESS & ~IBV_ACCESS_MW_BIND,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer_qpn,
		/* Close to the 24-bit wrap, so that most cases cross it. */
		.rq_psn = 0xfffffa,
		.sq_psn = 0xfffffa,
		.max_dest_rd_atomic = s->shape.rd_atomic,
		.max_rd_atomic = s->shape.rd_atomic,
		.min_rnr_timer = s->shape.rnr_timer,
		.timeout = s->shape.timeout,
		.retry_cnt = s->shape.retry_cnt,
		.rnr_retry = s->shape.rnr_retry,
	};
	bool ud = s->qp->qp_type == IBV_QPT_UD, rc = s->qp->qp_type == IBV_QPT_RC;
	if (to == IBV_QPS_INIT)
		return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
		       (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	if (to == IBV_QPS_RTS)
		return IBV_QP_STATE | IBV_QP_SQ_PSN |
		       (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				     IBV_QP_MAX_QP_RD_ATOMIC : 0);
	if (ud)
		return IBV_QP_STATE;
	attr->ah_attr = own_address(s->context);
	return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
	       (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
}

void step_to(struct side *s, enum ibv_qp_state to, uint32_t peer_qpn)
{
	struct ibv_qp_attr attr;
	int mask = transition(s, to, peer_qpn, &attr);
	/* iWARP has no partition keys. */
	OK(ibv_modify_qp(s->qp, &attr, run.siw ? mask & ~IBV_QP_PKEY_INDEX : mask));
}

void set_state(struct side *s, enum ibv_qp_state to)
{
	/* rxe raises IBV_EVENT_SQ_DRAINED unasked; cards and the direct device do not. */
	struct ibv_qp_attr attr = { .qp_state = to, .en_sqd_async_notify = 1 };
	bool notify = run.direct && to == IBV_QPS_SQD && s->qp->state == IBV_QPS_RTS;
	OK(ibv_modify_qp(s->qp, &attr, IBV_QP_STATE | (notify ? IBV_QP_EN_SQD_ASYNC_NOTIFY : 0)));
}

enum ibv_qp_state query_state(struct side *s)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	OK(ibv_query_qp(s->qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

void connect_to(struct side *s, uint32_t peer_qpn)
{
	for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++)
		step_to(s, to, peer_qpn);
	if (s->qp->qp_type == IBV_QPT_UD && !s->ah) {
		struct ibv_ah_attr address = own_address(s->context);
		s->ah = MADE(ibv_create_ah(s->pd, &address));
	}
}

void connect_sides(struct side *a, struct side *b)
{
	a->peer = b;
	b->peer = a;
	if (run.siw) {
		connect_iwarp(a, b);
	} else {
		connect_to(a, b->qp->qp_num);
		connect_to(b, a->qp->qp_num);
	}
}
