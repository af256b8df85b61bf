//! What is done for a QP's posted requests without its queues' locks: the doorbell, late flushes,
//! changes of state, and finding out why a request failed.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use triomphe::Arc;

use super::attachment::Attachment;
use super::connections::{Connection, Ends};
use super::doorbell::Doorbell;
use super::fence_thread::FenceThread;
use super::last_ack;
use super::queue::SharedQueue;
use super::receive::ReceiveQueue;
use super::send::SendState;
use super::status::FailedReceive;
use super::wqe::{self, SendQueue};
use crate::abi::rxe::receive;
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{Diagnosis, DriverQp, OldestSend, Published, Queues};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::regions::LocalKeys;
use crate::ring::locked;

const PSN_MASK: u32 = (1 << 24) - 1;

pub struct RxeQp {
    pub(super) kernel: Kernel,
    pub(super) handle: u32,
    pub(super) qp_num: u32,
    pub(super) qp_type: ibv_qp_type,
    pub(super) doorbell: Doorbell,
    pub(super) sends: SendQueue,
    pub(super) send_state: Arc<SendState>,
    pub(super) receives: Option<ReceiveQueue>,
    pub(super) srq: Option<SharedQueue<{ receive::DATA }>>,
    /// Of an RC QP, from RTR until RESET.
    pub(super) connection: Mutex<Option<Connection>>,
    pub(super) fence_thread: Arc<FenceThread>,
    pub(super) attachment: Attachment,
}

impl RxeQp {
    fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.as_ref().is_none_or(ReceiveQueue::is_empty)
    }

    #[cold]
    fn lift_fences(&self) {
        let state = &self.send_state;
        state.fences.lift(&self.sends);
        if state.fences.may_deadlock()
            && let Err(error) =
                FenceThread::add(&self.fence_thread, self.handle, &self.sends, state)
        {
            log!(
                Error,
                "QP {}: a fenced request may hang until the next post: {}",
                self.qp_num,
                error.cause()
            );
        }
    }

    fn gives_up(&self) -> bool {
        let (state, query) = (&self.send_state, |mask| {
            self.kernel.query_qp(self.handle, mask)
        });
        let overdue = state.empty_writes.overdue(&self.sends, query);
        (overdue.map(|slot| state.failed.blame(slot, IBV_WC_RETRY_EXC_ERR))).is_some()
    }

    fn may_owe_an_ack(&self) -> bool {
        let Some(first_psn) = locked(&self.connection).as_ref().map(|it| it.rq_psn) else {
            return false;
        };
        (self
            .kernel
            .query_qp(self.handle, IBV_QP_STATE | IBV_QP_RQ_PSN))
        .is_ok_and(|now| u32::from(now.qp_state) != IBV_QPS_ERR && now.rq_psn != first_psn)
    }

    fn connect(&self, change: &ib_uverbs_modify_qp) {
        let connection = Connection {
            ends: Ends {
                qp_num: self.qp_num,
                dest_qp_num: change.dest_qp_num,
                dgid: change.dest.dgid,
            },
            sgid_index: change.dest.sgid_index,
            rq_psn: change.rq_psn & PSN_MASK,
        };
        *locked(&self.connection) = Some(connection.list(&self.send_state));
    }

    /// This can be known only of a peer in the same process.
    fn peer_never_invalidated(&self) -> bool {
        locked(&self.connection).as_ref().is_some_and(|connection| {
            (connection.local_peer()).is_some_and(|peer| !peer.has_invalidated.load(Relaxed))
                && self.kernel.query_gid(1, connection.sgid_index).ok()
                    == Some(connection.ends.dgid)
        })
    }

    fn diagnose_receive(&self, cqe: &Completion, keys: LocalKeys<'_>) -> Option<Diagnosis> {
        let srq = self.srq.as_ref().map(|ring| locked(ring).clone());
        if srq.is_some() && (self.qp_type, cqe.status) == (IBV_QPT_UC, IBV_WC_REM_INV_REQ_ERR) {
            // The kernel may go on waiting for the rest of this message, and drop every other.
            let _ = self.kernel.move_qp(self.handle, IBV_QPS_ERR);
        }
        let failed = FailedReceive {
            queue: srq.as_ref().or(self.receives.as_ref())?,
            qp_type: self.qp_type,
            is_shared: srq.is_some(),
            keys,
        };
        Some(failed.diagnose(cqe, || self.peer_never_invalidated()))
    }
}

