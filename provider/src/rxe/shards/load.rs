//! How many completions the work queues of a shard can make.

use super::BUDGET;
use crate::abi::rxe::receive;
use crate::error::Result;
use crate::ring::locked;
use crate::rxe::queue::SharedQueue;

/// A work queue that completes on a shard.
#[derive(Clone)]
pub enum WorkQueue {
    /// A QP's own queue, with this many slots.
    Own(u64),
    Srq(SharedQueue<{ receive::DATA }>),
}

impl WorkQueue {
    /// The kernel rounds a ring up to a power of two, with one slot to spare.
    pub fn own(depth: u32) -> Self {
        Self::Own((u64::from(depth) + 1).next_power_of_two())
    }
}

/// The work queues that complete on one shard.
#[derive(Default)]
pub struct Load {
    own_slots: u64,
    /// Each with the number of its QPs here.
    srqs: Vec<(SharedQueue<{ receive::DATA }>, u32)>,
}

impl Load {
    fn position(&self, srq: &SharedQueue<{ receive::DATA }>) -> Option<usize> {
        (self.srqs.iter()).position(|(known, _)| SharedQueue::ptr_eq(known, srq))
    }

    pub fn slots(&self) -> u64 {
        self.own_slots + self.srqs.iter().map(|(srq, _)| slots(srq)).sum::<u64>()
    }

    /// A queue too deep for any shard gets an empty one.
    pub fn has_room_for(&self, queue: &WorkQueue) -> bool {
        let added = match queue {
            WorkQueue::Own(slots) => *slots,
            WorkQueue::Srq(srq) if self.position(srq).is_some() => return true,
            WorkQueue::Srq(srq) => slots(srq),
        };
        self.slots() == 0 || self.slots() + added <= BUDGET
    }

    pub fn add(&mut self, queue: &WorkQueue) -> Result<()> {
        match queue {
            WorkQueue::Own(slots) => self.own_slots += slots,
            WorkQueue::Srq(srq) => match self.position(srq) {
                Some(position) => self.srqs[position].1 += 1,
                None => {
                    self.srqs.try_reserve(1)?;
                    self.srqs.push((srq.clone(), 1));
                }
            },
        }
        Ok(())
    }

    pub fn remove(&mut self, queue: &WorkQueue) {
        match queue {
            WorkQueue::Own(slots) => self.own_slots -= slots,
            WorkQueue::Srq(srq) => {
                if let Some(position) = self.position(srq) {
                    self.srqs[position].1 -= 1;
                }
                self.srqs.retain(|&(_, qps)| qps != 0);
            }
        }
    }
}

fn slots(srq: &SharedQueue<{ receive::DATA }>) -> u64 {
    u64::from(locked(srq).capacity()) + 1
}
