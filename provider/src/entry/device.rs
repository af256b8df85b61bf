//! Queries of the device, and its asynchronous events.

use std::ffi::c_int;

use super::foreign::{ContextArg, OutputArg, failed_qp, overflowed_cq};
use super::{given, status};
use crate::abi::sys::*;
use crate::abi::verbs::PORT_ACTIVE_SPEED_EX;
use crate::control::query;
use crate::driver::Driver;
use crate::flags::check_known;

pub extern "C" fn query_device_ex<D: Driver>(
    context: ContextArg<D>,
    input: Option<&ibv_query_device_ex_input>,
    attr: OutputArg,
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
        attr.fill(0, size, &context.query_device()?)
    };
    status("ibv_query_device", &**context, query())
}

pub extern "C" fn query_port<D: Driver>(
    context: ContextArg<D>,
    port: u8,
    attr: OutputArg,
) -> c_int {
    let result = context
        .query_port(port)
        .and_then(|(found, active_speed_ex)| {
            attr.fill(0, PORT_ACTIVE_SPEED_EX, &found)?;
            let room = if context.library.has_active_speed_ex() {
                size_of::<u32>()
            } else {
                0
            };
            attr.fill(PORT_ACTIVE_SPEED_EX, room, &active_speed_ex)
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

pub extern "C" fn async_event<D: Driver>(context: ContextArg<D>, event: &ibv_async_event) {
    trace!(
        "ibv_get_async_event: {}: event type {}",
        **context, event.event_type
    );
    if let Some(qp) = failed_qp::<D>(event) {
        qp.saw_fatal_event();
    }
    if let Some(cq) = overflowed_cq::<D>(event) {
        cq.saw_overflow();
    }
}
