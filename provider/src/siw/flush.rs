//! Flush errors for requests posted to a failed QP. `siw` flushes its rings as the QP fails and
//! never again, so the later ones are made here.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use triomphe::Arc;

use super::completion::{SharedCq, translate};
use super::queue::{WorkQueue, indices};
use super::receive::Receives;
use super::wqe;
use crate::abi::siw::{CompletionControl, EntryControl, QpResponse, receive, send};
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{Diagnosis, Outstanding, Published, QpWatch, Queues, ReceiveRing};
use crate::error::Result;
use crate::kernel::{Kernel, QpSpec};
use crate::regions::LocalKeys;
use crate::ring::locked;
use crate::ring::order::after_publishing;

/// The `wr_id` of the hidden receive that wakes a sleeper: an arbitrary number that is no address.
pub const WAKE_UP_ID: u64 = 0x9d4f_e77a_0c31_b265;

/// Where one ring's flush errors go.
pub struct Flusher {
    pub kernel: Kernel,
    pub pd: u32,
    pub qp_num: u32,
    pub cq_handle: u32,
    pub cq: Arc<SharedCq>,
}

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
    fn waiting(&self) -> impl Iterator<Item = u32> {
        let end = self.published.load(Relaxed);
        let count = (1..=self.capacity())
            .take_while(|&back| self.is_waiting(end.wrapping_sub(back)))
            .count();
        indices(end.wrapping_sub(count as u32), end)
    }

    fn has_waiting(&self) -> bool {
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

    fn close(&self) -> Result<()> {
        self.closed.store(true, Relaxed);
        after_publishing(|| self.flush(std::iter::empty()))
    }
}

pub struct Watch {
    kernel: Kernel,
    handle: u32,
    sends: Arc<WorkQueue<{ send::SIZE }>>,
    receives: Option<Arc<WorkQueue<{ receive::SIZE }>>>,
    /// The program began to close the connection, after which the QP can only fail.
    disconnected: AtomicBool,
    /// Linux 6.1 leaves the state out of its answer to a query, so asking again is no use.
    state_is_hidden: AtomicBool,
}

impl Watch {
    pub fn new(
        kernel: Kernel,
        handle: u32,
        sends: Arc<WorkQueue<{ send::SIZE }>>,
        receives: Option<Arc<WorkQueue<{ receive::SIZE }>>>,
    ) -> Self {
        Self {
            kernel,
            handle,
            sends,
            receives,
            disconnected: false.into(),
            state_is_hidden: false.into(),
        }
    }

    fn kernel_says_failed(&self) -> Result<bool> {
        if self.state_is_hidden.load(Relaxed) {
            return Ok(false);
        }
        let state = self.kernel.qp_state(self.handle)?;
        self.state_is_hidden.store(state == IBV_QPS_RESET, Relaxed);
        Ok(state == IBV_QPS_ERR)
    }

    fn close(&self) -> Result<()> {
        self.sends.close()?;
        self.receives
            .as_ref()
            .map_or(Ok(()), |receives| receives.close())
    }
}

impl QpWatch for Watch {
    /// `Sends::publish` rings for itself.
    fn ring_doorbell(&self) -> Result<Published> {
        self.kernel
            .ring_doorbell(self.handle)
            .map(|()| Published::MayNeedFlush)
    }

    fn flush(&self, failure_seen: bool) -> Result<bool> {
        if !self.sends.has_waiting()
            && !self
                .receives
                .as_ref()
                .is_some_and(|queue| queue.has_waiting())
        {
            return Ok(failure_seen);
        }
        // An iWARP QP never leaves ERR, so one sign of failure is proof.
        let failed =
            failure_seen || self.disconnected.load(Relaxed) || self.kernel_says_failed()?;
        if failed {
            // This waits for a flush that the kernel has under way, so that ours come after it.
            self.kernel.move_qp(self.handle, IBV_QPS_ERR)?;
            self.close()?;
        }
        Ok(failed)
    }

    fn needs_another_look(&self) -> bool {
        false
    }

    fn diagnose(&self, cqe: &Completion, queues: Queues, _: LocalKeys<'_>) -> Diagnosis {
        if cqe.status == IBV_WC_WR_FLUSH_ERR {
            return Diagnosis::unchanged(cqe);
        }
        let wqe = if cqe.opcode & IBV_WC_RECV != 0 && queues.receive {
            (self.receives.as_ref())
                .and_then(|queue| Some(wqe::read_receive(queue, wqe::find(queue, cqe.wr_id)?)))
        } else {
            wqe::find(&self.sends, cqe.wr_id).map(|index| wqe::read_send(&self.sends, index))
        };
        Diagnosis {
            status: cqe.status,
            wqe,
        }
    }

    /// The kernel keeps to itself the WQEs that it has taken, so this is the first still waiting.
    fn oldest_send(&self) -> Option<Outstanding> {
        let position = self.sends.waiting().next()?;
        Some(Outstanding {
            position,
            bytes_done: 0,
            wqe: wqe::read_send(&self.sends, position),
        })
    }

    fn modify(&self, change: &ib_uverbs_modify_qp) -> Result<()> {
        self.kernel.modify_qp(change)?;
        match (change.attr_mask & IBV_QP_STATE != 0).then_some(change.qp_state.into()) {
            Some(IBV_QPS_ERR) => return self.close(),
            Some(IBV_QPS_SQD | IBV_QPS_SQE) => self.disconnected.store(true, Relaxed),
            _ => {}
        }
        Ok(())
    }
}
