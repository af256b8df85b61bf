//! Flushes requests that were posted to a failed QP, which the kernel would never complete.
//!
//! The kernel flushes a QP's queues as it fails, and the program need not know that it has. So a
//! request put into an *empty* queue may stay there. Asking the kernel at each such post would cost
//! a system call. Instead the QP is listed on its CQ, which checks it after some polls or some time,
//! or at once if the program sleeps on completion events.
//!
//! A request put behind others is flushed with them, or just misses that flush. The first error
//! completion that is polled then brings a check, and from then on so does every post to the QP.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use triomphe::Arc;

use super::members::Side;
use super::qp::Qp;
use crate::driver::{Driver, DriverQp};
use crate::error::Result;
use crate::kernel;
use crate::log::{self, Level};
use crate::ring::locked;
use crate::ring::order::after_publishing;

const POLLS_BEFORE_CHECK: u32 = 768;
const NANOSECONDS_BEFORE_CHECK: u64 = 100_000_000;
/// A poll that leaves entries behind is soon followed by another, so not each reads the clock.
const BUSY_POLLS_PER_CLOCK_READING: u32 = 3;
const UNLISTED: u32 = u32::MAX;

/// There was a sign that the QP has failed.
const FAILURE_SEEN: u8 = 1;
const IS_LOGGED: u8 = 2;

/// A QP's part in this.
pub struct FlushState {
    /// `FAILURE_SEEN` and `IS_LOGGED`, which a post tests at once.
    flags: AtomicU8,
    /// Where it stands in the lists of its send CQ and of its receive CQ.
    positions: [AtomicU32; 2],
}

impl FlushState {
    pub fn new() -> Self {
        Self {
            flags: (IS_LOGGED * u8::from(log::enabled(Level::Error))).into(),
            positions: [UNLISTED.into(), UNLISTED.into()],
        }
    }

    fn failure_seen(&self) -> bool {
        self.flags.load(Relaxed) & FAILURE_SEEN != 0
    }

    /// Returns what it was before.
    pub fn set_failure_seen(&self, seen: bool) -> bool {
        let before = match seen {
            true => self.flags.fetch_or(FAILURE_SEEN, SeqCst),
            false => self.flags.fetch_and(!FAILURE_SEEN, SeqCst),
        };
        before & FAILURE_SEEN != 0
    }
}

type List<D> = Vec<(Arc<Qp<D>>, Side)>;

/// A CQ's part: the queues that are to be checked, and when.
pub struct LateFlushes<D: Driver> {
    /// Zero when the list is empty.
    polls_left: AtomicU32,
    /// On the coarse clock.
    deadline: AtomicU64,
    /// The CQ has been armed, now or before. Clearing this at an event would race with arming.
    sleeps: AtomicBool,
    list: Mutex<List<D>>,
}

impl<D: Driver> LateFlushes<D> {
    pub fn new() -> Self {
        Self {
            polls_left: 0.into(),
            deadline: 0.into(),
            sleeps: false.into(),
            list: Mutex::default(),
        }
    }

    /// Makes room for this many queues in all.
    pub fn reserve(&self, queues: usize) -> Result<()> {
        let mut list = locked(&self.list);
        let missing = queues.saturating_sub(list.len());
        Ok(list.try_reserve(missing)?)
    }

    pub fn any_listed(&self) -> bool {
        self.polls_left.load(Relaxed) != 0
    }

    fn start_countdown(&self) {
        let deadline = kernel::coarse_now() + NANOSECONDS_BEFORE_CHECK;
        self.deadline.store(deadline, Relaxed);
        self.polls_left.store(POLLS_BEFORE_CHECK, Relaxed);
    }

    /// `drained` says that the poll left the CQ empty.
    #[inline]
    pub fn after_poll(&self, drained: bool) {
        let left = self.polls_left.load(Relaxed);
        if left == 0 {
            return;
        }
        let reads_clock = drained || left.is_multiple_of(BUSY_POLLS_PER_CLOCK_READING);
        if left == 1
            || drained && self.sleeps.load(Relaxed)
            || reads_clock && kernel::coarse_now() >= self.deadline.load(Relaxed)
        {
            self.check_all();
        } else {
            // Threads may lose each other's counts, which only delays the check a little.
            self.polls_left.store(left - 1, Relaxed);
        }
    }

