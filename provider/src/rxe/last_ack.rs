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
const PAUSES_IN_A_ROW: u64 = 16;
const INTERVAL_NS: u64 = 10 * PAUSE.as_nanos() as u64;

/// Allows so many pauses in a row, and from then on one in an interval.
struct Budget {
    charged_until: AtomicU64,
}

impl Budget {
    const fn new() -> Self {
        Self {
            charged_until: AtomicU64::new(0),
        }
    }

    /// False if the budget is spent.
    fn pause(&self) -> bool {
        let now = kernel::now(ClockId::CLOCK_MONOTONIC);
        let charge = |until: u64| {
            (until < now + PAUSES_IN_A_ROW * INTERVAL_NS).then(|| until.max(now) + INTERVAL_NS)
        };
        let allowed = (self.charged_until.try_update(Relaxed, Relaxed, charge)).is_ok();
        if allowed {
            kernel::sleep(PAUSE);
        }
        allowed
    }
}

pub fn wait() {
    // Two budgets, so that a busy machine cannot use up the first pauses of later QPs.
    static FIRST: Budget = Budget::new();
    static FURTHER: Budget = Budget::new();
    if !FIRST.pause() {
        // Most often it is the responder's own processor that the woken program has taken.
        return std::thread::yield_now();
    }
    // The responder may be kept from its processor, by other tasks or by a virtual machine's host.
    // It does not sleep before the ACK, so it is among the runnable tasks until then.
    for _ in 0..PAUSES_IN_A_ROW {
        if !(kernel::runnable_tasks().is_some_and(|tasks| tasks > 1) && FURTHER.pause()) {
            break;
        }
    }
}
