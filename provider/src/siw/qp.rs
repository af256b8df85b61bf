//! What is done for a QP without its queues' locks: late flushes, changes of state, and finding
//! the request that failed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use triomphe::Arc;

use super::queue::WorkQueue;
use super::wqe;
use crate::abi::siw::{receive, send};
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{Diagnosis, DriverQp, OldestSend, Published, Queues};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::regions::LocalKeys;
use crate::request::Wqe;

pub struct SiwQp {
    kernel: Kernel,
    handle: u32,
    sends: Arc<WorkQueue<{ send::SIZE }>>,
    receives: Option<Arc<WorkQueue<{ receive::SIZE }>>>,
    /// Its SRQ's ring, if the QP's keys hold there too, which is so in one PD.
    srq: Option<Arc<WorkQueue<{ receive::SIZE }>>>,
    /// The program began to close the connection, after which the QP can only fail.
    disconnected: AtomicBool,
    /// Linux 6.1 leaves the state out of its answer to a query, so asking again is no use.
    state_is_hidden: AtomicBool,
}

impl SiwQp {
    pub fn new(
        kernel: Kernel,
        handle: u32,
        sends: Arc<WorkQueue<{ send::SIZE }>>,
        receives: Option<Arc<WorkQueue<{ receive::SIZE }>>>,
        srq: Option<Arc<WorkQueue<{ receive::SIZE }>>>,
    ) -> Self {
        Self {
            kernel,
            handle,
            sends,
            receives,
            srq,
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

/// The kernel gives one status for nearly every failure of a send, and another for a receive.
fn met_bad_key(cqe: &Completion, wqe: &Wqe, keys: LocalKeys<'_>) -> bool {
    keys.first_fault(wqe)
        .is_some_and(|(bad, _)| match cqe.status {
            IBV_WC_LOC_QP_OP_ERR => true,
            // Only if the message came as far as that SGE.
            IBV_WC_GENERAL_ERR => {
                let before = wqe.buffers().take_while(|&sge| sge != bad);
                before.map(|sge| u64::from(sge.length)).sum::<u64>() <= cqe.byte_len.into()
            }
            _ => false,
        })
}

impl DriverQp for SiwQp {
    /// `Sends::publish` rings for itself.
    fn ring_doorbell(&self) -> Result<Published> {
        self.kernel
            .ring_doorbell(self.handle)
            .map(|()| Published::MayNeedFlush)
    }

    fn flush_if_failed(&self, failure_seen: bool) -> Result<bool> {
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

    fn before_destroy(&self) {}

    fn needs_recheck(&self) -> bool {
        false
    }

    fn diagnose(&self, cqe: &Completion, queues: Queues, keys: LocalKeys<'_>) -> Diagnosis {
        if cqe.status == IBV_WC_WR_FLUSH_ERR {
            return Diagnosis::unchanged(cqe);
        }
        let wqe = if cqe.opcode & IBV_WC_RECV != 0 && queues.receive {
            (self.receives.as_ref().or(self.srq.as_ref()))
                .and_then(|queue| Some(wqe::read_receive(queue, wqe::find(queue, cqe.wr_id)?)))
        } else {
            wqe::find(&self.sends, cqe.wr_id).map(|index| wqe::read_send(&self.sends, index))
        };
        let has_bad_key = wqe.as_ref().is_some_and(|wqe| met_bad_key(cqe, wqe, keys));
        let status = if has_bad_key {
            IBV_WC_LOC_PROT_ERR
        } else {
            cqe.status
        };
        Diagnosis { status, wqe }
    }

    /// The kernel keeps to itself the WQEs that it has taken, so this is the first still waiting.
    fn oldest_send(&self) -> Option<OldestSend> {
        let position = self.sends.waiting().next()?;
        Some(OldestSend {
            awaits_receive: false,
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
