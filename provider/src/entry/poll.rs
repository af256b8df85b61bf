//! `ibv_poll_cq` and the extended poll calls.
//!
//! Each call starts in a small function that serves the common cases, with little or no stack
//! frame, and jumps to another for the rest. Those return through `black_box`, or the compiler
//! would call them and return the value itself.

use std::ffi::c_int;
use std::hint::black_box;
use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::Ordering::Relaxed;

use super::foreign::{ListArg, put};
use super::given;
use crate::abi::sys::{ibv_cq_ex, ibv_poll_cq_attr};
use crate::abi::verbs::Completion;
use crate::control::cq::Cq;
use crate::control::cursor::Step;
use crate::control::poll::Taken;
use crate::driver::{CompletionRing, Driver};
use crate::error::Result;
use crate::flags::check_known;
use crate::placement::keep_on_one_page;

type Output = ListArg<MaybeUninit<Completion>>;

pub extern "C" fn poll_cq<D: Driver>(cq: &Cq<D>, limit: c_int, out: Output) -> c_int {
    keep_on_one_page::<9>();
    if cq.needs_attention() {
        poll_slowly(cq, limit, out)
    } else if cq.is_empty() {
        0
    } else if limit == 1 && D::Completions::TAKES_WITHOUT_CALLS {
        poll_quickly(cq, 1, out)
    } else {
        poll_many(cq, limit, out)
    }
}

#[inline(never)]
extern "C" fn poll_many<D: Driver>(cq: &Cq<D>, limit: c_int, out: Output) -> c_int {
    keep_on_one_page::<10>();
    poll_quickly(cq, limit, out)
}

/// Compiled twice: for a limit of one it needs no loop.
#[inline(always)]
fn poll_quickly<D: Driver>(cq: &Cq<D>, limit: c_int, mut out: Output) -> c_int {
    if limit > 0
        && let Some(places) = out.get_mut(limit as usize)
        && let Some(taken) = cq.try_poll(places)
    {
        return counted(cq, taken);
    }
    poll_slowly(cq, limit, out)
}

#[inline(never)]
extern "C" fn poll_slowly<D: Driver>(cq: &Cq<D>, limit: c_int, mut out: Output) -> c_int {
    let places = match limit {
        ..=0 => Ok(&mut [][..]),
        _ => given(out.get_mut(limit as usize), "wc"),
    };
    counted(cq, places.and_then(|places| cq.poll(places)))
}

#[inline(always)]
fn counted<D: Driver>(cq: &Cq<D>, taken: Result<Taken<'_>>) -> c_int {
    match taken {
        Ok(Taken {
            completions,
            has_failures: false,
        }) => completions.len() as c_int,
        Ok(Taken { completions, .. }) => count_with_failures(cq, completions),
        Err(error) => -error.report("ibv_poll_cq", cq),
    }
}

#[cold]
#[inline(never)]
#[expect(
    improper_ctypes_definitions,
    reason = "only Rust calls it, and a jump needs the caller's ABI"
)]
extern "C" fn count_with_failures<D: Driver>(cq: &Cq<D>, completions: &mut [Completion]) -> c_int {
    cq.note_failures(completions);
    black_box(completions.len() as c_int)
}

extern "C" fn start_poll<D: Driver>(cq: &Cq<D>, attr: Option<&ibv_poll_cq_attr>) -> c_int {
    keep_on_one_page::<7>();
    let comp_mask = attr.map_or(0, |attr| attr.comp_mask);
    if comp_mask == 0 && !cq.needs_attention() && cq.is_empty() {
        libc::ENOENT
    } else {
        start_busy_poll(cq, comp_mask)
    }
}

#[inline(never)]
extern "C" fn start_busy_poll<D: Driver>(cq: &Cq<D>, comp_mask: u32) -> c_int {
    keep_on_one_page::<10>();
    let start = || {
        check_known(comp_mask, 0, "comp_mask")?;
        cq.start_poll()
    };
    found("ibv_start_poll", cq, start())
}

extern "C" fn next_poll<D: Driver>(cq: &Cq<D>) -> c_int {
    keep_on_one_page::<9>();
    match cq.try_next_poll() {
        Some(step) => found("ibv_next_poll", cq, Ok(step)),
        None => next_poll_slowly(cq),
    }
}

#[inline(never)]
extern "C" fn next_poll_slowly<D: Driver>(cq: &Cq<D>) -> c_int {
    found("ibv_next_poll", cq, cq.next_poll())
}

extern "C" fn end_poll<D: Driver>(cq: &Cq<D>) {
    keep_on_one_page::<8>();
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
    black_box(0)
}

extern "C" fn read_field<D: Driver, const OFFSET: usize>(cq: &Cq<D>) -> u32 {
    cq.field::<OFFSET>()
}

extern "C" fn read_device_time<D: Driver>(cq: &Cq<D>) -> u64 {
    cq.cursor.device_time.load(Relaxed)
}

extern "C" fn read_wall_time<D: Driver>(cq: &Cq<D>) -> u64 {
    cq.cursor.wall_time.load(Relaxed)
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
