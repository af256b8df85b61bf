//! Control verbs on shared receive queues.

use std::ffi::c_int;

use triomphe::{ArcBorrow, OffsetArc};

use super::foreign::{ContextArg, FromC, OutputArg, Owned};
use super::{created, destroyed, given, status};
use crate::abi::sys::*;
use crate::control::pd::Pd;
use crate::control::srq::Srq;
use crate::driver::Driver;
use crate::flags::check_offered;

pub extern "C" fn create_srq<D: Driver>(
    pd: ArcBorrow<'_, Pd<D>>,
    init: Option<&mut ibv_srq_init_attr>,
) -> Option<OffsetArc<Srq<D>>> {
    let result = given(init, "srq_init_attr").and_then(|init| {
        pd.with_arc(|pd| Srq::create(pd, &mut init.attr, init.srq_context, pd.context.event_fd()))
    });
    created("ibv_create_srq", &*pd, result)
}

pub extern "C" fn create_srq_ex<D: Driver>(
    context: ContextArg<D>,
    init: &mut FromC<ibv_srq_init_attr_ex>,
) -> Option<OffsetArc<Srq<D>>> {
    let mut create = || {
        // A basic SRQ has no use for a CQ or an XRC domain, and hardware ignores them too.
        let known = IBV_SRQ_INIT_ATTR_TYPE
            | IBV_SRQ_INIT_ATTR_PD
            | IBV_SRQ_INIT_ATTR_CQ
            | IBV_SRQ_INIT_ATTR_XRCD;
        check_offered(init.comp_mask, known, "comp_mask")?;
        let basic = init.comp_mask & IBV_SRQ_INIT_ATTR_TYPE == 0 || init.srq_type == IBV_SRQT_BASIC;
        require!(basic, EOPNOTSUPP, "this device has only IBV_SRQT_BASIC");
        require!(
            init.comp_mask & IBV_SRQ_INIT_ATTR_PD != 0,
            EINVAL,
            "comp_mask lacks IBV_SRQ_INIT_ATTR_PD"
        );
        let (pd, srq_context) = (init.pd().object(&context, "pd")?, init.srq_context);
        Srq::create(&pd, init.attr_mut(), srq_context, context.event_fd())
    };
    created("ibv_create_srq_ex", &**context, create())
}

pub extern "C" fn modify_srq<D: Driver>(
    srq: &Srq<D>,
    attr: Option<&mut ibv_srq_attr>,
    mask: u32,
) -> c_int {
    status(
        "ibv_modify_srq",
        srq,
        given(attr, "srq_attr").and_then(|attr| srq.modify(attr, mask)),
    )
}

pub extern "C" fn query_srq<D: Driver>(
    srq: &Srq<D>,
    attr: OutputArg<{ size_of::<ibv_srq_attr>() }>,
) -> c_int {
    status(
        "ibv_query_srq",
        srq,
        srq.query().and_then(|found| attr.fill(&found)),
    )
}

pub extern "C" fn destroy_srq<D: Driver>(srq: Owned<Srq<D>>) -> c_int {
    destroyed("ibv_destroy_srq", srq, |srq| srq.destroy())
}
