//! The kernel's CQs behind one of the program's, and the backlog in front of them.

use std::collections::VecDeque;

use super::{BUDGET, HIGH_WATER};
use crate::abi::rxe::{MapInfo, receive};
use crate::abi::verbs::Completion;
use crate::error::Result;
use crate::kernel::{CqSpec, Kernel, Object};
use crate::ring::locked;
use crate::rxe::KERNEL_MAX_CQE;
use crate::rxe::completion::{self, CompletionQueue, SharedCq};
use crate::rxe::queue::{Queue, SharedQueue};

/// An emptied backlog keeps room for this many completions.
const BACKLOG_KEPT: usize = 1024;

/// A work queue that completes on a shard.
#[derive(Clone)]
pub enum Source {
    /// A QP's own queue, with this many slots.
    Own(u64),
    Srq(SharedQueue<{ receive::DATA }>),
}

impl Source {
    /// The kernel rounds a ring up to a power of two, with one slot to spare.
    pub fn own(depth: u32) -> Self {
        Self::Own((u64::from(depth) + 1).next_power_of_two())
    }
}

/// The work queues that complete on one shard.
#[derive(Default)]
struct Load {
    own_slots: u64,
    /// Each with the number of its QPs here.
    srqs: Vec<(SharedQueue<{ receive::DATA }>, u32)>,
}

impl Load {
    fn position(&self, srq: &SharedQueue<{ receive::DATA }>) -> Option<usize> {
        (self.srqs.iter()).position(|(known, _)| SharedQueue::ptr_eq(known, srq))
    }

    fn slots(&self) -> u64 {
        self.own_slots + self.srqs.iter().map(|(srq, _)| slots(srq)).sum::<u64>()
    }

    /// A queue too deep for any shard gets an empty one.
    fn has_room_for(&self, source: &Source) -> bool {
        let added = match source {
            Source::Own(slots) => *slots,
            Source::Srq(srq) if self.position(srq).is_some() => return true,
            Source::Srq(srq) => slots(srq),
        };
        self.slots() == 0 || self.slots() + added <= BUDGET
    }

    fn add(&mut self, source: &Source) -> Result<()> {
        match source {
            Source::Own(slots) => self.own_slots += slots,
            Source::Srq(srq) => match self.position(srq) {
                Some(position) => self.srqs[position].1 += 1,
                None => {
                    self.srqs.try_reserve(1)?;
                    self.srqs.push((srq.clone(), 1));
                }
            },
        }
        Ok(())
    }