impl DriverQp for RxeQp {
    #[inline(never)]
    fn ring_doorbell(&self) -> Result<Published> {
        if self.send_state.fences.remain() {
            self.lift_fences();
        }
        let published = self.doorbell.ring(&self.sends)?;
        Ok(match self.send_state.empty_writes.may_remain() {
            true => Published::MayNeedFlush,
            false => published,
        })
    }

    fn flush_if_failed(&self, failure_seen: bool) -> Result<bool> {
        if failure_seen {
            self.attachment.set_failed(true);
        }
        if self.is_idle() {
            return Ok(failure_seen);
        }
        if self.gives_up() || self.kernel.qp_state(self.handle)? == IBV_QPS_ERR {
            self.attachment.set_failed(true);
            // The doorbell does not flush receives. Entering ERR again does.
            return self.kernel.move_qp(self.handle, IBV_QPS_ERR).map(|()| true);
        }
        self.attachment.set_failed(false);
        self.doorbell.ring_if_owed().map(|()| false)
    }

    fn before_destroy(&self) {}

    fn needs_recheck(&self) -> bool {
        self.send_state.empty_writes.remain(&self.sends)
    }

    fn modify(&self, change: &ib_uverbs_modify_qp) -> Result<()> {
        let state = (change.attr_mask & IBV_QP_STATE != 0).then_some(change.qp_state.into());
        if matches!(state, Some(IBV_QPS_ERR | IBV_QPS_RESET)) && self.may_owe_an_ack() {
            last_ack::wait();
        }
        if state == Some(IBV_QPS_ERR) {
            self.attachment.set_failed(true);
        }
        (self.attachment).with_throttles_paused(|| self.kernel.modify_qp(change))?;
        match state {
            Some(IBV_QPS_RTR) if self.qp_type == IBV_QPT_RC => self.connect(change),
            // The kernel does not resume by itself the sends that were held in SQD.
            Some(IBV_QPS_RTS) if !self.sends.is_empty() => {
                self.kernel.ring_doorbell(self.handle)?
            }
            Some(IBV_QPS_RESET) => {
                *locked(&self.connection) = None;
                self.send_state.failed.reset();
                self.send_state.empty_writes.reset();
                if self.attachment.begin_reset() {
                    self.kernel.move_qp(self.handle, IBV_QPS_RESET)?;
                }
                // One reset is not enough. It takes the requester's position before it empties the
                // ring, so the wiped WQEs would run later; and a worker that is still flushing can
                // put the QP back in ERR. The first reset stops the worker, and the second holds.
                self.kernel.move_qp(self.handle, IBV_QPS_RESET)?;
                self.attachment.after_reset();
            }
            Some(IBV_QPS_ERR) => self.attachment.large_cqs.make_room_until(|| self.is_idle()),
            _ => {}
        }
        Ok(())
    }

    fn diagnose(&self, cqe: &Completion, queues: Queues, keys: LocalKeys<'_>) -> Diagnosis {
        let as_send = || (self.send_state.failed).diagnose(&self.sends, self.qp_type, cqe, keys);
        let may_be_receive = queues.receive && cqe.status != IBV_WC_WR_FLUSH_ERR;
        (queues.send.then(as_send).flatten())
            .or_else(|| may_be_receive.then(|| self.diagnose_receive(cqe, keys))?)
            .unwrap_or(Diagnosis::unchanged(cqe))
    }

    fn oldest_send(&self) -> Option<OldestSend> {
        let position = self.sends.outgoing().1.get();
        let slot = self.sends.outstanding().next()?;
        let transfer = wqe::send_transfer(slot);
        Some(OldestSend {
            awaits_receive: false,
            position,
            bytes_done: transfer.length.saturating_sub(transfer.resid),
            wqe: wqe::read_send(slot),
        })
    }
}
