//! Finds the field that is over the device's limit.

use crate::abi::sys::{IBV_SRQ_LIMIT, IBV_SRQ_MAX_WR, ib_uverbs_query_device_resp, ibv_srq_attr};
use crate::error::Errno;
use crate::kernel::{Kernel, QpSpec};

/// The device's limits, if the error is of a kind that going over one gives.
fn limits(kernel: Kernel, errno: Errno) -> Option<ib_uverbs_query_device_resp> {
    matches!(errno, Errno::EINVAL | Errno::ENOMEM)
        .then(|| kernel.query_device().ok())
        .flatten()
        .map(|device| device.base)
}

/// Each row is a field, its value, the limit's name and the limit.
pub(super) fn first_over(rows: &[(&str, u32, &str, u32)]) -> Option<String> {
    let (field, value, name, limit) = rows.iter().find(|(_, value, _, limit)| value > limit)?;
    Some(format!(
        "{field} is {value}, over the device's {name} of {limit}"
    ))
}

pub fn create_cq(vector: u32, errno: Errno) -> Option<String> {
    (vector != 0 && errno == Errno::EINVAL).then(|| {
        format!(
            "comp_vector is {}, and must be below the context's num_comp_vectors",
            vector as i32
        )
    })
}

pub fn create_qp(kernel: Kernel, spec: &QpSpec, max_inline: u32, errno: Errno) -> Option<String> {
    let (device, cap) = (limits(kernel, errno)?, &spec.cap);
    first_over(&[
        (
            "max_send_wr",
            cap.max_send_wr,
            "max_qp_wr",
            device.max_qp_wr,
        ),
        (
            "max_recv_wr",
            cap.max_recv_wr,
            "max_qp_wr",
            device.max_qp_wr,
        ),
        ("max_send_sge", cap.max_send_sge, "max_sge", device.max_sge),
        ("max_recv_sge", cap.max_recv_sge, "max_sge", device.max_sge),
        ("max_inline_data", cap.max_inline_data, "limit", max_inline),
    ])
}

/// `mask` has every bit set for a new SRQ.
pub fn srq(kernel: Kernel, attr: &ibv_srq_attr, mask: u32, errno: Errno) -> Option<String> {
    let device = limits(kernel, errno)?;
    let (sized, limited, new) = (
        mask & IBV_SRQ_MAX_WR != 0,
        mask & IBV_SRQ_LIMIT != 0,
        mask == !0,
    );
    first_over(&[
        (
            "max_wr",
            if sized { attr.max_wr } else { 0 },
            "max_srq_wr",
            device.max_srq_wr,
        ),
        (
            "max_sge",
            if new { attr.max_sge } else { 0 },
            "max_srq_sge",
            device.max_srq_sge,
        ),
    ])
    .or_else(|| match errno {
        Errno::EINVAL if sized && attr.max_wr == 0 => Some("max_wr is 0".into()),
        Errno::EINVAL if limited => Some(format!(
            "srq_limit is {}, which must not be over the SRQ's max_wr",
            attr.srq_limit
        )),
        Errno::EINVAL => Some(format!(
            "max_wr is {}, below the SRQ's limit or the receives that it holds",
            attr.max_wr
        )),
        _ => None,
    })
}
