//! For the build script: C assertions that the layouts declared here match the headers.

use std::mem::offset_of;

use crate::{cm, rxe, siw, verbs};

/// Asserts the offsets of `fields`, for a Rust struct that lies `at` bytes into a C one.
macro_rules! fields {
    ($checks:ident, $rust:ty, $c:literal, $prefix:literal, $at:expr, [$($field:ident),*]) => {$(
        $checks.offset($c, concat!($prefix, stringify!($field)), $at + offset_of!($rust, $field));
    )*};
}

#[derive(Default)]
struct Checks(String);

impl Checks {
    fn equal(&mut self, expression: &str, value: usize) {
        self.0 += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }

    fn offset(&mut self, c_struct: &str, member: &str, offset: usize) {
        self.equal(&format!("offsetof(struct {c_struct}, {member})"), offset);
    }

    fn size(&mut self, c_struct: &str, size: usize) {
        self.equal(&format!("sizeof(struct {c_struct})"), size);
    }
}

/// `headers_know` tells whether the build host's headers are new enough to have a name.
pub fn c_source(headers_know: &dyn Fn(&str) -> bool) -> String {
    let mut checks = Checks("#include \"headers.h\"\n".into());
    check_verbs(&mut checks, headers_know);
    check_rxe(&mut checks, headers_know);
    check_siw(&mut checks);
    check_cm(&mut checks);
    checks.0
}

#[rustfmt::skip]
fn check_verbs(checks: &mut Checks, headers_know: &dyn Fn(&str) -> bool) {
    use verbs::*;
    fields!(checks, Sge, "ibv_sge", "", 0, [addr, length, lkey]);
    fields!(checks, Sge, "rxe_sge", "", 0, [addr, length, lkey]);
    fields!(checks, Sge, "siw_sge", "", 0, [length, lkey]);
    fields!(checks, Completion, "ibv_wc", "", 0, [wr_id, status, opcode, vendor_err, byte_len,
        imm_data, qp_num, src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits]);
    fields!(checks, Completion, "ib_uverbs_wc", "", 0, [wr_id, status, opcode, vendor_err,
        byte_len, qp_num, src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits]);
    checks.size("ibv_wc", size_of::<Completion>());
    fields!(checks, PortResponse, "ib_uverbs_query_port_resp", "", 0, [port_cap_flags, max_msg_sz,
        bad_pkey_cntr, qkey_viol_cntr, gid_tbl_len, pkey_tbl_len, lid, sm_lid, state, max_mtu,
        active_mtu, lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width,
        active_speed, phys_state, link_layer, flags]);
    fields!(checks, PortResponse, "ib_uverbs_query_port_resp_ex", "", 0, [port_cap_flags2]);
    let after_abort = |member| {
        format!("offsetof(struct ibv_qp_ex, {member}) - offsetof(struct ibv_qp_ex, wr_abort)")
    };
    if headers_know("wr_atomic_write") {
        checks.equal(&after_abort("wr_atomic_write"), 8);
        checks.equal("IBV_WR_ATOMIC_WRITE", WR_ATOMIC_WRITE as usize);
        checks.equal("IBV_QP_EX_WITH_ATOMIC_WRITE", QP_EX_WITH_ATOMIC_WRITE as usize);
    }
    if headers_know("wr_flush") {
        checks.equal(&after_abort("wr_flush"), 16);
        checks.equal("IBV_WR_FLUSH", WR_FLUSH as usize);
        checks.equal("IBV_QP_EX_WITH_FLUSH", QP_EX_WITH_FLUSH as usize);
    }
    checks.offset("ibv_port_attr", "port_cap_flags2", PORT_ACTIVE_SPEED_EX - 4);
}