    pub fn before_sleeping(&self) {
        self.sleeps.store(true, Relaxed);
        if after_publishing(|| self.any_listed()) {
            self.check_all();
        }
    }

    #[cold]
    fn check_all(&self) {
        let mut list = locked(&self.list);
        // Counted first, since a check that fails lists its QP again.
        for position in (0..list.len()).rev() {
            if let Some((qp, side)) = unlist(&mut list, position) {
                drop(list);
                qp.flush_if_failed(side);
                drop(qp);
                list = locked(&self.list);
            }
        }
        match list.is_empty() {
            true => self.polls_left.store(0, Relaxed),
            false => self.start_countdown(),
        }
    }
}

fn unlist<D: Driver>(list: &mut List<D>, position: usize) -> Option<(Arc<Qp<D>>, Side)> {
    let (qp, side) = (position < list.len()).then(|| list.swap_remove(position))?;
    if let Some((moved, moved_side)) = list.get(position) {
        moved.position(*moved_side).store(position as u32, Relaxed);
    }
    qp.position(side).store(UNLISTED, SeqCst);
    Some((qp, side))
}

impl<D: Driver> Qp<D> {
    fn position(&self, side: Side) -> &AtomicU32 {
        &self.flush_state.positions[side as usize]
    }

    fn list_for_flush_check(&self, side: Side) {
        let cq = self.cq(side);
        let Some(this) = cq.members.find(self.qp_num) else {
            return;
        };
        let mut list = locked(&cq.late_flushes.list);
        if this.position(side).load(Relaxed) == UNLISTED {
            this.position(side).store(list.len() as u32, Relaxed);
            list.push((this, side));
        }
        if !cq.late_flushes.any_listed() {
            cq.late_flushes.start_countdown();
        }
    }

    pub(super) fn cancel_flush_check(&self, side: Side) {
        let mut list = locked(&self.cq(side).late_flushes.list);
        unlist(&mut list, self.position(side).load(Relaxed) as usize);
    }

    /// Flushes both queues at once: the program may be waiting on the QP's other CQ.
    pub(super) fn saw_failure(&self) {
        if !self.flush_state.set_failure_seen(true) {
            self.flush_if_failed(Side::Receive);
        }
    }

    /// Called after each post, with no queue locked.
    pub fn after_post(&self, side: Side, may_need_flush: bool) {
        if may_need_flush | (self.flush_state.flags.load(Relaxed) != 0) {
            self.follow_up(side, may_need_flush);
        }
    }

    #[inline(never)]
    fn follow_up(&self, side: Side, may_need_flush: bool) {
        if log::enabled(Level::Error) {
            self.report_stall();
        }
        if !may_need_flush && !self.flush_state.failure_seen() {
            return;
        }
        let sleeps = &self.cq(side).late_flushes.sleeps;
        let urgent = || self.flush_state.failure_seen() || sleeps.load(Relaxed);
        if !urgent() && after_publishing(|| self.position(side).load(Relaxed)) == UNLISTED {
            self.list_for_flush_check(side);
        }
        // Asked again, since the CQ may have been armed just before the QP was listed.
        if after_publishing(urgent) {
            self.flush_if_failed(side);
        }
    }

    #[cold]
    pub(super) fn flush_if_failed(&self, side: Side) {
        let destroyed = locked(&self.control);
        if *destroyed {
            return;
        }
        let seen = self.flush_state.failure_seen();
        match self.driver.flush_if_failed(seen) {
            Ok(failed) if failed != seen => _ = self.flush_state.set_failure_seen(failed),
            Ok(false) if self.driver.needs_recheck() => self.list_for_flush_check(Side::Send),
            Ok(_) => {}
            Err(error) => {
                info!("{self}: cannot check for a late flush: {}", error.cause());
                self.list_for_flush_check(side);
            }
        }
    }
}
