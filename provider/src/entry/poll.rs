//! `ibv_poll_cq` and the extended poll calls.
//!
//! An idle CQ is the commonest case by far. It is answered by a function of its own, which needs
//! no lock and no stack frame.

use std::ffi::c_int;
use std::hint::black_box;
use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::Ordering::Relaxed;

use super::foreign::{ListArg, put};
use crate::abi::sys::{ibv_cq_ex, ibv_poll_cq_attr};
use crate::abi::verbs::Completion;
use crate::control::cq::Cq;
use crate::control::poll::Step;
use crate::driver::Driver;
use crate::error::Result;

pub extern "C" fn poll_cq<D: Driver>(
    cq: &Cq<D>,
    limit: c_int,
    out: ListArg<MaybeUninit<Completion>>,
) -> c_int {
    if cq.is_idle() {
        0
    } else {
        poll_busy_cq(cq, limit, out)
    }
}

#[inline(never)]
extern "C" fn poll_busy_cq<D: Driver>(
    cq: &Cq<D>,
    limit: c_int,
    out: ListArg<MaybeUninit<Completion>>,
) -> c_int {
    match out
        .get_mut(limit.max(0) as usize, "wc")
        .and_then(|out| cq.poll(out))
    {
        Ok(count) => count as c_int,
        Err(error) => -error.report("ibv_poll_cq", cq),
    }
}

extern "C" fn start_poll<D: Driver>(cq: &Cq<D>, attr: Option<&ibv_poll_cq_attr>) -> c_int {
    let comp_mask = attr.map_or(0, |attr| attr.comp_mask);
    if comp_mask == 0 && cq.is_idle() {
        libc::ENOENT
    } else {
        start_busy_poll(cq, comp_mask)
    }
}

#[inline(never)]
extern "C" fn start_busy_poll<D: Driver>(cq: &Cq<D>, comp_mask: u32) -> c_int {
    let start = || {
        require!(
            comp_mask == 0,
            EINVAL,
            "comp_mask has unknown bits {comp_mask:#x}"
        );
        cq.start_poll()
    };
    found("ibv_start_poll", cq, start())
}

extern "C" fn next_poll<D: Driver>(cq: &Cq<D>) -> c_int {
    match cq.next_poll() {
        Some(result) => found("ibv_next_poll", cq, result),
        None => no_batch(cq),
    }
}

extern "C" fn end_poll<D: Driver>(cq: &Cq<D>) {
    cq.end_poll();
}

#[inline(always)]
fn found<D: Driver>(verb: &str, cq: &Cq<D>, result: Result<Step>) -> c_int {
    match result {
        Ok(Step::Found) => 0,
        Ok(Step::FoundNotable) => annotate(cq),
        Ok(Step::Empty) => libc::ENOENT,
        Err(error) => error.report(verb, cq),
    }
}

#[cold]
#[inline(never)]
extern "C" fn annotate<D: Driver>(cq: &Cq<D>) -> c_int {
    cq.annotate();
    // Opaque, so that the caller jumps here instead of calling and returning a zero of its own.
    black_box(0)
}

#[cold]
#[inline(never)]
extern "C" fn no_batch<D: Driver>(cq: &Cq<D>) -> c_int {
    error!(EINVAL, "this thread has no batch open: call ibv_start_poll").report("ibv_next_poll", cq)
}

extern "C" fn read_field<D: Driver, const OFFSET: usize>(cq: &Cq<D>) -> u32 {
    cq.current.field::<OFFSET>()
}

extern "C" fn read_device_time<D: Driver>(cq: &Cq<D>) -> u64 {
    cq.current.device_time.load(Relaxed)
}

extern "C" fn read_wall_time<D: Driver>(cq: &Cq<D>) -> u64 {
    cq.current.wall_time.load(Relaxed)
}

/// The answer for what neither driver has: LIDs, service levels, VLANs, flow tags.
extern "C" fn read_zero() -> u64 {
    0
}

/// Every call is filled in, whichever fields the program asked for, so that none is a null jump.
pub fn extended_calls<D: Driver>() -> ibv_cq_ex {
    let mut cq = ibv_cq_ex::default();
    macro_rules! set {
        ($slot:ident = $function:expr) => {
            put(
                &mut cq,
                offset_of!(ibv_cq_ex, $slot),
                $function as *const (),
            )
        };
    }
    macro_rules! fields {
        ($($slot:ident: $field:ident),*) => { $(set!($slot = read_field::<D, { offset_of!(Completion, $field) }>);)* };
    }
    set!(start_poll = start_poll::<D>);
    set!(next_poll = next_poll::<D>);
    set!(end_poll = end_poll::<D>);
    fields!(read_opcode: opcode, read_vendor_err: vendor_err, read_byte_len: byte_len, read_imm_data: imm_data);
    fields!(read_qp_num: qp_num, read_src_qp: src_qp, read_wc_flags: wc_flags);
    set!(read_completion_ts = read_device_time::<D>);
    set!(read_completion_wallclock_ns = read_wall_time::<D>);
    set!(read_slid = read_zero);
    set!(read_sl = read_zero);
    set!(read_dlid_path_bits = read_zero);
    set!(read_cvlan = read_zero);
    set!(read_flow_tag = read_zero);
    set!(read_tm_info = read_zero);
    cq
}