#[rustfmt::skip]
fn check_rxe(checks: &mut Checks, headers_know: &dyn Fn(&str) -> bool) {
    use rxe::*;
    fields!(checks, MapInfo, "mminfo", "", 0, [offset, size]);
    fields!(checks, SrqResponse, "rxe_create_srq_resp", "", 0, [mi, srq_num]);
    checks.offset("rxe_create_qp_resp", "sq_mi", size_of::<MapInfo>());
    fields!(checks, SendHead, "rxe_send_wqe", "wr.", 0, [wr_id, opcode, send_flags, ex]);
    fields!(checks, RemoteOperands, "rxe_send_wqe", "wr.wr.rdma.", send::OPERANDS,
        [remote_addr, rkey]);
    fields!(checks, AtomicOperands, "rxe_send_wqe", "wr.wr.atomic.", send::OPERANDS,
        [remote_addr, compare_add, swap, rkey]);
    fields!(checks, DatagramOperands, "rxe_send_wqe", "wr.wr.ud.", send::OPERANDS,
        [remote_qpn, remote_qkey, pkey_index]);
    fields!(checks, Progress, "rxe_send_wqe", "", send::PROGRESS, [status, state, iova]);
    checks.offset("rxe_send_wqe", "first_psn", send::MASK + 4);
    checks.offset("rxe_send_wqe", "ssn", send::BOOKKEEPING);
    fields!(checks, Transfer, "rxe_send_wqe", "dma.", send::TRANSFER,
        [length, resid, cur_sge, num_sge, sge_offset]);
    checks.offset("rxe_send_wqe", "dma.sge", send::DATA);
    checks.offset("rxe_recv_wqe", "dma", receive::TRANSFER);
    checks.offset("rxe_recv_wqe", "dma.sge", receive::DATA);
    fields!(checks, AddressVector, "rxe_av", "", 0,
        [port_num, network_type, dmac, sgid_addr, dgid_addr]);
    fields!(checks, AddressVector, "rxe_av", "grh.", 0,
        [dgid, flow_label, sgid_index, hop_limit, traffic_class]);
    checks.size("rxe_av", size_of::<AddressVector>());
    if headers_know("rxe_queue_buf") {
        checks.offset("rxe_queue_buf", "log2_elem_size", queue::LOG2_ELEM_SIZE);
        checks.offset("rxe_queue_buf", "index_mask", queue::INDEX_MASK);
        checks.offset("rxe_queue_buf", "producer_index", queue::PRODUCER);
        checks.offset("rxe_queue_buf", "consumer_index", queue::CONSUMER);
        checks.offset("rxe_queue_buf", "data", queue::DATA);
    }
    if headers_know("mw_rkey") {
        fields!(checks, WindowOperands, "rxe_send_wqe", "wr.wr.mw.", send::OPERANDS,
            [addr, length, mr_lkey, mw_rkey, rkey, access]);
    }
    if headers_know("rxe_create_ah_resp") {
        fields!(checks, DatagramOperands, "rxe_send_wqe", "wr.wr.ud.", send::OPERANDS, [ah_num]);
        checks.offset("rxe_send_wqe", "wr.wr.ud.av", send::ADDRESS_VECTOR);
    }
    if headers_know("IB_UVERBS_WR_FLUSH") {
        fields!(checks, FlushOperands, "rxe_send_wqe", "wr.wr.flush.", send::OPERANDS,
            [remote_addr, length, rkey, level]);
    }
}

#[rustfmt::skip]
fn check_siw(checks: &mut Checks) {
    use siw::*;
    checks.equal("SIW_MAX_INLINE", MAX_INLINE as usize);
    fields!(checks, CqResponse, "siw_uresp_create_cq", "", 0, [num_cqe, cq_key]);
    fields!(checks, QpResponse, "siw_uresp_create_qp", "", 0, [num_sqe, num_rqe, sq_key, rq_key]);
    fields!(checks, SrqResponse, "siw_uresp_create_srq", "", 0, [num_rqe, srq_key]);
    fields!(checks, EntryControl, "siw_sqe", "", CONTROL, [flags, num_sge, opcode, rkey]);
    fields!(checks, EntryControl, "siw_rqe", "", CONTROL, [flags, num_sge]);
    fields!(checks, CompletionControl, "siw_cqe", "", CONTROL, [flags, opcode, status, bytes]);
    checks.offset("siw_sqe", "raddr", send::REMOTE_ADDR);
    checks.offset("siw_sqe", "sge[0]", send::SGES);
    checks.offset("siw_sqe", "sge[1]", send::INLINE);
    checks.size("siw_sqe", send::SIZE);
    checks.offset("siw_rqe", "sge", receive::SGES);
    checks.size("siw_rqe", receive::SIZE);
    checks.offset("siw_cqe", "qp_id", completion::QP_ID);
    checks.size("siw_cqe", completion::SIZE);
    checks.size("siw_cq_ctrl", completion::TRAILER_SIZE);
}

fn check_cm(checks: &mut Checks) {
    cm::layouts(|c_struct, size, members| {
        checks.size(c_struct, size);
        for (member, offset) in members {
            checks.offset(c_struct, member.trim_start_matches("r#"), *offset);
        }
    });
}
