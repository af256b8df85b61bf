//! Protection, thread and parent domains.

use std::ffi::c_int;

use triomphe::OffsetArc;

use super::foreign::{ContextArg, FromC, Owned};
use super::{created, destroyed, given};
use crate::abi::sys::{ibv_parent_domain_init_attr, ibv_td_init_attr};
use crate::control::pd::{Pd, Td};
use crate::driver::Driver;
use crate::ring::Sharing;

pub extern "C" fn alloc_pd<D: Driver>(context: ContextArg<D>) -> Option<OffsetArc<Pd<D>>> {
    created("ibv_alloc_pd", &**context, Pd::alloc(&context))
}

pub extern "C" fn dealloc_pd<D: Driver>(pd: Owned<Pd<D>>) -> c_int {
    destroyed("ibv_dealloc_pd", pd, Pd::dealloc)
}

pub extern "C" fn import_pd<D: Driver>(
    context: ContextArg<D>,
    handle: u32,
) -> Option<OffsetArc<Pd<D>>> {
    created("ibv_import_pd", &**context, Pd::import(&context, handle))
}

pub extern "C" fn unimport_pd<D: Driver>(pd: Owned<Pd<D>>) {
    destroyed("ibv_unimport_pd", pd, |_| Ok(()));
}

pub extern "C" fn alloc_td<D: Driver>(
    context: ContextArg<D>,
    attr: Option<&ibv_td_init_attr>,
) -> Option<OffsetArc<Td>> {
    // SAFETY: that promise is what a thread domain stands for.
    #[allow(unsafe_code)]
    let sharing = unsafe { Sharing::one_thread_at_a_time() };
    let result =
        given(attr, "init_attr").and_then(|attr| Td::alloc(&context, attr.comp_mask, sharing));
    created("ibv_alloc_td", &**context, result)
}

#[expect(
    clippy::extra_unused_type_parameters,
    reason = "the table names every op with its driver"
)]
pub extern "C" fn dealloc_td<D>(td: Owned<Td>) -> c_int {
    destroyed("ibv_dealloc_td", td, Td::dealloc)
}

pub extern "C" fn alloc_parent_domain<D: Driver>(
    context: ContextArg<D>,
    attr: Option<&FromC<ibv_parent_domain_init_attr>>,
) -> Option<OffsetArc<Pd<D>>> {
    let result = given(attr, "attr").and_then(|attr| {
        Pd::alloc_parent(
            attr.pd().object(&context, "pd")?,
            attr.td().optional_object(&context, "td")?,
            attr.comp_mask,
        )
    });
    created("ibv_alloc_parent_domain", &**context, result)
}
