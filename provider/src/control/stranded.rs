//! Finds requests that were posted to a failed QP, which the kernel would never complete.
//!
//! The kernel flushes a QP's rings as it fails, and the program need not know that it has. So a
//! request put into an *empty* ring may stay there. Asking the kernel at each such post would cost
//! a system call; instead the QP becomes a suspect of its CQ, and the CQ asks when the program
//! seems to be waiting: after some empty polls, or at once if it sleeps on completion events.
//!
//! A request put behind others is flushed with them, or just misses that flush. The first error
//! completion that is polled then brings a check, and from then on so does every post to the QP.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustc_hash::FxHashMap;
use triomphe::Arc;

use super::cq::Cq;
use super::qp::Qp;
use crate::driver::{Driver, QpWatch};
use crate::error::Result;
use crate::ring::locked;
use crate::ring::order::after_publishing;

const EMPTY_POLLS_BEFORE_ASKING: u32 = 768;
const UNLISTED: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub enum Side {
    Send,
    Receive,
}

/// A QP's part in this.
pub struct Health {
    /// There was a sign that the QP has failed.
    failure_seen: AtomicBool,
    /// Where it stands among the suspects of its send CQ and of its receive CQ.
    positions: [AtomicU32; 2],
}

impl Health {
    pub fn new() -> Self {
        Self {
            failure_seen: false.into(),
            positions: [UNLISTED.into(), UNLISTED.into()],
        }
    }

    pub fn set_failure_seen(&self, seen: bool) {
        self.failure_seen.store(seen, Relaxed);
    }
}

/// A CQ's part: the QPs that complete on it, and which of them are suspects.
pub struct Members<D: Driver> {
    /// A poll may not go by the driver's watch alone.
    attention: AtomicBool,
    /// Zero when there are no suspects.
    polls_left: AtomicU32,
    /// The CQ has been armed, now or before. Clearing this at an event would race with arming.
    sleeps: AtomicBool,
    lists: Mutex<Lists<D>>,
}

struct Lists<D: Driver> {
    by_number: FxHashMap<u32, Arc<Qp<D>>>,
    /// Always has room for every seat, so that posting does not allocate.
    suspects: Vec<(Arc<Qp<D>>, Side)>,
    /// The seats that are taken.
    reserved: usize,
    watch_is_stale: bool,
}

impl<D: Driver> Default for Members<D> {
    fn default() -> Self {
        let lists = Lists {
            by_number: FxHashMap::default(),
            suspects: Vec::new(),
            reserved: 0,
            watch_is_stale: false,
        };
        Self {
            attention: false.into(),
            polls_left: 0.into(),
            sleeps: false.into(),
            lists: Mutex::new(lists),
        }
    }
}

impl<D: Driver> Lists<D> {
    fn unlist(&mut self, position: usize) -> Option<(Arc<Qp<D>>, Side)> {
        let (qp, side) =
            (position < self.suspects.len()).then(|| self.suspects.swap_remove(position))?;
        if let Some((moved, moved_side)) = self.suspects.get(position) {
            moved.position(*moved_side).store(position as u32, Relaxed);
        }
        qp.position(side).store(UNLISTED, SeqCst);
        Some((qp, side))
    }
}

/// Room in a CQ's lists for one side of one QP, until it is dropped.
pub struct Seat<D: Driver>(pub Arc<Cq<D>>);

impl<D: Driver> Seat<D> {
    pub fn reserve(cq: Arc<Cq<D>>) -> Result<Self> {
        let mut lists = locked(&cq.members.lists);
        let needed = lists.reserved + 1;
        let (members, suspects) = (lists.by_number.len(), lists.suspects.len());
        lists
            .by_number
            .try_reserve(needed.saturating_sub(members))?;
        lists
            .suspects
            .try_reserve(needed.saturating_sub(suspects))?;
        lists.reserved = needed;
        drop(lists);
        Ok(Self(cq))
    }
}

impl<D: Driver> Drop for Seat<D> {
    fn drop(&mut self) {
        locked(&self.0.members.lists).reserved -= 1;
    }
}

