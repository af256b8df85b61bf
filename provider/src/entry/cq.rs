//! Control verbs on completion queues.

use std::ffi::c_int;

use triomphe::OffsetArc;

use super::foreign::{ContextArg, FromC, Owned, Pointer};
use super::{created, destroyed, poll, status};
use crate::abi::sys::*;
use crate::control::cq::{Cq, CqRequest};
use crate::driver::Driver;
use crate::error::Result;
use crate::flags::check_offered;
use crate::ring::Sharing;

fn request<D: Driver>(
    context: &ContextArg<D>,
    entries: i64,
    channel: Pointer<'_, ibv_comp_channel>,
    vector: u32,
) -> Result<CqRequest<D>> {
    let (channel, event_fd) = (channel.fd(context)?, context.event_fd());
    Ok(CqRequest {
        entries,
        vector,
        channel,
        wc_flags: 0,
        sharing: None,
        domain: None,
        event_fd,
    })
}

pub extern "C" fn create_cq<D: Driver>(
    context: ContextArg<D>,
    entries: c_int,
    channel: Pointer<'_, ibv_comp_channel>,
    vector: c_int,
) -> Option<OffsetArc<Cq<D>>> {
    let result = request(&context, entries.into(), channel, vector as u32)
        .and_then(|request| Cq::create(&context, request, ibv_cq_ex::default()));
    created("ibv_create_cq", &**context, result)
}

pub extern "C" fn create_cq_ex<D: Driver>(
    context: ContextArg<D>,
    attr: &FromC<ibv_cq_init_attr_ex>,
) -> Option<OffsetArc<Cq<D>>> {
    let create = || {
        check_offered(
            attr.comp_mask,
            IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
            "comp_mask",
        )?;
        let mut request = request(&context, attr.cqe.into(), attr.channel(), attr.comp_vector)?;
        request.wc_flags = attr.wc_flags;
        if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
            check_offered(attr.flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, "flags")?;
            // SAFETY: the only flag there is makes that promise.
            #[allow(unsafe_code)]
            let promised = || unsafe { Sharing::one_thread_at_a_time() };
            request.sharing = (attr.flags != 0).then(promised);
        }
        if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0 {
            request.domain = Some(attr.parent_domain().object(&context, "parent_domain")?);
        }
        Cq::create(&context, request, poll::extended_calls::<D>())
    };
    created("ibv_create_cq_ex", &**context, create())
}

pub extern "C" fn req_notify_cq<D: Driver>(cq: &Cq<D>, solicited_only: c_int) -> c_int {
    status("ibv_req_notify_cq", cq, cq.arm(solicited_only != 0))
}

pub extern "C" fn resize_cq<D: Driver>(cq: &Cq<D>, entries: c_int) -> c_int {
    status("ibv_resize_cq", cq, cq.resize(entries))
}

pub extern "C" fn destroy_cq<D: Driver>(cq: Owned<Cq<D>>) -> c_int {
    destroyed("ibv_destroy_cq", cq, |cq| cq.destroy())
}
