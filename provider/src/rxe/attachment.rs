//! What ties a QP to its CQs: its shards, its throttles, and its entry among the UD QPs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use triomphe::Arc;

use super::Rxe;
use super::large::{LargeCqs, Pacer, ShardLink};
use super::queue::{Queue, SharedQueue};
use super::receive::ReceiveQueue;
use super::shards::WorkQueue;
use super::shared_cq::SharedCq;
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
    links: [ShardLink; 2],
    pub pacers: [Pacer; 2],
    failed: AtomicBool,
    recv_cq: Arc<SharedCq>,
    /// Tells the QP from a later one that has the same number.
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
            Some(srq) => WorkQueue::Srq(srq.clone()),
            None => WorkQueue::own(spec.cap.max_recv_wr),
        };
        let receives = ShardLink::new(attached.recv_cq, spec.recv_cq, receives)?;
        let sends = ShardLink::new(
            attached.send_cq,
            spec.send_cq,
            WorkQueue::own(spec.cap.max_send_wr),
        )?;
        (spec.send_cq, spec.recv_cq) = (sends.handle(), receives.handle());
        LargeCqs::start_thread_if_overloaded(large_cqs)?;
        Ok(Self {
            large_cqs: large_cqs.clone(),
            links: [sends, receives],
            pacers: [(); 2].map(|()| Pacer::unthrottled(large_cqs.clone())),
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
        let throttle = self
            .large_cqs
            .throttle(&self.links[side], &queue, qp_handle)?;
        let producer = throttle.as_ref().map(|throttle| throttle.producer.clone());
        self.pacers[side].throttle = throttle;
        Ok(queue.with_private_producer(producer))
    }

    /// Tells the CQs whether the QP is in ERR, or is about to be.
    pub fn set_failed(&self, failed: bool) {
        if self.failed.swap(failed, Relaxed) != failed {
            (self.links.iter()).for_each(|link| link.set_failed(failed));
        }
    }

    /// A throttle moves a QP from ERR to ERR, which must not undo another change of state.
    pub fn with_throttles_paused<R>(&self, change_state: impl FnOnce() -> R) -> R {
        match self.has_throttle() {
            true => self.large_cqs.with_throttles_paused(change_state),
            false => change_state(),
        }
    }

    /// For a QP that has just entered RESET. True if the kernel was shown WQEs that a throttle had
    /// held back, which another reset has to discard.
    pub fn begin_reset(&self) -> bool {
        self.set_failed(false);
        (self.pacers.iter().flat_map(|pacer| &pacer.throttle))
            .for_each(|throttle| throttle.admit_all());
        self.has_throttle()
    }

    /// Called once the kernel has emptied the QP's queues.
    pub fn after_reset(&self) {
        if let Some(qp_num) = self.datagram_qp {
            self.recv_cq.reader.datagram_qps.skip_discarded(qp_num);
        }
    }

    fn has_throttle(&self) -> bool {
        self.pacers.iter().any(|pacer| pacer.throttle.is_some())
    }

    pub fn receive_datagrams(
        &mut self,
        qp_num: u32,
        receives: SharedQueue<{ receive::DATA }>,
        regions: &Arc<Regions>,
    ) -> Result<()> {
        self.datagram_qp = Some(qp_num);
        self.recv_cq
            .reader
            .datagram_qps
            .add(qp_num, self.id, receives, regions.clone())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.set_failed(false);
        for throttle in self.pacers.iter().flat_map(|pacer| &pacer.throttle) {
            self.large_cqs.remove_throttle(throttle);
        }
        if let Some(qp_num) = self.datagram_qp {
            self.recv_cq.reader.datagram_qps.remove(qp_num, self.id);
        }
    }
}
