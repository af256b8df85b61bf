//! What ties a QP to its CQs.

use triomphe::Arc;

use super::Rxe;
use super::completion::SharedCq;
use super::large::{LargeCqs, Placement, Source};
use super::queue::SharedQueue;
use crate::abi::rxe::receive;
use crate::driver::Attached;
use crate::error::Result;
use crate::kernel::QpSpec;

/// Undone when it is dropped.
pub struct Attachment {
    pub large_cqs: Arc<LargeCqs>,
    _placements: [Placement; 2],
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
        let receives = Placement::new(attached.recv_cq, receives)?;
        let sends = Placement::new(attached.send_cq, Source::own(spec.cap.max_send_wr))?;
        (spec.send_cq, spec.recv_cq) = (sends.handle(spec.send_cq), receives.handle(spec.recv_cq));
        LargeCqs::start_thread_if_overloaded(large_cqs)?;
        Ok(Self {
            large_cqs: large_cqs.clone(),
            _placements: [sends, receives],
            recv_cq: attached.recv_cq.clone(),
            id: spec.user_handle,
            datagram_qp: None,
        })
    }

    pub fn receive_datagrams(
        &mut self,
        qp_num: u32,
        receives: SharedQueue<{ receive::DATA }>,
    ) -> Result<()> {
        self.datagram_qp = Some(qp_num);
        self.recv_cq.datagram_qps.add(qp_num, self.id, receives)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(qp_num) = self.datagram_qp {
            self.recv_cq.datagram_qps.remove(qp_num, self.id);
        }
    }
}
