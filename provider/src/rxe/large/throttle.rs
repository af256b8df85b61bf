//! Keeps a deep work queue from flushing more than its shard holds.
//!
//! The kernel flushes every WQE that it can see in one go. So posts advance a producer index of our
//! own, and the kernel's follows it no further than `BUDGET` entries past those that had completed
//! when room was last made.

use std::sync::Mutex;
use std::sync::atomic::AtomicU32;

use triomphe::Arc;

use crate::abi::sys::{IBV_QPS_ERR, IBV_QPS_RTS};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::locked;
use crate::ring::order::Theirs;
use crate::rxe::queue::Queue;
use crate::rxe::shards::BUDGET;
use crate::rxe::shared_cq::SharedCq;

pub struct Throttle {
    /// The producer index as posts know it.
    pub producer: Arc<AtomicU32>,
    /// The ring as the kernel knows it.
    ring: Queue<0>,
    /// How many more WQEs the kernel may see.
    credit: Mutex<u32>,
    cq: Arc<SharedCq>,
    qp_handle: u32,
}

impl Throttle {
    pub(super) fn new(ring: Queue<0>, cq: Arc<SharedCq>, qp_handle: u32) -> Result<Self> {
        Ok(Self {
            producer: Arc::try_new(ring.outgoing().0.get().into())?,
            ring,
            credit: Mutex::new(BUDGET as u32),
            cq,
            qp_handle,
        })
    }

    /// Shows the kernel what the credit allows.
    #[cold]
    pub fn admit(&self) {
        self.spend(&mut locked(&self.credit));
    }

    /// For a QP in RESET, which completes nothing.
    pub fn admit_all(&self) {
        let _credit = locked(&self.credit);
        self.spend(&mut { u32::MAX });
    }

    /// True if it admitted any WQE.
    fn spend(&self, credit: &mut u32) -> bool {
        let (visible, _) = self.ring.outgoing();
        let waiting = (self.ring).distance(visible.get(), Theirs(&self.producer).get());
        let count = waiting.min(*credit);
        *credit -= count;
        visible.advance(self.ring.wrap(visible.get() + count));
        count != 0
    }

    /// Makes room in the CQ, and admits as many WQEs as have completed.
    pub(super) fn renew(&self) {
        let mut credit = locked(&self.credit);
        *credit = (BUDGET as u32).saturating_sub(self.ring.len());
        locked(&self.cq.shards).make_room(&self.cq.reader);
        let admitted = self.spend(&mut credit);
        drop(credit);
        if admitted && let Err(error) = self.wake(self.cq.reader.kernel) {
            info!("cannot go on with a deep queue: {}", error.cause());
        }
    }

    /// By ioctl only: a `write` would do harm if the program has closed the context meanwhile.
    fn wake(&self, kernel: Kernel) -> Result<()> {
        match kernel.qp_state(self.qp_handle)? {
            IBV_QPS_ERR => kernel.move_qp(self.qp_handle, IBV_QPS_ERR),
            IBV_QPS_RTS => kernel.ring_doorbell_by_ioctl(self.qp_handle),
            _ => Ok(()),
        }
    }
}
