//! Polling: `ibv_poll_cq`, and the extended calls, which take one completion at a time and keep the
//! CQ's lock parked from `ibv_start_poll` to `ibv_end_poll`.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::current::Current;
use super::late_flush::LateFlushes;
use super::members::Members;
use crate::abi::sys::{IBV_WC_SUCCESS, ibv_wc_status};
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, Driver, DriverCq};
use crate::error::Result;
use crate::kernel;
use crate::log::{self, Level};
use crate::ring::{Lock, OutputArray, Sharing};

const NANOSECONDS_BETWEEN_STALL_CHECKS: u64 = 100_000_000;

pub struct CompletionQueue<D: Driver> {
    pub driver: D::Cq,
    ring: Lock<D::Completions>,
    pub current: Current,
    pub members: Members,
    pub late_flushes: LateFlushes,
    /// The log is on, so polls look for overflows and stalls.
    is_logged: bool,
    /// When a poll next looks for stalls, on the coarse clock.
    next_stall_check: AtomicU64,
}

/// The fields of the current completion that the program reads from `ibv_cq_ex` itself.
pub struct Polled {
    pub wr_id: u64,
    pub status: ibv_wc_status,
}

impl<D: Driver> CompletionQueue<D> {
    pub fn new(driver: D::Cq, ring: D::Completions, sharing: Sharing, wc_flags: u32) -> Self {
        Self {
            driver,
            ring: Lock::new(ring, sharing),
            current: Current::new(wc_flags),
            members: Members::default(),
            late_flushes: LateFlushes::default(),
            is_logged: log::enabled(Level::Error),
            next_stall_check: 0.into(),
        }
    }

    /// True if a poll would find nothing, and has nothing else to do. Takes no lock.
    pub fn is_idle(&self) -> bool {
        (u32::from(self.is_logged) | self.late_flushes.polls_left()) == 0 && self.driver.is_idle()
    }

    /// Returns how many completions it put at the start of `out`.
    pub fn poll(&self, out: &mut [MaybeUninit<Completion>]) -> Result<usize> {
        let limit = out.len();
        let (taken, statuses) = match self.driver.is_idle() {
            true => (&mut [][..], IBV_WC_SUCCESS),
            false => self.ring.lock_or_parked(|ring| take_into(ring, out))?,
        };
        if statuses != IBV_WC_SUCCESS {
            taken.iter_mut().for_each(|cqe| self.report_if_failed(cqe));
        }
        self.after_poll(taken.len() < limit);
        Ok(taken.len())
    }

    /// None if the CQ is empty. Otherwise a batch is open afterwards.
    pub fn start_poll(&self) -> Result<Option<Polled>> {
        let mut ring = self.ring.lock_unless_parked().ok_or_else(|| {
            error!(
                EINVAL,
                "this thread has not ended its last batch with ibv_end_poll"
            )
        })?;
        let first = self.take_current(&mut ring)?;
        match first {
            Some(_) => ring.park(),
            None => drop(ring),
        }
        self.after_poll(first.is_none());
        Ok(first.map(|polled| self.finish_current(polled)))
    }

    /// The batch stays open, even if there is no further completion.
    #[inline]
    pub fn next_poll(&self) -> Result<Option<Polled>> {
        let next = self
            .ring
            .while_parked(|ring| self.take_current(ring))
            .ok_or_else(|| {
                error!(EINVAL, "this thread has no batch open: call ibv_start_poll")
            })??;
        Ok(next.map(|polled| self.finish_current(polled)))
    }

    /// Without an open batch this does nothing: programs call it after ENOENT from `start_poll`.
    pub fn end_poll(&self) {
        drop(self.ring.resume());
    }

    #[inline]
    fn take_current(&self, ring: &mut D::Completions) -> Result<Option<Polled>> {
        let mut polled = None;
        ring.take(1, |cqe @ Completion { wr_id, status, .. }| {
            self.current.set(cqe);
            polled = Some(Polled { wr_id, status });
        })?;
        Ok(polled)
    }

    #[inline]
    fn finish_current(&self, mut polled: Polled) -> Polled {
        if polled.status != IBV_WC_SUCCESS {
            polled.status = self.report_current_failure();
        }
        self.current.stamp();
        polled
    }

    #[cold]
    #[inline(never)]
    fn report_current_failure(&self) -> ibv_wc_status {
        self.report_failure(self.current.get())
    }

    #[inline]
    fn report_if_failed(&self, cqe: &mut Completion) {
        if cqe.status != IBV_WC_SUCCESS {
            cqe.status = self.report_failure(*cqe);
        }
    }

    /// Returns the status that the program is to see.
    #[cold]
    fn report_failure(&self, mut cqe: Completion) -> ibv_wc_status {
        if let Some(qp) = self.members.find(cqe.qp_num) {
            qp.saw_error(&mut cqe, &self.members);
        }
        cqe.status
    }

    #[inline]
    fn after_poll(&self, drained: bool) {
        self.late_flushes.after_poll(drained);
        if self.is_logged {
            self.report_stalls();
        }
    }

    #[cold]
    fn report_stalls(&self) {
        let now = kernel::coarse_now();
        if now >= self.next_stall_check.load(Relaxed) {
            let next = now + NANOSECONDS_BETWEEN_STALL_CHECKS;
            self.next_stall_check.store(next, Relaxed);
            self.members.all().iter().for_each(|qp| qp.report_stall());
        }
    }

    /// Whether a further completion would be lost. Only the log asks, so with it off this is false.
    #[inline]
    pub fn is_logged_and_full(&self) -> bool {
        self.is_logged && self.is_full()
    }

    #[cold]
    fn is_full(&self) -> bool {
        !self.driver.is_empty() && self.with_ring(|ring| ring.is_full())
    }

    pub fn arm(&self, handle: u32, solicited_only: bool) -> Result<()> {
        self.driver.arm(handle, solicited_only)?;
        self.late_flushes.after_arming();
        Ok(())
    }

    /// Drops the completions of a QP that was destroyed or reset.
    pub fn purge(&self, qp_num: u32) {
        if !self.driver.is_empty() {
            self.with_ring(|ring| ring.purge(qp_num));
        }
    }

    /// Works inside this thread's open batch, too.
    pub fn with_ring<T>(&self, work: impl FnOnce(&mut D::Completions) -> T) -> T {
        self.ring.lock_or_parked(work)
    }

    /// Makes room for one more queue of a QP, so that neither joining nor posting allocates.
    pub fn reserve_member(&self) -> Result<()> {
        (self.members).reserve(|queues| self.late_flushes.reserve(queues))
    }

    pub fn unreserve_member(&self) {
        self.members.unreserve();
    }
}

/// Also returns the bits of all the statuses, which are zero if none is an error.
#[inline]
fn take_into<'a>(
    ring: &mut impl CompletionRing,
    out: &'a mut [MaybeUninit<Completion>],
) -> Result<(&'a mut [Completion], ibv_wc_status)> {
    let (limit, mut out, mut statuses) = (out.len(), OutputArray::new(out), IBV_WC_SUCCESS);
    ring.take(limit, |cqe| {
        statuses |= cqe.status;
        out.push(cqe);
    })?;
    Ok((out.filled(), statuses))
}
