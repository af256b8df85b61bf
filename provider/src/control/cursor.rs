//! The extended poll calls, which go through a CQ one completion at a time. The CQ's lock is parked
//! from `ibv_start_poll` to `ibv_end_poll`.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::time::ClockId;

use super::cq::Cq;
use super::query::DEVICE_CLOCK;
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, CompletionSlot, CompletionWindow, Driver};
use crate::error::Result;
use crate::kernel;
use crate::ring::{from_word, to_word};

const STATUS: usize = offset_of!(Completion, status);
const FLAGS: usize = offset_of!(Completion, wc_flags);

/// The completion that the calls are at: where it lies while the window is open, and otherwise a
/// copy. Reading it needs no lock; out of turn that gives stale numbers and nothing worse.
#[derive(Default)]
pub struct Cursor {
    window: CompletionWindow,
    /// The fields from `status` to `wc_flags`, paired as they lie in a completion.
    copy: [AtomicU64; 4],
    pub device_time: AtomicU64,
    pub wall_time: AtomicU64,
    clocks: u32,
}

/// How a step went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Found,
    /// Found, and `Cq::annotate` is due. Leaving that to the caller keeps calls out of the step.
    FoundNotable,
    Empty,
}

impl Cursor {
    pub fn new(wc_flags: u32, ring: &impl CompletionRing) -> Self {
        match wc_flags & !IBV_WC_STANDARD_FLAGS {
            0 => Self {
                window: ring.window(),
                ..Self::default()
            },
            // With no window, a step through one need not ask whether to read the clocks.
            clocks => Self {
                clocks,
                ..Self::default()
            },
        }
    }

    /// The fields from `status` to `wc_flags`.
    #[inline(always)]
    fn set_copy(&self, fields: [u32; 8]) {
        for (place, &pair) in self.copy.iter().zip(fields.as_chunks::<2>().0) {
            place.store(to_word(pair), Relaxed);
        }
    }
}

impl<D: Driver> Cq<D> {
    /// The current completion's field at `OFFSET`.
    #[inline(always)]
    pub fn field<const OFFSET: usize>(&self) -> u32 {
        let half = |word: &AtomicU64| from_word::<[u32; 2]>(word.load(Relaxed))[OFFSET % 8 / 4];
        match self
            .cursor
            .window
            .current()
            .map(|entry| half(&entry.words::<0>()[OFFSET / 8]))
        {
            Some(flags) if OFFSET == FLAGS => D::Completions::verbs_flags(flags),
            Some(field) => field,
            None => half(&self.cursor.copy[(OFFSET - STATUS) / 8]),
        }
    }

    /// Runs `work` on the ring, under the lock. Inside this thread's own batch the current
    /// completion is first copied out of harm's way.
    pub(super) fn with_ring<R>(&self, work: impl FnOnce(&mut D::Completions) -> R) -> R {
        self.ring.lock_or_parked(|ring| {
            if let Some(entry) = self.cursor.window.current() {
                let mut fields = entry.read::<STATUS, [u32; 8]>();
                fields[(FLAGS - STATUS) / 4] = self.field::<FLAGS>();
                self.cursor.set_copy(fields);
                self.close_window(ring);
            }
            work(ring)
        })
    }

    /// A batch is open afterwards unless the CQ was empty.
    #[inline(always)]
    pub fn start_poll(&self) -> Result<Step> {
        let mut ring = (self.ring.lock_unless_parked()).ok_or_else(|| {
            error!(
                EINVAL,
                "this thread has not ended its last batch with ibv_end_poll"
            )
        })?;
        ring.recover()?;
        let step = self.advance(&mut ring)?;
        if step == Step::Empty {
            drop(ring);
            self.members.after_empty_poll();
        } else {
            ring.park();
        }
        Ok(step)
    }

    /// Steps with no call. None, and nothing done, if `next_poll` is needed.
    #[inline(always)]
    pub fn try_next_poll(&self) -> Option<Step> {
        match self.ring.while_parked(CompletionRing::try_take_one)? {
            Some(completion) => Some(self.arrive_at_copy(completion)),
            None => Some(self.arrive_at(self.cursor.window.step()?)),
        }
    }

    /// The batch stays open, even if there is no further completion.
    #[inline(always)]
    pub fn next_poll(&self) -> Result<Step> {
        let step = self.ring.while_parked(
            #[inline(always)]
            |ring| {
                self.close_window(ring);
                self.advance(ring)
            },
        );
        step.unwrap_or_else(|| {
            Err(error!(
                EINVAL,
                "this thread has no batch open: call ibv_start_poll"
            ))
        })
    }

    /// Without an open batch this does nothing: programs call it after ENOENT from `start_poll`.
    #[inline(always)]
    pub fn end_poll(&self) {
        if let Some(mut ring) = self.ring.resume() {
            self.close_window(&mut ring);
        }
    }

    #[inline(always)]
    fn close_window(&self, ring: &mut D::Completions) {
        if let Some(last) = self.cursor.window.close() {
            ring.release(last);
        }
    }

    #[inline(always)]
    fn advance(&self, ring: &mut D::Completions) -> Result<Step> {
        if let Some(entry) = ring.open(&self.cursor.window) {
            return Ok(self.arrive_at(entry));
        }
        let mut step = Step::Empty;
        ring.take(1, |_, completion| step = self.arrive_at_copy(completion))?;
        Ok(step)
    }

    #[inline(always)]
    fn arrive_at_copy(&self, it: Completion) -> Step {
        self.cursor.set_copy([
            it.status,
            it.opcode,
            it.vendor_err,
            it.byte_len,
            it.imm_data,
            it.qp_num,
            it.src_qp,
            it.wc_flags,
        ]);
        self.arrive(it.wr_id, it.status, self.cursor.clocks)
    }

    #[inline(always)]
    fn arrive_at(&self, entry: CompletionSlot<'_>) -> Step {
        self.arrive(
            entry.read::<0, u64>(),
            entry.read::<STATUS, [u32; 2]>()[0],
            0,
        )
    }

    #[inline(always)]
    fn arrive(&self, wr_id: u64, status: ibv_wc_status, clocks: u32) -> Step {
        self.public.set_current(wr_id, status);
        if status | clocks == 0 {
            Step::Found
        } else {
            Step::FoundNotable
        }
    }

    /// Gives the current completion its timestamps, and notes it if it is an error.
    pub fn annotate(&self) {
        let cursor = &self.cursor;
        if cursor.clocks & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0 {
            cursor.device_time.store(kernel::now(DEVICE_CLOCK), Relaxed);
        }
        if cursor.clocks & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK != 0 {
            cursor
                .wall_time
                .store(kernel::now(ClockId::CLOCK_REALTIME), Relaxed);
        }
        let ((wr_id, status), qp_num) = (
            self.public.current(),
            self.field::<{ offset_of!(Completion, qp_num) }>(),
        );
        let mut current = [Completion {
            wr_id,
            status,
            qp_num,
            ..Default::default()
        }];
        self.note_failures(&mut current);
        self.public.set_current(wr_id, current[0].status);
    }
}
