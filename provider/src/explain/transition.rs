//! Why `ibv_modify_qp` failed.

use super::limits::first_over;
use super::{Device, address, port};
use crate::abi::names;
use crate::abi::sys::*;
use crate::abi::transitions;
use crate::error::Errno;
use crate::kernel::Kernel;

fn mask_problem(
    from: ibv_qp_state,
    to: ibv_qp_state,
    qp_type: ibv_qp_type,
    mask: u32,
) -> Option<String> {
    let change = format!("{} to {}", names::state(from), names::state(to));
    let Some((required, optional)) = transitions::attributes(from, to, qp_type) else {
        return Some(format!(
            "a QP cannot go from {change}; the order is RESET, INIT, RTR, RTS, and from ERR only to RESET"
        ));
    };
    let problems = [
        ("lacks", required & !mask),
        (
            "must not have",
            mask & !(required | optional | IBV_QP_STATE),
        ),
    ];
    let problems: Vec<_> = problems
        .iter()
        .filter(|(_, bits)| *bits != 0)
        .map(|(verb, bits)| format!("{verb} {}", names::attributes(*bits)))
        .collect();
    (!problems.is_empty()).then(|| format!("from {change}, attr_mask {}", problems.join(", and ")))
}

pub fn modify_qp(
    kernel: Kernel,
    device: &Device,
    handle: u32,
    qp_type: ibv_qp_type,
    attr: &ibv_qp_attr,
    mask: u32,
    errno: Errno,
) -> Option<String> {
    let (now, limits) = (
        kernel.query_qp(handle, IBV_QP_STATE).ok()?,
        kernel.query_device().ok()?.base,
    );
    let given = |bit: u32| mask & bit != 0;
    let value = |bit: u32, value: u32| if given(bit) { value } else { 0 };
    let from = if given(IBV_QP_CUR_STATE) {
        attr.cur_qp_state
    } else {
        now.qp_state.into()
    };
    let to = if given(IBV_QP_STATE) {
        attr.qp_state
    } else {
        from
    };
    let mtu_bytes = |mtu: u32| 128 << mtu.min(IBV_MTU_4096);
    mask_problem(from, to, qp_type, mask)
        .or_else(|| port("port_num", attr.port_num).filter(|_| given(IBV_QP_PORT)))
        .or_else(|| {
            given(IBV_QP_AV)
                .then(|| address(device, &attr.ah_attr, errno))
                .flatten()
        })
        .or_else(|| {
            given(IBV_QP_ALT_PATH)
                .then(|| address(device, &attr.alt_ah_attr, errno))
                .flatten()
        })
        .or_else(|| {
            first_over(&[
                (
                    "max_rd_atomic",
                    value(IBV_QP_MAX_QP_RD_ATOMIC, attr.max_rd_atomic.into()),
                    "max_qp_rd_atom",
                    limits.max_qp_rd_atom,
                ),
                (
                    "timeout",
                    value(IBV_QP_TIMEOUT, attr.timeout.into()),
                    "limit",
                    31,
                ),
                (
                    "pkey_index",
                    value(IBV_QP_PKEY_INDEX, attr.pkey_index.into()),
                    "last index",
                    0,
                ),
                (
                    "path_mtu",
                    value(IBV_QP_PATH_MTU, mtu_bytes(attr.path_mtu)),
                    "max_mtu",
                    mtu_bytes(kernel.query_port(1).ok()?.max_mtu.into()),
                ),
            ])
        })
        .or_else(|| match errno {
            Errno::EPERM if given(IBV_QP_QKEY) => Some(format!(
                "qkey {:#x} has its top bit set, which needs CAP_NET_RAW",
                attr.qkey
            )),
            Errno::EINVAL if now.sq_draining != 0 => {
                Some("the send queue is still draining; wait for IBV_EVENT_SQ_DRAINED".into())
            }
            Errno::EINVAL if given(IBV_QP_ACCESS_FLAGS) => Some(format!(
                "the kernel does not take qp_access_flags {:#x}",
                attr.qp_access_flags
            )),
            _ => None,
        })
}
