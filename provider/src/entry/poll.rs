//! `ibv_poll_cq` and the extended poll calls.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::Ordering::Relaxed;

use super::foreign::{ListArg, put};
use super::given;
use crate::abi::sys::{ibv_cq_ex, ibv_poll_cq_attr};
use crate::abi::verbs::Completion;
use crate::control::cq::Cq;
use crate::driver::Driver;
use crate::error::Result;
use crate::flags::check_known;
use crate::queues::Polled;

type Output = ListArg<MaybeUninit<Completion>>;

#[allow(unsafe_code)]
pub unsafe extern "C" fn poll_cq<D: Driver>(cq: &Cq<D>, limit: c_int, out: Output) -> c_int {
    match cq.completions.is_idle() {
        true => 0,
        // SAFETY: the arguments are passed on together.
        false => unsafe { poll_busy_cq(cq, limit, out) },
    }
}

/// Apart from `poll_cq`, so that an empty poll saves no registers.
#[inline(never)]
#[allow(unsafe_code)]
unsafe extern "C" fn poll_busy_cq<D: Driver>(cq: &Cq<D>, limit: c_int, mut out: Output) -> c_int {
    let places = match limit {
        ..=0 => Ok(&mut [][..]),
        // SAFETY: the limit came with the array.
        _ => given(unsafe { out.get_mut(limit as usize) }, "wc"),
    };
    cq.log_if_overflowed();
    match places.and_then(|places| cq.completions.poll(places)) {
        Ok(count) => count as c_int,
        Err(error) => -error.report("ibv_poll_cq", cq),
    }
}

extern "C" fn start_poll<D: Driver>(cq: &Cq<D>, attr: Option<&ibv_poll_cq_attr>) -> c_int {
    let comp_mask = attr.map_or(0, |attr| attr.comp_mask);
    match comp_mask == 0 && cq.completions.is_idle() {
        true => libc::ENOENT,
        false => start_busy_poll(cq, comp_mask),
    }
}

/// As for `poll_busy_cq`.
#[inline(never)]
extern "C" fn start_busy_poll<D: Driver>(cq: &Cq<D>, comp_mask: u32) -> c_int {
    cq.log_if_overflowed();
    let started = check_known(comp_mask, 0, "comp_mask").and_then(|()| cq.completions.start_poll());
    found("ibv_start_poll", cq, started)
}

extern "C" fn next_poll<D: Driver>(cq: &Cq<D>) -> c_int {
    found("ibv_next_poll", cq, cq.completions.next_poll())
}

extern "C" fn end_poll<D: Driver>(cq: &Cq<D>) {
    cq.completions.end_poll();
}

fn found<D: Driver>(verb: &str, cq: &Cq<D>, result: Result<Option<Polled>>) -> c_int {
    match result {
        Ok(Some(Polled { wr_id, status })) => {
            cq.public.set_current(wr_id, status);
            0
        }
        Ok(None) => libc::ENOENT,
        Err(error) => error.report(verb, cq),
    }
}

extern "C" fn read_device_time<D: Driver>(cq: &Cq<D>) -> u64 {
    cq.completions.current.device_time.load(Relaxed)
}

extern "C" fn read_wall_time<D: Driver>(cq: &Cq<D>) -> u64 {
    cq.completions.current.wall_time.load(Relaxed)
}

/// The answer for what no driver has: LIDs, VLANs, flow tags.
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
        ($type:ty; $($slot:ident: $field:ident),*) => {$({
            extern "C" fn read<D: Driver>(cq: &Cq<D>) -> $type {
                cq.completions.current.field::<{ offset_of!(Completion, $field) }, _>()
            }
            set!($slot = read::<D>);
        })*};
    }
    set!(start_poll = start_poll::<D>);
    set!(next_poll = next_poll::<D>);
    set!(end_poll = end_poll::<D>);
    readers!(u32; read_opcode: opcode, read_vendor_err: vendor_err, read_byte_len: byte_len, read_imm_data: imm_data);
    readers!(u32; read_qp_num: qp_num, read_src_qp: src_qp, read_wc_flags: wc_flags);
    readers!(u8; read_sl: sl);
    set!(read_completion_ts = read_device_time::<D>);
    set!(read_completion_wallclock_ns = read_wall_time::<D>);
    set!(read_slid = read_zero);
    set!(read_dlid_path_bits = read_zero);
    set!(read_cvlan = read_zero);
    set!(read_flow_tag = read_zero);
    set!(read_tm_info = read_zero);
    cq
}
