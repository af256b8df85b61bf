//! Lets the responder acknowledge the last message before its QP is stopped.
//!
//! `do_complete` in `rxe_resp.c` posts a receive's CQE first, and then sends the ACK unless the QP
//! is in ERR by that time. A program that disconnects as soon as it has the message can get in
//! between, and its peer then resends for ever. Nothing tells when the ACK has left, so we wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::time::ClockId;

use crate::kernel;

const PAUSE: Duration = Duration::from_millis(2);
/// A process that stops many QPs pauses this often in a row, and from then on once in an interval.
const PAUSES_IN_A_ROW: u64 = 16;
const INTERVAL_NS: u64 = 10 * PAUSE.as_nanos() as u64;

pub fn wait() {
    static CHARGED_UNTIL: AtomicU64 = AtomicU64::new(0);
    let now = kernel::now(ClockId::CLOCK_MONOTONIC);
    let charge = |until: u64| {
        (until < now + PAUSES_IN_A_ROW * INTERVAL_NS).then(|| until.max(now) + INTERVAL_NS)
    };
    match CHARGED_UNTIL.try_update(Relaxed, Relaxed, charge) {
        Ok(_) => kernel::sleep(PAUSE),
        // Most often it is the responder's own processor that the woken program has taken.
        Err(_) => std::thread::yield_now(),
    }
}
