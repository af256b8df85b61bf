//! Queries of the device, and its asynchronous events.

use std::ffi::c_int;

use super::foreign::{ContextArg, FromC, OutputArg};
use super::{given, status};
use crate::abi::sys::*;
use crate::abi::verbs::PORT_ACTIVE_SPEED_EX;
use crate::control::query;
use crate::driver::Driver;
use crate::flags::check_known;

#[allow(unsafe_code)]
pub unsafe extern "C" fn query_device_ex<D: Driver>(
    context: ContextArg<D>,
    input: Option<&ibv_query_device_ex_input>,
    attr: OutputArg<{ size_of::<ibv_device_attr>() }>,
    size: usize,
) -> c_int {
    let query = || {
        let comp_mask = input.map_or(0, |input| input.comp_mask);
        check_known(comp_mask, 0, "comp_mask")?;
        require!(
            size >= size_of::<ibv_device_attr>(),
            EINVAL,
            "{size} bytes cannot hold an ibv_device_attr"
        );
        // SAFETY: the size came with the structure.
        unsafe { attr.fill_range(0, size, &context.query_device()?) }
    };
    status("ibv_query_device", &**context, query())
}

#[allow(unsafe_code)]
pub extern "C" fn query_port<D: Driver>(
    context: ContextArg<D>,
    port: u8,
    attr: OutputArg<PORT_ACTIVE_SPEED_EX>,
) -> c_int {
    let result = context
        .query_port(port)
        .and_then(|(found, active_speed_ex)| {
            attr.fill(&found)?;
            let room = if context.library.has_active_speed_ex() {
                size_of::<u32>()
            } else {
                0
            };
            // SAFETY: a libibverbs that has the field passes a structure with room for it.
            unsafe { attr.fill_range(PORT_ACTIVE_SPEED_EX, room, &active_speed_ex) }
        });
    status("ibv_query_port", &**context, result)
}

pub extern "C" fn query_rt_values<D: Driver>(
    context: ContextArg<D>,
    values: Option<&mut ibv_values_ex>,
) -> c_int {
    status(
        "ibv_query_rt_values_ex",
        &**context,
        given(values, "values").and_then(query::query_rt_values),
    )
}

pub extern "C" fn async_event<D: Driver>(
    _context: ContextArg<D>,
    event: &mut FromC<ibv_async_event>,
) {
    event.hide_repeated_last_wqe::<D>();
    if let Some(qp) = event.failed_qp::<D>() {
        qp.saw_failure();
    }
    if let Some(cq) = event.overflowed_cq::<D>() {
        cq.saw_overflow();
    }
}
