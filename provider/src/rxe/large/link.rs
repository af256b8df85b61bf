//! What a work queue does for the CQ that it completes on.

use triomphe::Arc;

use super::LargeCqs;
use super::throttle::Throttle;
use crate::error::Result;
use crate::ring::locked;
use crate::rxe::queue::Queue;
use crate::rxe::shards::{ShardId, WorkQueue};
use crate::rxe::shared_cq::SharedCq;

/// One work queue's place on a shard of a CQ, until it is dropped.
pub struct ShardLink {
    pub(super) cq: Arc<SharedCq>,
    /// The handle by which the program knows the CQ.
    public: u32,
    shard: ShardId,
    queue: WorkQueue,
}

impl ShardLink {
    pub fn new(cq: &Arc<SharedCq>, public: u32, queue: WorkQueue) -> Result<Self> {
        let shard = locked(&cq.shards).attach(&cq.reader, &queue)?;
        Ok(Self {
            cq: cq.clone(),
            public,
            shard,
            queue,
        })
    }

    /// The kernel's CQ for this queue.
    pub fn handle(&self) -> u32 {
        self.shard.unwrap_or(self.public)
    }

    /// Called when the QP enters or leaves ERR.
    pub fn set_failed(&self, failed: bool) {
        if let Err(error) =
            locked(&self.cq.shards).set_failed(self.cq.reader.kernel, self.public, failed)
        {
            info!("cannot arm a CQ for flush errors: {}", error.cause());
        }
    }
}

impl Drop for ShardLink {
    fn drop(&mut self) {
        locked(&self.cq.shards).detach(self.shard, &self.queue);
    }
}

/// What a post does so that no large CQ overflows.
#[derive(Clone)]
pub struct Pacer {
    pub large_cqs: Arc<LargeCqs>,
    /// For a queue that is too deep for the kernel's CQ.
    pub throttle: Option<Arc<Throttle>>,
}

impl Pacer {
    pub fn unthrottled(large_cqs: Arc<LargeCqs>) -> Self {
        Self {
            large_cqs,
            throttle: None,
        }
    }

    /// Called before the WQE at `index` is written.
    #[inline]
    pub fn before_writing<const FIXED: usize>(&self, queue: &Queue<FIXED>, index: u32) {
        if queue.wrap(index) == 0 {
            std::hint::cold_path();
            self.large_cqs.make_room();
        }
    }

    /// Called after the producer index has advanced.
    #[inline]
    pub fn after_publishing(&self) {
        if let Some(throttle) = &self.throttle {
            throttle.admit();
        }
    }
}
