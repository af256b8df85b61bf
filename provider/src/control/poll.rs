//! Taking completions, by `ibv_poll_cq` or by the extended calls.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::time::ClockId;

use super::cq::Cq;
use super::query::DEVICE_CLOCK;
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, CqWatch, Driver};
use crate::error::{Error, Result};
use crate::{explain, kernel};

/// The completion that the extended calls are at. It is a copy, so its slot is free already, and
/// it needs no lock: reading it out of turn gives stale numbers and nothing worse.
#[derive(Default)]
pub struct Current {
    pub opcode: AtomicU32,
    pub byte_len: AtomicU32,
    pub imm_data: AtomicU32,
    pub qp_num: AtomicU32,
    pub src_qp: AtomicU32,
    pub wc_flags: AtomicU32,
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
        self.opcode.store(completion.opcode, Relaxed);
        self.byte_len.store(completion.byte_len, Relaxed);
        self.imm_data.store(completion.imm_data, Relaxed);
        self.qp_num.store(completion.qp_num, Relaxed);
        self.src_qp.store(completion.src_qp, Relaxed);
        self.wc_flags.store(completion.wc_flags, Relaxed);
        if self.clocks != 0 {
            self.stamp();
        }
    }

    #[cold]
    #[inline(never)]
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

impl<D: Driver> Cq<D> {
    /// True if a poll has nothing to do. Takes no lock.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.members.needs_attention() && self.watch.is_empty()
    }

    #[inline(always)]
    pub fn poll(&self, out: &mut [MaybeUninit<Completion>]) -> Result<usize> {
        let count = match self.ring.lock() {
            Some(mut ring) => self.take_into(&mut ring, out),
            None => self.poll_inside_batch(out),
        }?;
        if count == 0 {
            self.members.after_empty_poll();
        }
        Ok(count)
    }

    #[cold]
    #[inline(never)]
    fn poll_inside_batch(&self, out: &mut [MaybeUninit<Completion>]) -> Result<usize> {
        self.ring
            .while_parked(|ring| self.take_into(ring, out))
            .unwrap_or_else(|| Err(interrupted()))
    }

    #[inline(always)]
    fn take_into(
        &self,
        ring: &mut D::Completions,
        out: &mut [MaybeUninit<Completion>],
    ) -> Result<usize> {
        ring.take(out.len(), |position, completion| {
            if let Some(place) = out.get_mut(position) {
                place.write(completion);
            }
            self.inspect(&completion);
        })
    }

    /// False if there is no completion, and then no batch is open.
    #[inline(always)]
    pub fn start_poll(&self) -> Result<bool> {
        let mut ring = (self.ring.lock()).ok_or_else(|| {
            error!(
                EINVAL,
                "this thread has not ended its last batch with ibv_end_poll"
            )
        })?;
        let found = self.advance(&mut ring)?;
        if found {
            ring.park();
        } else {
            drop(ring);
            self.members.after_empty_poll();
        }
        Ok(found)
    }

    /// False if there is no further completion. The batch stays open either way.
    #[inline(always)]
    pub fn next_poll(&self) -> Result<bool> {
        (self.ring.while_parked(|ring| self.advance(ring))).unwrap_or_else(|| {
            Err(error!(
                EINVAL,
                "this thread has no batch open: call ibv_start_poll"
            ))
        })
    }

    /// Without an open batch this does nothing: programs call it after ENOENT from `start_poll`.
    #[inline(always)]
    pub fn end_poll(&self) {
        drop(self.ring.resume());
    }

    #[inline(always)]
    fn advance(&self, ring: &mut D::Completions) -> Result<bool> {
        let count = ring.take(1, |_, completion| {
            self.public.set_current(&completion);
            self.current.set(&completion);
            self.inspect(&completion);
        })?;
        Ok(count != 0)
    }

    #[inline(always)]
    fn inspect(&self, completion: &Completion) {
        if completion.status != IBV_WC_SUCCESS {
            self.note_failure(completion.wr_id, completion.qp_num, completion.status);
        }
    }

    #[cold]
    #[inline(never)]
    fn note_failure(&self, wr_id: u64, qp_num: u32, status: ibv_wc_status) {
        log!(
            Error,
            "QP {qp_num}: wr_id {wr_id} completed with {}",
            explain::status(&self.context.device, status)
        );
        self.members.saw_failure(qp_num);
    }
}

pub(super) fn interrupted() -> Error {
    error!(
        EDEADLK,
        "called while this thread is inside another call on the same queue"
    )
}
