//! Polling and arming.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferroce_events::{Completed, Event, Id};

use super::{InContext, id, inside, plain};
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::{kernel, observe};

/// Called before a poll makes room.
///
/// # Safety
///
/// The CQ is alive.
pub unsafe fn tell_if_full(cq: *mut ibv_cq) {
    // SAFETY: the caller's promise.
    if observe::checks() && unsafe { (plain(cq).cq_is_full)(cq) } {
        observe::tell(Event::Full {
            cq: id(cq),
            // SAFETY: its context is open.
            async_event_waits: kernel::is_readable(unsafe { (*cq.context()).async_fd }),
        });
    }
}

/// The second in which a CQ was last told to be empty. CQs that share a place take turns by chance.
fn last_told(cq: Id) -> &'static AtomicU64 {
    static SECONDS: [AtomicU64; 1021] = [const { AtomicU64::new(u64::MAX) }; _];
    &SECONDS[cq as usize % SECONDS.len()]
}

fn found_empty(cq: Id) {
    if observe::checks() {
        let second = kernel::coarse_now() >> 30;
        if last_told(cq).load(Relaxed) != second {
            last_told(cq).store(second, Relaxed);
            observe::tell(Event::Empty { cq });
        }
    }
}

unsafe fn found(cq: *mut ibv_cq, completions: &[Completion]) {
    // SAFETY: the CQ is being polled.
    let context = id(unsafe { cq.context() });
    observe::record(|recorder| {
        for completion in completions {
            recorder.completed(Completed {
                cq: id(cq),
                qp: recorder.qp_by_number(context, completion.qp_num),
                wr_id: completion.wr_id,
                status: completion.status,
                is_receive: completion.opcode & IBV_WC_RECV != 0,
                byte_len: completion.byte_len,
            });
        }
    });
}

in_front! {
    fn poll_cq(cq: *mut ibv_cq, limit: c_int, out: *mut Completion) -> c_int where cq |verb| {
        let count = inside(id(cq), || {
            tell_if_full(cq);
            verb()
        });
        match count {
            1.. => found(cq, std::slice::from_raw_parts(out, count as usize)),
            0 if limit > 0 => found_empty(id(cq)),
            _ => {}
        }
        count
    }

    fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int where cq |verb| {
        // Told first, since another thread may get the event at once.
        let (was_empty, solicited_only) = ((plain(cq).cq_is_empty)(cq), solicited_only != 0);
        observe::tell(Event::Armed { cq: id(cq), solicited_only, was_empty });
        if !was_empty {
            last_told(id(cq)).store(u64::MAX, Relaxed);
        }
        verb()
    }
}

pub fn replace_calls(cq: &mut ibv_cq_ex) {
    cq.start_poll = Some(start_poll);
    cq.next_poll = Some(next_poll);
    cq.end_poll = Some(end_poll);
}

/// Ends a call that may have made a completion the current one.
unsafe fn stepped(cq: *mut ibv_cq_ex, errno: Option<c_int>) -> c_int {
    if errno == Some(0) {
        // SAFETY: this thread has a batch open, so it may read the current completion.
        unsafe {
            let calls = &plain(cq).cq_calls;
            let read = |call: Option<unsafe extern "C" fn(_) -> u32>| call.map_or(0, |it| it(cq));
            let completion = Completion {
                wr_id: (*cq).wr_id,
                status: (*cq).status,
                opcode: read(calls.read_opcode),
                byte_len: read(calls.read_byte_len),
                qp_num: read(calls.read_qp_num),
                ..Default::default()
            };
            found(cq.cast(), &[completion]);
        }
    }
    errno.unwrap_or(libc::EOPNOTSUPP)
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    observe::enter(id(cq));
    // SAFETY: the arguments are C's.
    let errno = unsafe {
        tell_if_full(cq.cast());
        stepped(cq, plain(cq).cq_calls.start_poll.map(|call| call(cq, attr)))
    };
    if errno != 0 {
        observe::leave(id(cq));
    }
    if errno == libc::ENOENT {
        found_empty(id(cq));
    }
    errno
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the argument is C's.
    unsafe { stepped(cq, plain(cq).cq_calls.next_poll.map(|call| call(cq))) }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the argument is C's.
    unsafe { plain(cq).cq_calls.end_poll.map(|call| call(cq)) };
    observe::leave(id(cq));
}