    fn remove(&mut self, source: &Source) {
        match source {
            Source::Own(slots) => self.own_slots -= slots,
            Source::Srq(srq) => {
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

/// A CQ that the program does not know of. Its events name the one that the program does.
struct Hidden {
    handle: u32,
    ring: CompletionQueue,
    load: Load,
}

/// A shard, by its handle if it is hidden.
pub type ShardId = Option<u32>;

/// A CQ that is not large has only the first shard, whose load is kept in case of a resize.
pub struct Shards {
    spec: CqSpec,
    first_load: Load,
    /// Set once the CQ is large. It then stays so.
    first_ring: Option<CompletionQueue>,
    hidden: Vec<Hidden>,
    /// Completions taken from the shards and not yet polled.
    backlog: VecDeque<Completion>,
    capacity: usize,
    /// If the CQ was ever armed, whether the last time was for solicited completions only.
    armed: Option<bool>,
    was_armed_for_all: bool,
    failed_queues: u32,
    /// What the kernel reported for the hidden shards that are destroyed.
    events: [u32; 2],
}

impl Shards {
    pub fn new(spec: &CqSpec) -> Self {
        Self {
            spec: CqSpec {
                entries: KERNEL_MAX_CQE,
                ..*spec
            },
            first_load: Load::default(),
            first_ring: None,
            hidden: Vec::new(),
            backlog: VecDeque::new(),
            capacity: 0,
            armed: None,
            was_armed_for_all: false,
            failed_queues: 0,
            events: [0; 2],
        }
    }

    pub fn is_large(&self) -> bool {
        self.first_ring.is_some()
    }

    pub(super) fn make_large(&mut self, ring: &CompletionQueue, capacity: u32) {
        (self.first_ring, self.capacity) = (Some(ring.clone()), capacity as usize);
    }

    fn rings(&self) -> impl Iterator<Item = &CompletionQueue> {
        (self.first_ring.iter()).chain(self.hidden.iter().map(|shard| &shard.ring))
    }

    fn loads(&mut self) -> impl Iterator<Item = (ShardId, &mut Load)> {
        let hidden = (self.hidden.iter_mut()).map(|shard| (Some(shard.handle), &mut shard.load));
        std::iter::once((None, &mut self.first_load)).chain(hidden)
    }

    pub fn len(&self) -> usize {
        self.backlog.len() + self.rings().map(|ring| ring.len() as usize).sum::<usize>()
    }

    pub fn is_full(&self) -> bool {
        self.rings().any(Queue::is_full)
    }

    pub(super) fn is_overloaded(&mut self) -> bool {
        self.is_large() && self.loads().any(|(_, load)| load.slots() > BUDGET)
    }

    pub(super) fn attach(&mut self, cq: &SharedCq, source: &Source) -> Result<ShardId> {
        let is_large = self.is_large();
        let fitting = self
            .loads()
            .find(|(_, load)| !is_large || load.has_room_for(source));
        if let Some((id, load)) = fitting {
            return load.add(source).map(|()| id);
        }
        let mut load = Load::default();
        load.add(source)?;
        self.hidden.try_reserve(1)?;
        let (created, info) = cq.kernel.create_cq::<MapInfo>(&self.spec)?;
        let ring = Queue::map(cq.kernel, info)?;
        // The program may be asleep already. If not, this costs it one event too many.
        if self.armed.is_some() {
            cq.kernel.arm_cq(created.handle, !self.was_armed_for_all)?;
        }
        cq.header.set_trusted(false);
        let handle = created.keep();
        self.hidden.push(Hidden { handle, ring, load });
        Ok(Some(handle))
    }

    pub(super) fn detach(&mut self, shard: ShardId, source: &Source) {
        if let Some((_, load)) = self.loads().find(|(id, _)| *id == shard) {
            load.remove(source);
        }
    }

    pub fn take(
        &mut self,
        cq: &SharedCq,
        limit: usize,
        sink: impl FnMut(Completion),
    ) -> Result<()> {
        if self.backlog.len() < limit
            && let Err(error) = self.drain(cq)
            && self.backlog.is_empty()
        {
            return Err(error);
        }
        let count = limit.min(self.backlog.len());
        self.backlog.drain(..count).for_each(sink);
        if self.backlog.is_empty() {
            if self.backlog.capacity() > BACKLOG_KEPT {
                self.backlog = VecDeque::new();
            }
            cq.header.set_trusted(self.hidden.is_empty());
        }
        Ok(())
    }

    pub(super) fn make_room(&mut self, cq: &SharedCq) {
        if self.rings().any(|ring| ring.len() > HIGH_WATER)
            && let Err(error) = self.drain(cq)
        {
            log!(Error, "a large CQ may overflow: {}", error.cause());
        }
    }

    /// Moves the CQEs of every shard to the backlog, so that none waits behind a busier one.
    fn drain(&mut self, cq: &SharedCq) -> Result<()> {
        let hidden = self.hidden.iter().map(|shard| &shard.ring);
        for ring in self.first_ring.iter().chain(hidden) {
            let room = self.capacity.saturating_sub(self.backlog.len());
            let count = room.min(ring.len() as usize);
            if count != 0 {
                self.backlog.try_reserve(count)?;
                cq.header.set_trusted(false);
                cq.take_from(ring, count, |taken| self.backlog.push_back(taken));
            }
        }
        Ok(())
    }

    pub fn purge(&mut self, qp_num: u32) {
        self.backlog.retain(|kept| kept.qp_num != qp_num);
        self.rings()
            .for_each(|ring| completion::purge(ring, qp_num));
    }

    /// `handle` is the first shard's.
    pub fn arm(&mut self, kernel: Kernel, handle: u32, solicited_only: bool) -> Result<()> {
        let narrow = solicited_only && self.failed_queues == 0;
        std::iter::once(handle)
            .chain(self.hidden.iter().map(|shard| shard.handle))
            .try_for_each(|handle| kernel.arm_cq(handle, narrow))?;
        self.armed = Some(narrow);
        self.was_armed_for_all |= !narrow;
        Ok(())
    }

    /// The kernel raises no solicited event for a flush, as it should. So while a QP is known to
    /// have failed, or is about to, its CQs are armed for every completion.
    pub(super) fn set_failed(&mut self, kernel: Kernel, handle: u32, failed: bool) -> Result<()> {
        if !failed {
            self.failed_queues -= 1;
            return Ok(());
        }
        self.failed_queues += 1;
        match self.armed {
            Some(true) => self.arm(kernel, handle, false),
            _ => Ok(()),
        }
    }

    /// A shard that the kernel lets go has no QP, and so no completion either.
    pub fn destroy_hidden(&mut self, kernel: Kernel) -> Result<[u32; 2]> {
        while let Some(shard) = self.hidden.last() {
            let events = kernel.destroy(Object::Cq, shard.handle)?;
            self.events = [0, 1].map(|kind| self.events[kind].wrapping_add(events[kind]));
            self.hidden.pop();
        }
        Ok(self.events)
    }
}
