//! Turns the kernel's error statuses into those of hardware, where the evidence leaves no doubt.

use std::sync::Mutex;

use super::receive::ReceiveQueue;
use super::wqe::{self, STATE_ERROR, SendQueue, SendSlot};
use crate::abi::rxe::Transfer;
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::Diagnosis;
use crate::regions::LocalKeys;
use crate::request::{MAX_MESSAGE, Operands, Wqe};
use crate::ring::locked;

/// The opcode of a datagram that is over the MTU. The kernel fails it, as it does any write on UD.
pub const OVERSIZE_DATAGRAM: u32 = IBV_WR_RDMA_WRITE;

/// The send WQE that failed the QP. The kernel stores the status in it, but from Linux 6.12 on a
/// failure in the requester gives it a flush error like the rest.
#[derive(Default)]
pub struct FailedSend(Mutex<Search>);

#[derive(Default)]
struct Search {
    found: Option<Failure>,
    /// The ring was searched after its flush began, so no failure is still to come.
    is_final: bool,
    is_reported: bool,
}

struct Failure {
    wqe: Wqe,
    status: ibv_wc_status,
    in_requester: bool,
}

impl Failure {
    fn of(slot: SendSlot<'_>) -> Option<Self> {
        let progress = wqe::progress(slot);
        (!matches!(progress.status, IBV_WC_SUCCESS | IBV_WC_WR_FLUSH_ERR)).then(|| Self {
            wqe: wqe::read_send(slot),
            status: progress.status,
            in_requester: progress.state == STATE_ERROR,
        })
    }

    /// A CQE names its WQE by `wr_id` alone. Of flushed ones that share it, the first is taken.
    fn explains(&self, cqe: &Completion) -> bool {
        let is_hidden = self.in_requester && cqe.status == IBV_WC_WR_FLUSH_ERR;
        self.wqe.wr_id == cqe.wr_id && (self.status == cqe.status || is_hidden)
    }
}

impl FailedSend {
    /// Called before a slot whose WQE has a status is used again.
    #[cold]
    pub fn save(&self, slot: SendSlot<'_>) {
        let mut search = locked(&self.0);
        if search.found.is_none() {
            search.found = Failure::of(slot);
        }
    }

    /// Called before we fail the QP on account of this WQE, which the kernel then merely flushes.
    pub fn blame(&self, slot: SendSlot<'_>, status: ibv_wc_status) {
        locked(&self.0).found = Some(Failure {
            wqe: wqe::read_send(slot),
            status,
            in_requester: true,
        });
    }

    pub fn reset(&self) {
        *locked(&self.0) = Search::default();
    }

    /// The failure, if this is its CQE. It is given out once.
    fn take(&self, queue: &SendQueue, cqe: &Completion) -> Option<Failure> {
        let mut search = locked(&self.0);
        if search.is_reported {
            return None;
        }
        let is_flush = cqe.status == IBV_WC_WR_FLUSH_ERR;
        if !(is_flush && search.is_final) {
            let mut failures = queue.every_slot().filter_map(Failure::of);
            let found = failures.find(|it| it.explains(cqe) || is_flush && it.in_requester);
            search.found = found.or(search.found.take());
            search.is_final |= is_flush;
        }
        let failure = search.found.take_if(|failure| failure.explains(cqe));
        search.is_reported = failure.is_some();
        failure
    }

    /// None unless this is the CQE of the send that failed.
    pub fn diagnose(
        &self,
        queue: &SendQueue,
        qp_type: ibv_qp_type,
        cqe: &Completion,
        keys: LocalKeys<'_>,
    ) -> Option<Diagnosis> {
        let Failure {
            mut wqe, status, ..
        } = self.take(queue, cqe)?;
        let request = wqe.send.as_mut()?;
        let status = match (status, request.opcode) {
            (_, OVERSIZE_DATAGRAM) if qp_type == IBV_QPT_UD => {
                (request.opcode, request.operands) = (IBV_WR_SEND, Operands::None);
                IBV_WC_LOC_LEN_ERR
            }
            (IBV_WC_LOC_QP_OP_ERR, IBV_WR_LOCAL_INV) => IBV_WC_MW_BIND_ERR,
            // The kernel says the same of a missing route or address handle.
            (IBV_WC_LOC_QP_OP_ERR, _) if keys.first_fault(&wqe).is_some() => IBV_WC_LOC_PROT_ERR,
            _ => status,
        };
        Some(Diagnosis {
            status,
            wqe: Some(wqe),
        })
    }
}

/// What is known about a receive that completed with an error other than a flush.
pub struct FailedReceive<'a> {
    pub queue: &'a ReceiveQueue,
    pub qp_type: ibv_qp_type,
    pub is_shared: bool,
    pub keys: LocalKeys<'a>,
}

impl FailedReceive<'_> {
    /// `peer_never_invalidated` is asked only if the status depends on it.
    pub fn diagnose(
        &self,
        cqe: &Completion,
        peer_never_invalidated: impl FnOnce() -> bool,
    ) -> Diagnosis {
        // The failed WQE is one of these, unless more than `max_recv_wr` were left unpolled.
        let slots = || {
            (self.queue.every_slot()).filter(|&slot| {
                let Transfer {
                    length, num_sge, ..
                } = wqe::receive_transfer(slot);
                slot.read::<0, u64>() == cqe.wr_id && (length, num_sge) != (0, 0)
            })
        };
        let wqes = || slots().map(wqe::read_receive);
        let every =
            |holds: &dyn Fn(&Wqe) -> bool| wqes().next().is_some() && wqes().all(|wqe| holds(&wqe));
        let has_bad_key = |wqe: &Wqe| self.keys.first_fault(wqe).is_some();
        // Kernels that work on the WQE in place leave `cur_sge` past the last SGE.
        let overflowed = slots().find(|&slot| {
            let transfer = wqe::receive_transfer(slot);
            transfer.cur_sge >= transfer.num_sge.max(1)
        });
        let is_unbounded = self.is_shared || self.qp_type == IBV_QPT_RC;

        let status = match cqe.status {
            IBV_WC_LOC_QP_OP_ERR if is_unbounded && !every(&|wqe| wqe.length >= MAX_MESSAGE) => {
                IBV_WC_LOC_PROT_ERR
            }
            IBV_WC_LOC_QP_OP_ERR if every(&has_bad_key) => IBV_WC_LOC_PROT_ERR,
            IBV_WC_LOC_QP_OP_ERR if every(&|wqe| self.keys.all_valid(wqe)) => IBV_WC_LOC_LEN_ERR,
            // The kernel says the same of a bad key to invalidate, and on UC of a lost packet.
            IBV_WC_REM_INV_REQ_ERR
                if self.qp_type == IBV_QPT_UD
                    || overflowed.is_some()
                    || peer_never_invalidated() =>
            {
                IBV_WC_LOC_LEN_ERR
            }
            // A write with an immediate, which took a receive and had a bad rkey.
            IBV_WC_REM_ACCESS_ERR => IBV_WC_LOC_ACCESS_ERR,
            status => status,
        };
        let wqe = match status {
            IBV_WC_LOC_PROT_ERR => wqes().find(has_bad_key),
            _ => overflowed.map(wqe::read_receive).or_else(|| {
                let first = wqes().next()?;
                every(&|wqe| wqe.length == first.length).then_some(first)
            }),
        };
        Diagnosis { status, wqe }
    }
}
