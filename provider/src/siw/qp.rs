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

pub struct SiwQp {
    kernel: Kernel,
    handle: u32,
    sends: Arc<WorkQueue<{ send::SIZE }>>,
    receives: Option<Arc<WorkQueue<{ receive::SIZE }>>>,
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
    fn oldest_send(&self) -> Option<OldestSend> {
        let position = self.sends.waiting().next()?;
        Some(OldestSend {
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
