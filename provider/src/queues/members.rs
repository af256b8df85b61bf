//! The QPs that complete on a CQ, as that CQ knows them.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32};

use rustc_hash::FxHashMap;
use triomphe::Arc;

use crate::abi::verbs::Completion;
use crate::error::Result;
use crate::log::{self, Level};
use crate::ring::locked;

/// One of a QP's two queues.
#[derive(Clone, Copy)]
pub enum Side {
    Send,
    Receive,
}

/// What a poll may ask of a QP. None of it is needed while all goes well.
pub trait Member: Send + Sync {
    fn flush_state(&self) -> &FlushState;
    /// Completes the QP's posted requests with flush errors, if it has failed.
    fn flush_if_failed(&self, side: Side);
    /// Called for each error completion before the program sees it, and may correct its status.
    /// `cq` is the table of the CQ that it was polled from.
    fn saw_error(&self, cqe: &mut Completion, cq: &Members);
    /// Logs the oldest send, if it has made no progress for a while.
    fn report_stall(&self);
}

pub(super) const UNLISTED: u32 = u32::MAX;

/// There was a sign that the QP has failed.
const FAILURE_SEEN: u8 = 1;
const IS_LOGGED: u8 = 2;

/// A QP's part in late flushes.
pub struct FlushState {
    /// `FAILURE_SEEN` and `IS_LOGGED`, in one byte so that a post tests both at once.
    flags: AtomicU8,
    /// Where the QP stands in the late flush lists of its send CQ and of its receive CQ.
    pub(super) positions: [AtomicU32; 2],
}

impl FlushState {
    pub fn new() -> Self {
        Self {
            flags: (IS_LOGGED * u8::from(log::enabled(Level::Error))).into(),
            positions: [UNLISTED.into(), UNLISTED.into()],
        }
    }

    /// Whether every post has more to do, because the QP has failed or the log is on.
    pub fn needs_follow_up(&self) -> bool {
        self.flags.load(Relaxed) != 0
    }

    pub fn failure_seen(&self) -> bool {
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

    pub fn is_listed(&self, side: Side) -> bool {
        self.positions[side as usize].load(Relaxed) != UNLISTED
    }
}

#[derive(Default)]
pub struct Members(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_number: FxHashMap<u32, Arc<dyn Member>>,
    /// How many queues there is room for.
    reserved: usize,
}

impl Members {
    /// Makes room for one more queue, here and by `also`, which is told how many there are in all.
    pub(super) fn reserve(&self, also: impl FnOnce(usize) -> Result<()>) -> Result<()> {
        let mut table = locked(&self.0);
        let needed = table.reserved + 1;
        let missing = needed.saturating_sub(table.by_number.len());
        table.by_number.try_reserve(missing)?;
        also(needed)?;
        table.reserved = needed;
        Ok(())
    }

    pub(super) fn unreserve(&self) {
        locked(&self.0).reserved -= 1;
    }

    pub fn insert(&self, qp_num: u32, qp: Arc<impl Member + 'static>) {
        // SAFETY: the same allocation and count, seen through the trait.
        #[allow(unsafe_code)]
        let qp = unsafe { Arc::from_raw(Arc::into_raw(qp) as *const dyn Member) };
        // Dropped after the lock is released: it can be a destroyed QP that had this number.
        let _replaced = locked(&self.0).by_number.insert(qp_num, qp);
    }

    /// The caller holds a reference to `qp`, so the one that is dropped here is not the last.
    pub fn remove(&self, qp_num: u32, qp: &dyn Member) {
        let by_number = &mut locked(&self.0).by_number;
        if (by_number.get(&qp_num)).is_some_and(|member| std::ptr::addr_eq(&**member, qp)) {
            by_number.remove(&qp_num);
        }
    }

    pub fn find(&self, qp_num: u32) -> Option<Arc<dyn Member>> {
        locked(&self.0).by_number.get(&qp_num).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<dyn Member>> {
        locked(&self.0).by_number.values().cloned().collect()
    }
}
