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
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use triomphe::Arc;

use super::members::{Member, Side, UNLISTED};
use crate::error::Result;
use crate::kernel;
use crate::ring::locked;
use crate::ring::order::after_publishing;

const POLLS_BEFORE_CHECK: u32 = 768;
const NANOSECONDS_BEFORE_CHECK: u64 = 100_000_000;
/// A poll that leaves entries behind is soon followed by another, so not each reads the clock.
const BUSY_POLLS_PER_CLOCK_READING: u32 = 3;

type List = Vec<(Arc<dyn Member>, Side)>;

/// The queues that a CQ is to check, and when.
#[derive(Default)]
pub struct LateFlushes {
    /// Zero when the list is empty.
    polls_left: AtomicU32,
    /// On the coarse clock.
    deadline: AtomicU64,
    /// The CQ has been armed, now or before. Clearing this at an event would race with arming.
    was_armed: AtomicBool,
    list: Mutex<List>,
}

impl LateFlushes {
    /// Makes room for this many queues in all.
    pub(super) fn reserve(&self, queues: usize) -> Result<()> {
        let mut list = locked(&self.list);
        let missing = queues.saturating_sub(list.len());
        Ok(list.try_reserve(missing)?)
    }

    pub(super) fn polls_left(&self) -> u32 {
        self.polls_left.load(Relaxed)
    }

    fn any_listed(&self) -> bool {
        self.polls_left() != 0
    }

    /// If so the program may be asleep, and a check cannot wait for a poll.
    pub fn was_armed(&self) -> bool {
        self.was_armed.load(Relaxed)
    }

    pub fn add(&self, qp: Arc<dyn Member>, side: Side) {
        let mut list = locked(&self.list);
        if !qp.flush_state().is_listed(side) {
            position(&*qp, side).store(list.len() as u32, Relaxed);
            list.push((qp, side));
        }
        if !self.any_listed() {
            self.start_countdown();
        }
    }

    pub fn remove(&self, qp: &dyn Member, side: Side) {
        let mut list = locked(&self.list);
        unlist(&mut list, position(qp, side).load(Relaxed) as usize);
    }

    fn start_countdown(&self) {
        let deadline = kernel::coarse_now() + NANOSECONDS_BEFORE_CHECK;
        self.deadline.store(deadline, Relaxed);
        self.polls_left.store(POLLS_BEFORE_CHECK, Relaxed);
    }

    /// `drained` says that the poll left the CQ empty.
    #[inline]
    pub(super) fn after_poll(&self, drained: bool) {
        let left = self.polls_left.load(Relaxed);
        if left == 0 {
            return;
        }
        let reads_clock = drained || left.is_multiple_of(BUSY_POLLS_PER_CLOCK_READING);
        if left == 1
            || drained && self.was_armed()
            || reads_clock && kernel::coarse_now() >= self.deadline.load(Relaxed)
        {
            self.check_all();
        } else {
            // Threads may lose each other's counts, which only delays the check a little.
            self.polls_left.store(left - 1, Relaxed);
        }
    }

    pub(super) fn after_arming(&self) {
        self.was_armed.store(true, Relaxed);
        if after_publishing(|| self.any_listed()) {
            self.check_all();
        }
    }

    #[cold]
    fn check_all(&self) {
        let mut list = locked(&self.list);
        // From the end, so that a QP that its check lists again is not checked twice.
        for index in (0..list.len()).rev() {
            if let Some((qp, side)) = unlist(&mut list, index) {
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

fn position(qp: &dyn Member, side: Side) -> &AtomicU32 {
    &qp.flush_state().positions[side as usize]
}

fn unlist(list: &mut List, index: usize) -> Option<(Arc<dyn Member>, Side)> {
    let (qp, side) = (index < list.len()).then(|| list.swap_remove(index))?;
    if let Some((moved, moved_side)) = list.get(index) {
        position(&**moved, *moved_side).store(index as u32, Relaxed);
    }
    position(&*qp, side).store(UNLISTED, SeqCst);
    Some((qp, side))
}
