//! Taking completions, by `ibv_poll_cq` or by the extended calls.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::time::ClockId;

use super::cq::Cq;
use super::query::DEVICE_CLOCK;
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, CqWatch, Driver};
use crate::error::Result;
use crate::ring::{Filling, from_word, to_word};
use crate::{explain, kernel};

/// The completion that the extended calls are at. It is a copy, so its slot is free already, and
/// it needs no lock: reading it out of turn gives stale numbers and nothing worse.
#[derive(Default)]
pub struct Current {
    /// The fields from `status` to `wc_flags`, paired as they lie in a completion.
    pairs: [AtomicU64; 4],
    pub device_time: AtomicU64,
    pub wall_time: AtomicU64,
    clocks: u32,
}

impl Current {
    pub fn new(wc_flags: u32) -> Self {
        Self {
            clocks: wc_flags & !IBV_WC_STANDARD_FLAGS,
            ..Self::default()
        }
    }

    #[inline(always)]
    fn set(&self, completion: &Completion) {
        let Completion {
            status,
            opcode,
            vendor_err,
            byte_len,
            imm_data,
            qp_num,
            src_qp,
            wc_flags,
            ..
        } = *completion;
        let pairs = [
            [status, opcode],
            [vendor_err, byte_len],
            [imm_data, qp_num],
            [src_qp, wc_flags],
        ];
        for (place, pair) in self.pairs.iter().zip(pairs) {
            place.store(to_word(pair), Relaxed);
        }
    }

    /// The field at an offset in a completion.
    #[inline(always)]
    pub fn field<const OFFSET: usize>(&self) -> u32 {
        from_word::<[u32; 2]>(self.pairs[OFFSET / 8 - 1].load(Relaxed))[OFFSET % 8 / 4]
    }

    fn stamp(&self) {
        if self.clocks & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0 {
            self.device_time.store(kernel::now(DEVICE_CLOCK), Relaxed);
        }
        if self.clocks & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK != 0 {
            self.wall_time
                .store(kernel::now(ClockId::CLOCK_REALTIME), Relaxed);
        }
    }
}

/// How a step of the extended calls went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Found,
    /// Found, and `Cq::annotate` is due. Leaving that to the caller keeps calls out of the step.
    FoundNotable,
    Empty,
}

impl<D: Driver> Cq<D> {
    /// True if a poll has nothing to do. Takes no lock.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.members.needs_attention() && self.watch.is_empty()
    }

    #[inline(always)]
    pub fn poll(&self, out: &mut [MaybeUninit<Completion>]) -> Result<usize> {
        let (limit, mut out, mut statuses) = (out.len(), Filling::new(out), 0);
        let count = self.ring.lock_or_parked(
            #[inline(always)]
            |ring| {
                ring.recover()?;
                take(ring, limit, |completion| {
                    statuses |= completion.status;
                    out.push(completion);
                })
            },
        )?;
        if statuses != IBV_WC_SUCCESS {
            self.note_failures(out.filled());
        } else if count == 0 {
            self.members.after_empty_poll();
        }
        Ok(count)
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

    /// None if this thread has no batch open. One that is open stays so.
    #[inline(always)]
    pub fn next_poll(&self) -> Option<Result<Step>> {
        self.ring.while_parked(
            #[inline(always)]
            |ring| self.advance(ring),
        )
    }

    /// Without an open batch this does nothing: programs call it after ENOENT from `start_poll`.
    #[inline(always)]
    pub fn end_poll(&self) {
        drop(self.ring.resume());
    }

    #[inline(always)]
    fn advance(&self, ring: &mut D::Completions) -> Result<Step> {
        let mut step = Step::Empty;
        take(ring, 1, |completion| {
            self.public.set_current(&completion);
            self.current.set(&completion);
            step = if completion.status | self.current.clocks == 0 {
                Step::Found
            } else {
                Step::FoundNotable
            };
        })?;
        Ok(step)
    }

    /// Gives the current completion its timestamps, and notes it if it is an error.
    pub fn annotate(&self) {
        self.current.stamp();
        let (wr_id, status) = self.public.current();
        let qp_num = self
            .current
            .field::<{ std::mem::offset_of!(Completion, qp_num) }>();
        self.note_failures(&[Completion {
            wr_id,
            status,
            qp_num,
            ..Default::default()
        }]);
    }

    #[cold]
    #[inline(never)]
    fn note_failures(&self, completions: &[Completion]) {
        for &Completion {
            wr_id,
            status,
            qp_num,
            ..
        } in completions
        {
            if status != IBV_WC_SUCCESS {
                log!(
                    Error,
                    "QP {qp_num}: wr_id {wr_id} completed with {}",
                    explain::status(&self.context.device, status)
                );
                self.members.saw_failure(qp_num);
            }
        }
    }
}

/// A function of its own until late in compiling: its `&mut` then tells the compiler that storing
/// a completion does not change the ring's shape.
#[inline]
fn take<R: CompletionRing>(
    ring: &mut R,
    limit: usize,
    mut sink: impl FnMut(Completion),
) -> Result<usize> {
    ring.take(limit, |_, completion| sink(completion))
}
