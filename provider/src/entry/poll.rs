//! `ibv_poll_cq` and the extended poll calls.
//!
//! An idle CQ is the commonest case by far. It is answered by a function of its own, which needs
//! no lock and no stack frame.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::Ordering::Relaxed;

use super::foreign::{ListArg, put};
use crate::abi::sys::{ibv_cq_ex, ibv_poll_cq_attr};
use crate::abi::verbs::Completion;
use crate::control::cq::Cq;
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
    found("ibv_next_poll", cq, cq.next_poll())
}

extern "C" fn end_poll<D: Driver>(cq: &Cq<D>) {
    cq.end_poll();
}

#[inline(always)]
fn found<D: Driver>(verb: &str, cq: &Cq<D>, result: Result<bool>) -> c_int {
    match result {
        Ok(true) => 0,
        Ok(false) => libc::ENOENT,
        Err(error) => error.report(verb, cq),
    }
}

/// The answer for what neither driver has: vendor errors, LIDs, service levels, VLANs, flow tags.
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
    macro_rules! readers {
        ($($slot:ident: $field:ident as $integer:ty),*) => {$({
            extern "C" fn read<D: Driver>(cq: &Cq<D>) -> $integer {
                cq.current.$field.load(Relaxed)
            }
            set!($slot = read::<D>);
        })*};
    }
    set!(start_poll = start_poll::<D>);
    set!(next_poll = next_poll::<D>);
    set!(end_poll = end_poll::<D>);
    readers!(
        read_opcode: opcode as u32, read_byte_len: byte_len as u32, read_imm_data: imm_data as u32,
        read_qp_num: qp_num as u32, read_src_qp: src_qp as u32, read_wc_flags: wc_flags as u32,
        read_completion_ts: device_time as u64, read_completion_wallclock_ns: wall_time as u64
    );
    set!(read_vendor_err = read_zero);
    set!(read_slid = read_zero);
    set!(read_sl = read_zero);
    set!(read_dlid_path_bits = read_zero);
    set!(read_cvlan = read_zero);
    set!(read_flow_tag = read_zero);
    set!(read_tm_info = read_zero);
    cq
}