impl<D: Driver> Members<D> {
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.attention.load(Relaxed)
    }

    /// A resize gives the CQ a ring that the driver's watch does not see.
    pub fn distrust_watch(&self) {
        let mut lists = locked(&self.lists);
        lists.watch_is_stale = true;
        self.attention.store(true, Relaxed);
    }

    fn list(&self, qp_num: u32, side: Side) {
        let mut lists = locked(&self.lists);
        let Some(qp) = lists.by_number.get(&qp_num).cloned() else {
            return;
        };
        if qp.position(side).load(Relaxed) == UNLISTED {
            qp.position(side)
                .store(lists.suspects.len() as u32, Relaxed);
            lists.suspects.push((qp, side));
        }
        if self.polls_left.load(Relaxed) == 0 {
            self.polls_left.store(EMPTY_POLLS_BEFORE_ASKING, Relaxed);
        }
        self.attention.store(true, Relaxed);
    }

    pub fn find(&self, qp_num: u32) -> Option<Arc<Qp<D>>> {
        locked(&self.lists).by_number.get(&qp_num).cloned()
    }

    #[inline(always)]
    pub fn after_empty_poll(&self) {
        match self.polls_left.load(Relaxed) {
            0 => {}
            // Threads may lose each other's counts, which only delays the check a little.
            left if left > 1 && !self.sleeps.load(Relaxed) => {
                self.polls_left.store(left - 1, Relaxed)
            }
            _ => self.check_suspects(),
        }
    }

    pub fn before_sleeping(&self) {
        self.sleeps.store(true, Relaxed);
        if after_publishing(|| self.polls_left.load(Relaxed)) != 0 {
            self.check_suspects();
        }
    }

    #[cold]
    #[inline(never)]
    fn check_suspects(&self) {
        let mut lists = locked(&self.lists);
        // Counted first, since a check that fails lists its QP again.
        for position in (0..lists.suspects.len()).rev() {
            if let Some((qp, side)) = lists.unlist(position) {
                drop(lists);
                qp.flush_if_failed(side);
                drop(qp);
                lists = locked(&self.lists);
            }
        }
        let pending = !lists.suspects.is_empty();
        self.polls_left.store(
            if pending {
                EMPTY_POLLS_BEFORE_ASKING
            } else {
                0
            },
            Relaxed,
        );
        self.attention
            .store(pending || lists.watch_is_stale, Relaxed);
    }
}

impl<D: Driver> Qp<D> {
    fn position(&self, side: Side) -> &AtomicU32 {
        &self.health.positions[side as usize]
    }

    pub(super) fn join_cqs(this: &Arc<Self>) {
        for side in [Side::Send, Side::Receive] {
            // Dropped after the lock is released: it can be a destroyed QP that had this number.
            let _replaced = locked(&this.cq(side).members.lists)
                .by_number
                .insert(this.qp_num, this.clone());
        }
    }

    /// The caller holds a reference, so none that is dropped here is the last.
    pub(super) fn leave_cqs(&self) {
        for side in [Side::Send, Side::Receive] {
            let mut lists = locked(&self.cq(side).members.lists);
            if lists
                .by_number
                .get(&self.qp_num)
                .is_some_and(|member| std::ptr::eq(&**member, self))
            {
                lists.by_number.remove(&self.qp_num);
            }
            lists.unlist(self.position(side).load(Relaxed) as usize);
        }
    }

    /// Flushes both rings at once: the program may be waiting on the QP's other CQ.
    pub(super) fn saw_failure(&self) {
        if !self.health.failure_seen.swap(true, SeqCst) {
            self.flush_if_failed(Side::Receive);
        }
    }

    /// Asked after each post, with what the ring said of it.
    #[inline(always)]
    pub(super) fn may_be_stranded(&self, found_empty: bool) -> bool {
        found_empty | self.health.failure_seen.load(Relaxed)
    }

    /// Called with no queue locked.
    #[inline(never)]
    pub(super) fn suspect(&self, side: Side) {
        let members = &self.cq(side).members;
        let urgent = || self.health.failure_seen.load(Relaxed) || members.sleeps.load(Relaxed);
        if !urgent() && after_publishing(|| self.position(side).load(Relaxed)) == UNLISTED {
            members.list(self.qp_num, side);
        }
        // Asked again, since the CQ may have been armed just before the QP was listed.
        if after_publishing(urgent) {
            self.flush_if_failed(side);
        }
    }

    #[cold]
    fn flush_if_failed(&self, side: Side) {
        let destroyed = locked(&self.control);
        if *destroyed {
            return;
        }
        let seen = self.health.failure_seen.load(Relaxed);
        match self.watch.flush(seen) {
            Ok(failed) if failed != seen => self.health.set_failure_seen(failed),
            Ok(_) => {}
            Err(error) => {
                info!(
                    "{self}: cannot check for stranded requests: {}",
                    error.cause()
                );
                self.cq(side).members.list(self.qp_num, side);
            }
        }
    }
}
