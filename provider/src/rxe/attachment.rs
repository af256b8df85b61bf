//! What ties a QP to its CQs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use triomphe::Arc;

use super::Rxe;
use super::completion::SharedCq;
use super::large::{Gate, LargeCqs, Placement, Source};
use super::queue::{Queue, SharedQueue};
use super::receive::ReceiveQueue;
use super::wqe::SendQueue;
use crate::abi::rxe::receive;
use crate::driver::Attached;
use crate::error::Result;
use crate::kernel::QpSpec;
use crate::regions::Regions;

/// Undone when it is dropped.
pub struct Attachment {
    pub large_cqs: Arc<LargeCqs>,
    /// Of the send queue, and of the receive queue.
    placements: [Placement; 2],
    gates: [Option<Arc<Gate>>; 2],
    failed: AtomicBool,
    recv_cq: Arc<SharedCq>,
    id: u64,
    /// The number of a UD QP.
    datagram_qp: Option<u32>,
}

impl Attachment {
    /// Puts into `spec` the kernel's CQs on which the QP is to complete.
    pub fn new(
        large_cqs: &Arc<LargeCqs>,
        spec: &mut QpSpec,
        attached: &Attached<'_, Rxe>,
    ) -> Result<Self> {
        let receives = match attached.srq {
            Some(srq) => Source::Srq(srq.clone()),
            None => Source::own(spec.cap.max_recv_wr),
        };
        let receives = Placement::new(attached.recv_cq, spec.recv_cq, receives)?;
        let sends = Placement::new(
            attached.send_cq,
            spec.send_cq,
            Source::own(spec.cap.max_send_wr),
        )?;
        (spec.send_cq, spec.recv_cq) = (sends.handle(), receives.handle());
        LargeCqs::start_thread_if_overloaded(large_cqs)?;
        Ok(Self {
            large_cqs: large_cqs.clone(),
            placements: [sends, receives],
            gates: [None, None],
            failed: false.into(),
            recv_cq: attached.recv_cq.clone(),
            id: spec.user_handle,
            datagram_qp: None,
        })
    }

    pub fn attach_sends(&mut self, queue: SendQueue, qp_handle: u32) -> Result<SendQueue> {
        self.attach(0, queue, qp_handle)
    }

    pub fn attach_receives(&mut self, queue: ReceiveQueue, qp_handle: u32) -> Result<ReceiveQueue> {
        self.attach(1, queue, qp_handle)
    }

    fn attach<const FIXED: usize>(
        &mut self,
        side: usize,
        queue: Queue<FIXED>,
        qp_handle: u32,
    ) -> Result<Queue<FIXED>> {
        self.gates[side] = self
            .large_cqs
            .gate(&self.placements[side], &queue, qp_handle)?;
        Ok((queue.completing_on(&self.large_cqs)).behind(self.gates[side].clone()))
    }

    /// Tells the CQs whether the QP is in ERR, or is about to be.
    pub fn set_failed(&self, failed: bool) {
        if self.failed.swap(failed, Relaxed) != failed {
            (self.placements.iter()).for_each(|placement| placement.set_failed(failed));
        }
    }

    /// A gate moves a QP from ERR to ERR, which must not undo another change of state.
    pub fn while_gates_rest<R>(&self, change_state: impl FnOnce() -> R) -> R {
        match self.has_gate() {
            true => self.large_cqs.while_gates_rest(change_state),
            false => change_state(),
        }
    }

    /// For a QP in RESET: shows the kernel all that was held back, for another reset to discard.
    /// False if it has no gate.
    pub fn open_gates(&self) -> bool {
        self.gates
            .iter()
            .flatten()
            .for_each(|gate| gate.admit_all());
        self.has_gate()
    }

    fn has_gate(&self) -> bool {
        self.gates.iter().any(Option::is_some)
    }

    pub fn receive_datagrams(
        &mut self,
        qp_num: u32,
        receives: SharedQueue<{ receive::DATA }>,
        regions: &Arc<Regions>,
    ) -> Result<()> {
        self.datagram_qp = Some(qp_num);
        self.recv_cq
            .datagram_qps
            .add(qp_num, self.id, receives, regions.clone())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.set_failed(false);
        for gate in self.gates.iter().flatten() {
            self.large_cqs.remove_gate(gate);
        }
        if let Some(qp_num) = self.datagram_qp {
            self.recv_cq.datagram_qps.remove(qp_num, self.id);
        }
    }
}
