//! A receive queue, a QP's own or a shared one.

use ferroce_engine::Record;
use ferroce_engine::arena::{OwnedRing, prefetch_to_write};
use ferroce_engine::methods::RING_NOW;
use ferroce_engine::qp::{self, Qp, Receive, ReceiveQueue};
use triomphe::Arc;

use super::context::{DirectContext, unmapped};
use crate::abi::sys::{IBV_QPS_ERR, ib_uverbs_modify_srq};
use crate::abi::verbs::Sge;
use crate::driver::ReceiveRing;
use crate::error::{Errno, Result};
use crate::kernel::Kernel;

const AHEAD: u32 = 8;

pub struct Receives {
    context: Arc<DirectContext>,
    queue: Record<ReceiveQueue>,
    ring: OwnedRing<Receive>,
    /// None for an SRQ.
    qp: Option<Record<Qp>>,
    /// The consumer index as it was last read. That is on another core.
    consumer: u32,
}

impl Receives {
    pub fn new(
        context: Arc<DirectContext>,
        queue: Record<ReceiveQueue>,
        qp: Option<Record<Qp>>,
    ) -> Result<Self> {
        let ring = OwnedRing::new(queue.arena(), &queue.receives).ok_or_else(unmapped)?;
        Ok(Self {
            context,
            queue,
            ring,
            qp,
            consumer: 0,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.ring.capacity()
    }

    /// Follows a resize, by this process or by a relative.
    #[cold]
    fn find_ring(&mut self) -> Result<()> {
        let find = || OwnedRing::new(self.queue.arena(), &self.queue.receives);
        if find().is_none() {
            self.context.extend()?;
        }
        self.ring = find().ok_or_else(unmapped)?;
        Ok(())
    }
}

impl ReceiveRing for Receives {
    #[inline]
    fn push(&mut self, wr_id: u64, sges: &[Sge], length: u32) -> Result<bool> {
        self.context.space()?;
        if !self.ring.is_at(&self.queue.receives) {
            self.find_ring()?;
        }
        let (index, capacity) = (self.queue.producer.get(), self.ring.capacity());
        if ReceiveQueue::distance(self.consumer, index) >= capacity {
            self.consumer = self.queue.consumer.word.get().index();
            if ReceiveQueue::distance(self.consumer, index) >= capacity {
                return Err(Errno::ENOMEM.into());
            }
        }
        let (receive, data) = self.ring.at(index);
        receive.wr_id.set(wr_id);
        receive.length.set(length);
        receive.num_sge.set(sges.len() as u32);
        qp::write_sges(data, sges);
        self.queue.producer.set(index.wrapping_add(1));
        // Senders have read that entry's line, and taking it back would hold up a later post.
        if ReceiveQueue::distance(self.consumer, index) + AHEAD < capacity {
            prefetch_to_write(self.ring.at(index.wrapping_add(AHEAD)).0);
        }
        // The device flushes once more a tick after the failure, for a post that this misses.
        if let Some(qp) = self.qp.as_ref().filter(|qp| qp.state.get() == IBV_QPS_ERR) {
            self.context
                .kernel
                .ring_direct_doorbell(RING_NOW, qp.qp_num.get());
        }
        Ok(false)
    }

    fn modify_srq(&mut self, kernel: Kernel, change: ib_uverbs_modify_srq) -> Result<u32> {
        kernel.modify_srq::<()>(&change)?;
        self.find_ring().map(|()| self.capacity())
    }
}
