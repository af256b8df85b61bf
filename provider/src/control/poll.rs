//! Polling: `ibv_poll_cq`, and the extended calls, which take one completion at a time and keep the
//! CQ's lock parked from `ibv_start_poll` to `ibv_end_poll`.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use nix::time::ClockId;

use super::cq::Cq;
use super::query::DEVICE_CLOCK;
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, Driver, DriverCq};
use crate::error::Result;
use crate::kernel;
use crate::ring::Filling;

const NANOSECONDS_BETWEEN_STALL_CHECKS: u64 = 100_000_000;

/// What the `ibv_wc_read_*` calls read. They take no lock; out of turn they get stale numbers and
/// nothing worse.
#[derive(Default)]
pub struct Current {
    pub opcode: AtomicU32,
    pub vendor_err: AtomicU32,
    pub byte_len: AtomicU32,
    pub imm_data: AtomicU32,
    pub qp_num: AtomicU32,
    pub src_qp: AtomicU32,
    pub wc_flags: AtomicU32,
    pub sl: AtomicU32,
    pub device_time: AtomicU64,
    pub wall_time: AtomicU64,
}

impl<D: Driver> Cq<D> {
    /// True if a poll would find nothing, and has nothing else to see to. Takes no lock.
    pub fn is_idle(&self) -> bool {
        !(self.is_logged | self.late_flushes.any_listed()) && self.is_empty()
    }

    /// Takes no lock. It may say false of an empty CQ, but never true of one that is not.
    pub fn is_empty(&self) -> bool {
        self.driver.is_empty()
    }

    /// Returns how many completions it put at the start of `out`.
    pub fn poll(&self, out: &mut [MaybeUninit<Completion>]) -> Result<usize> {
        let (limit, mut out, mut statuses) = (out.len(), Filling::new(out), IBV_WC_SUCCESS);
        if !self.is_empty() {
            self.ring.lock_or_parked(|ring| {
                self.log_overflow(ring);
                ring.take(limit, |completion| {
                    statuses |= completion.status;
                    out.push(completion);
                })
            })?;
        }
        let taken = out.filled();
        if statuses != IBV_WC_SUCCESS {
            taken.iter_mut().for_each(|it| self.note_if_failed(it));
        }
        self.after_poll(taken.len() < limit);
        Ok(taken.len())
    }

    /// False if the CQ is empty. Otherwise a batch is open afterwards.
    pub fn start_poll(&self) -> Result<bool> {
        let mut ring = self.ring.lock_unless_parked().ok_or_else(|| {
            error!(
                EINVAL,
                "this thread has not ended its last batch with ibv_end_poll"
            )
        })?;
        self.log_overflow(&ring);
        let first = take_one(&mut *ring)?;
        match first {
            Some(_) => ring.park(),
            None => drop(ring),
        }
        self.after_poll(first.is_none());
        Ok(first.map(|first| self.make_current(first)).is_some())
    }

    /// The batch stays open, even if there is no further completion.
    pub fn next_poll(&self) -> Result<bool> {
        let next = self.ring.while_parked(take_one).ok_or_else(|| {
            error!(EINVAL, "this thread has no batch open: call ibv_start_poll")
        })??;
        Ok(next.map(|next| self.make_current(next)).is_some())
    }

    /// Without an open batch this does nothing: programs call it after ENOENT from `start_poll`.
    pub fn end_poll(&self) {
        drop(self.ring.resume());
    }

    #[inline]
    fn make_current(&self, mut completion: Completion) {
        let current = &self.current;
        self.note_if_failed(&mut completion);
        self.public.set_current(completion.wr_id, completion.status);
        macro_rules! store {
            ($($field:ident),*) => { $(current.$field.store(completion.$field.into(), Relaxed);)* };
        }
        store!(
            opcode, vendor_err, byte_len, imm_data, qp_num, src_qp, wc_flags, sl
        );
        if self.wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0 {
            current
                .device_time
                .store(kernel::now(DEVICE_CLOCK), Relaxed);
        }
        if self.wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK != 0 {
            let now = kernel::now(ClockId::CLOCK_REALTIME);
            current.wall_time.store(now, Relaxed);
        }
    }

    fn note_if_failed(&self, completion: &mut Completion) {
        if completion.status != IBV_WC_SUCCESS
            && let Some(qp) = self.members.find(completion.qp_num)
        {
            qp.diagnose(completion, self);
            qp.saw_failure();
        }
    }

    /// Few programs read the event that says so. A full CQ with an event waiting is as good a sign.
    fn log_overflow(&self, ring: &D::Completions) {
        if self.is_logged && ring.is_full() && kernel::is_readable(self.public.async_fd()) {
            self.saw_overflow();
        }
    }

    #[inline]
    fn after_poll(&self, drained: bool) {
        self.late_flushes.after_poll(drained);
        if self.is_logged {
            self.log_stalls();
        }
    }

    #[cold]
    fn log_stalls(&self) {
        let now = kernel::coarse_now();
        if now >= self.next_stall_check.load(Relaxed) {
            let next = now + NANOSECONDS_BETWEEN_STALL_CHECKS;
            self.next_stall_check.store(next, Relaxed);
            self.members.all().iter().for_each(|qp| qp.report_stall());
        }
    }
}

#[inline]
fn take_one(ring: &mut impl CompletionRing) -> Result<Option<Completion>> {
    let mut taken = None;
    ring.take(1, |completion| taken = Some(completion))?;
    Ok(taken)
}
