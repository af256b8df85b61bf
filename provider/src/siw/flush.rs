//! Flush errors for requests posted to a failed QP. `siw` flushes its rings as the QP fails and
//! never again, so the later ones are made here.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::completion::{WAKE_UP_ID, translate};
use super::queue::{Flusher, WorkQueue, indices};
use super::receive::Receives;
use crate::abi::siw::{CompletionControl, EntryControl, QpResponse};
use crate::abi::sys::*;
use crate::driver::ReceiveRing;
use crate::error::Result;
use crate::kernel::QpSpec;
use crate::ring::locked;
use crate::ring::order::after_publishing;

impl Flusher {
    /// Only the kernel can raise a completion event. It does so for the receive of a throw-away
    /// QP, which it flushes when the QP is destroyed.
    fn wake_sleeper(&self) -> Result<()> {
        let cap = ib_uverbs_qp_cap {
            max_send_wr: 1,
            max_recv_wr: 1,
            ..Default::default()
        };
        let (pd, send_cq, recv_cq) = (self.pd, self.cq_handle, self.cq_handle);
        let spec = QpSpec {
            pd,
            send_cq,
            recv_cq,
            qp_type: IBV_QPT_RC,
            cap,
            ..Default::default()
        };
        let (_destroyed_on_return, _, _, response) = self.kernel.create_qp::<QpResponse>(&spec)?;
        let queue = WorkQueue::map(self.kernel, response.rq_key, response.num_rqe, None)?;
        Receives::new(queue).push(WAKE_UP_ID, &[], 0).map(drop)
    }
}

impl<const SIZE: usize> WorkQueue<SIZE> {
    /// The published entries that the kernel has not taken, oldest first.
    pub fn waiting(&self) -> impl Iterator<Item = u32> {
        let end = self.published.load(Relaxed);
        let count = (1..=self.capacity())
            .take_while(|&back| self.is_waiting(end.wrapping_sub(back)))
            .count();
        indices(end.wrapping_sub(count as u32), end)
    }

    pub fn has_waiting(&self) -> bool {
        self.is_waiting(self.published.load(Relaxed).wrapping_sub(1))
    }

    /// Completes what waits in the ring, then the entries at `staged`, which were never published.
    #[cold]
    pub fn flush(&self, staged: impl Iterator<Item = u32>) -> Result<()> {
        let Some(flusher @ Flusher { cq, .. }) = &self.flusher else {
            return Ok(());
        };
        let mut flushed = locked(&cq.flushed);
        let (before, staged_count) = (flushed.len(), staged.size_hint().0);
        require!(
            staged_count == 0 || before < cq.capacity() as usize,
            ENOMEM,
            "the QP has failed, and its CQ is full of flush errors"
        );
        flushed.try_reserve(self.waiting().count() + staged_count)?;
        for index in self.waiting().chain(staged) {
            let (opcode, status) = (self.control(index).opcode, SIW_WC_WR_FLUSH_ERR as u16);
            let control = CompletionControl {
                flags: 0,
                opcode,
                status,
                bytes: 0,
            };
            flushed.push_back(translate(
                self.slots.slot(index).read::<0, _>(),
                flusher.qp_num,
                control,
            ));
            self.set_control(index, EntryControl::default());
        }
        if flushed.len() > before {
            cq.has_flushed.store(true, SeqCst);
            if cq.is_armed()
                && let Err(error) = flusher.wake_sleeper()
            {
                log!(
                    Error,
                    "cannot raise an event for a flush error: {}",
                    error.cause()
                );
            }
        }
        Ok(())
    }

    /// Takes back the published entries from `first` on. False if they have been started on.
    pub fn withdraw(&self, first: u32) -> bool {
        let _no_flush_meanwhile = self
            .flusher
            .as_ref()
            .map(|flusher| locked(&flusher.cq.flushed));
        let untouched = self.is_waiting(first);
        if untouched {
            for index in indices(first, self.published.swap(first, Relaxed)) {
                self.set_control(index, EntryControl::default());
            }
        }
        untouched
    }

    pub fn close(&self) -> Result<()> {
        self.closed.store(true, Relaxed);
        after_publishing(|| self.flush(std::iter::empty()))
    }
}
