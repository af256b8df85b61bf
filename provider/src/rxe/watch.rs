//! Keeps a QP's posted requests moving where the kernel would leave them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::attachment::Attachment;
use super::doorbell::Requester;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use crate::abi::sys::*;
use crate::driver::{Published, QpWatch};
use crate::error::{Errno, Error, Result};
use crate::kernel::Kernel;

pub struct Watch {
    kernel: Kernel,
    handle: u32,
    requester: Requester,
    sends: SendQueue,
    receives: Option<ReceiveQueue>,
    doorbell_owed: AtomicBool,
    attachment: Attachment,
}

impl Watch {
    pub fn new(
        kernel: Kernel,
        handle: u32,
        requester: Requester,
        sends: SendQueue,
        receives: Option<ReceiveQueue>,
        attachment: Attachment,
    ) -> Self {
        Self {
            kernel,
            handle,
            requester,
            sends,
            receives,
            doorbell_owed: AtomicBool::new(false),
            attachment,
        }
    }

    fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.as_ref().is_none_or(ReceiveQueue::is_empty)
    }

    /// A published entry cannot be taken back, so the post stands unless the device is gone.
    #[cold]
    fn doorbell_failed(&self, error: Error) -> Result<Published> {
        if error.errno == Errno::EIO {
            return Err(error);
        }
        info!(
            "the doorbell failed and will be rung again: {}",
            error.cause()
        );
        self.doorbell_owed.store(true, Relaxed);
        Ok(Published::MaybeStranded)
    }
}

impl QpWatch for Watch {
    #[inline(always)]
    fn ring_doorbell(&self) -> Result<Published> {
        match self.kernel.ring_doorbell(self.handle) {
            Ok(()) if self.requester == Requester::IgnoresFailedQps && !self.sends.is_empty() => {
                Ok(Published::MaybeStranded)
            }
            Ok(()) => Ok(Published::Running),
            Err(error) => self.doorbell_failed(error),
        }
    }

    fn flush(&self, failure_seen: bool) -> Result<bool> {
        if self.is_idle() {
            return Ok(failure_seen);
        }
        if self.kernel.qp_state(self.handle)? == IBV_QPS_ERR {
            // The doorbell does not flush receives. Entering ERR again does.
            return self.kernel.move_qp(self.handle, IBV_QPS_ERR).map(|()| true);
        }
        if self.doorbell_owed.swap(false, Relaxed) {
            self.kernel
                .ring_doorbell(self.handle)
                .inspect_err(|_| self.doorbell_owed.store(true, Relaxed))?;
        }
        Ok(false)
    }

    fn modify(&self, change: &ib_uverbs_modify_qp) -> Result<()> {
        self.kernel.modify_qp(change)?;
        match (change.attr_mask & IBV_QP_STATE != 0).then_some(change.qp_state.into()) {
            // The kernel does not resume by itself the sends that were held in SQD.
            Some(IBV_QPS_RTS) if !self.sends.is_empty() => self.kernel.ring_doorbell(self.handle),
            // One reset is not enough. It takes the requester's position before it empties the
            // ring, so the wiped entries would run later; and a worker that is still flushing can
            // put the QP back in ERR. The first reset stops the worker, and the second one holds.
            Some(IBV_QPS_RESET) => self.kernel.move_qp(self.handle, IBV_QPS_RESET),
            Some(IBV_QPS_ERR) => {
                self.attachment.large_cqs.make_room_until(|| self.is_idle());
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
