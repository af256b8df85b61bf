//! Control verbs on queue pairs.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use triomphe::{Arc, ArcBorrow, OffsetArc};

use super::foreign::{ContextArg, FromC, OutputArg, Owned};
use super::{batch, created, destroyed, given, status};
use crate::abi::libibverbs;
use crate::abi::names;
use crate::abi::sys::*;
use crate::control::pd::Pd;
use crate::control::qp::{Qp, QpRequest};
use crate::driver::Driver;
use crate::error::Result;
use crate::flags::check_offered;
use crate::library::gid_bytes;

/// `send_ops_flags` is given if the program wants the `ibv_wr_*` calls.
fn create<D: Driver>(
    pd: Arc<Pd<D>>,
    attr: &mut FromC<ibv_qp_init_attr>,
    send_ops_flags: Option<u64>,
) -> Result<Arc<Qp<D>>> {
    let context = &*pd.context;
    let mut public = libibverbs::Qp::default();
    public.qp.qp_base.qp_context = attr.qp_context;
    if send_ops_flags.is_some() {
        batch::fill_calls::<D>(&mut public, context.library.layout.qp_mask_offset);
    }
    let request = QpRequest {
        send_cq: attr.send_cq().object(context, "send_cq")?,
        recv_cq: attr.recv_cq().object(context, "recv_cq")?,
        srq: attr.srq().optional_object(context, "srq")?,
        qp_type: attr.qp_type,
        cap: attr.cap,
        signal_all: attr.sq_sig_all != 0,
        send_ops_flags: send_ops_flags.unwrap_or(0),
        event_fd: context.event_fd(),
        pd,
    };
    Qp::create(request, public).inspect(|qp| *attr.cap_mut() = qp.cap())
}

pub extern "C" fn create_qp<D: Driver>(
    pd: ArcBorrow<'_, Pd<D>>,
    attr: Option<&mut FromC<ibv_qp_init_attr>>,
) -> Option<OffsetArc<Qp<D>>> {
    created(
        "ibv_create_qp",
        &*pd,
        given(attr, "qp_init_attr").and_then(|attr| create(pd.clone_arc(), attr, None)),
    )
}

pub extern "C" fn create_qp_ex<D: Driver>(
    context: ContextArg<D>,
    attr: &mut FromC<ibv_qp_init_attr_ex>,
) -> Option<OffsetArc<Qp<D>>> {
    let mut create = || {
        let has = |bit| attr.comp_mask & bit != 0;
        check_offered(
            attr.comp_mask,
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            "comp_mask",
        )?;
        let flags = if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) {
            attr.create_flags
        } else {
            0
        };
        check_offered(flags, 0, "create_flags")?;
        require!(
            has(IBV_QP_INIT_ATTR_PD),
            EINVAL,
            "comp_mask lacks IBV_QP_INIT_ATTR_PD"
        );
        let send_ops_flags = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then_some(attr.send_ops_flags);
        create(
            attr.pd().object(&context, "pd")?,
            attr.classic(),
            send_ops_flags,
        )
    };
    created("ibv_create_qp_ex", &**context, create())
}

pub extern "C" fn modify_qp<D: Driver>(qp: &Qp<D>, attr: Option<&ibv_qp_attr>, mask: u32) -> c_int {
    let subject = std::fmt::from_fn(|f| match attr {
        Some(attr) if mask & IBV_QP_STATE != 0 => {
            write!(f, "{qp} to {}", names::state(attr.qp_state))
        }
        _ => write!(f, "{qp}"),
    });
    status(
        "ibv_modify_qp",
        &subject,
        given(attr, "attr").and_then(|attr| qp.modify(attr, mask)),
    )
}

pub extern "C" fn query_qp<D: Driver>(
    qp: &Qp<D>,
    // Programs built before `rate_limit` was appended have no room for it.
    attr: OutputArg<{ offset_of!(ibv_qp_attr, rate_limit) }>,
    mask: u32,
    init_attr: Option<&mut MaybeUninit<ibv_qp_init_attr>>,
) -> c_int {
    let result = qp.query(mask).and_then(|(found, init)| {
        if let Some(init_attr) = init_attr {
            init_attr.write(init);
        }
        attr.fill(&found)
    });
    status("ibv_query_qp", qp, result)
}

pub extern "C" fn destroy_qp<D: Driver>(qp: Owned<Qp<D>>) -> c_int {
    destroyed("ibv_destroy_qp", qp, |qp| qp.destroy())
}

pub extern "C" fn attach_mcast<D: Driver>(qp: &Qp<D>, gid: Option<&ibv_gid>, lid: u16) -> c_int {
    status(
        "ibv_attach_mcast",
        qp,
        given(gid, "gid").and_then(|gid| qp.attach_multicast(gid_bytes(gid), lid)),
    )
}

pub extern "C" fn detach_mcast<D: Driver>(qp: &Qp<D>, gid: Option<&ibv_gid>, lid: u16) -> c_int {
    status(
        "ibv_detach_mcast",
        qp,
        given(gid, "gid").and_then(|gid| qp.detach_multicast(gid_bytes(gid), lid)),
    )
}
