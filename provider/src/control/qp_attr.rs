//! A QP's attributes, between the verbs structure and the kernel's.

use super::query::copy_fields;
use crate::abi::sys::*;
use crate::error::Result;
use crate::flags::check_offered;
use crate::library::gid_bytes;
use crate::request::check_access;

/// `IBV_QP_STATE` to `IBV_QP_DEST_QPN`.
const MODIFIABLE: u32 = (IBV_QP_DEST_QPN << 1) - 1;

macro_rules! copy_common_fields {
    ($from:expr => $to:expr) => {
        copy_fields!($from => $to;
            qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num,
            qp_access_flags, pkey_index, alt_pkey_index, max_rd_atomic, max_dest_rd_atomic,
            min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout,
        )
    };
}

/// Fields that `mask` does not name may hold anything, and the kernel ignores them.
pub fn to_kernel(qp_handle: u32, attr: &ibv_qp_attr, mask: u32) -> Result<ib_uverbs_modify_qp> {
    check_offered(mask, MODIFIABLE, "attr_mask")?;
    // The kernel takes each of these in a byte, which would hide a wild value.
    for (bit, field, value, range) in [
        (
            IBV_QP_STATE,
            "qp_state",
            attr.qp_state,
            IBV_QPS_RESET..=IBV_QPS_ERR,
        ),
        (
            IBV_QP_CUR_STATE,
            "cur_qp_state",
            attr.cur_qp_state,
            IBV_QPS_RESET..=IBV_QPS_ERR,
        ),
        (
            IBV_QP_PATH_MTU,
            "path_mtu",
            attr.path_mtu,
            IBV_MTU_256..=IBV_MTU_4096,
        ),
        (
            IBV_QP_PATH_MIG_STATE,
            "path_mig_state",
            attr.path_mig_state,
            IBV_MIG_MIGRATED..=IBV_MIG_ARMED,
        ),
    ] {
        require!(
            mask & bit == 0 || range.contains(&value),
            EINVAL,
            "{field} is {value}, and its enum runs from {} to {}",
            range.start(),
            range.end()
        );
    }
    if mask & IBV_QP_ACCESS_FLAGS != 0 {
        check_access(attr.qp_access_flags, "qp_access_flags")?;
    }
    let mut change = ib_uverbs_modify_qp {
        qp_handle,
        attr_mask: mask,
        dest: destination_to_kernel(&attr.ah_attr),
        alt_dest: destination_to_kernel(&attr.alt_ah_attr),
        ..Default::default()
    };
    copy_common_fields!(attr => change);
    change.en_sqd_async_notify = attr.en_sqd_async_notify;
    Ok(change)
}

/// Programs pass every bit below the rate limit to mean "all", the four unused ones too.
pub fn check_query_mask(mask: u32) -> Result<()> {
    check_offered(mask, IBV_QP_RATE_LIMIT - 1, "attr_mask")
}

pub fn from_kernel(response: &ib_uverbs_query_qp_resp) -> ibv_qp_attr {
    let mut attr = ibv_qp_attr {
        ah_attr: destination_from_kernel(&response.dest),
        alt_ah_attr: destination_from_kernel(&response.alt_dest),
        sq_draining: response.sq_draining,
        ..Default::default()
    };
    copy_common_fields!(response => attr);
    attr
}

fn destination_to_kernel(attr: &ibv_ah_attr) -> ib_uverbs_qp_dest {
    let mut dest = ib_uverbs_qp_dest {
        dgid: gid_bytes(&attr.grh.dgid),
        ..Default::default()
    };
    copy_fields!(attr => dest; dlid, sl, src_path_bits, static_rate, is_global, port_num);
    copy_fields!(attr.grh => dest; flow_label, sgid_index, hop_limit, traffic_class);
    dest
}

fn destination_from_kernel(dest: &ib_uverbs_qp_dest) -> ibv_ah_attr {
    let mut attr = ibv_ah_attr::default();
    attr.grh.dgid = ibv_gid { raw: dest.dgid };
    copy_fields!(dest => attr; dlid, sl, src_path_bits, static_rate, is_global, port_num);
    copy_fields!(dest => attr.grh; flow_label, sgid_index, hop_limit, traffic_class);
    attr
}
