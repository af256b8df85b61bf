//! A turn's hold on the responder's receive queue.

use super::{Job, Stop};
use crate::arena::Ring;
use crate::qp::{Receive, ReceiveQueue};
use crate::sync::Consumer;

/// The responder's receive queue, while the turn holds it.
pub struct Receives<'a> {
    pub queue: &'a ReceiveQueue,
    pub ring: Ring<'a, Receive>,
    pub held: Consumer,
    pub posted: u32,
    /// The oldest receive has the first part of this QP's oldest message.
    pub resumed: bool,
}

impl<'a> Receives<'a> {
    #[inline]
    pub fn hold(job: &Job<'a>) -> Result<Self, Stop> {
        let arena = job.responder.arena;
        let queue: &ReceiveQueue = arena
            .get(job.responder.qp.receives.get())
            .ok_or(Stop::Declined)?;
        let found = queue.consumer.word.get();
        let resumed = found.holder() == Consumer::RESERVED | job.qp.qp_num.get();
        let held = Consumer::new(found.index(), job.holder, job.turn.number());
        if !(resumed || found.holder() == Consumer::NOBODY)
            || !queue.consumer.word.replace(found, held)
        {
            return Err(Stop::Busy);
        }
        // Only now, since a resize replaces the ring while it holds the queue.
        let Some(ring) = arena.ring::<Receive>(&queue.receives) else {
            queue.consumer.word.replace(held, found);
            return Err(Stop::Declined);
        };
        // A copy that has fallen behind the consumer looks like more than the ring holds.
        let known = ReceiveQueue::distance(held.index(), queue.consumer.known.get());
        let posted = if known > ring.capacity() { 0 } else { known };
        Ok(Self {
            queue,
            ring,
            held,
            posted,
            resumed,
        })
    }

    #[inline]
    pub fn release(&self, count: u32, holder: u32) {
        let consumer = &self.queue.consumer;
        consumer.known.set(self.held.index() + self.posted);
        consumer
            .word
            .replace(self.held, self.held.advanced(count, holder));
    }
}

impl ReceiveQueue {
    /// Called after consuming. Gives the SRQ's handle if that took it below its limit.
    #[inline]
    pub fn cross_limit(&self) -> Option<u32> {
        let limit = self.limit.get();
        (limit != 0 && self.posted() < limit && self.limit.replace(limit, 0))
            .then(|| self.handle.get())
    }
}
