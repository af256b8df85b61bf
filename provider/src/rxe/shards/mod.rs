//! The kernel's CQs behind one of the program's, and the backlog in front of them.

mod load;

use std::collections::VecDeque;

use self::load::Load;
pub use self::load::WorkQueue;
use super::cqe::{self, CqReader, CqRing};
use crate::abi::rxe::MapInfo;
use crate::abi::verbs::Completion;
use crate::error::Result;
use crate::kernel::{CqSpec, Kernel, Object};
use crate::rxe::KERNEL_MAX_CQE;
use crate::rxe::queue::Queue;

/// How these two keep a shard from overflowing is argued in `large`.
const HIGH_WATER: u32 = KERNEL_MAX_CQE / 8;
pub const BUDGET: u64 = (KERNEL_MAX_CQE - HIGH_WATER) as u64 / 2;
/// An emptied backlog keeps room for this many completions.
const BACKLOG_KEPT: usize = 1024;

/// A CQ that the program does not know of. Its events name the one that the program does.
struct HiddenShard {
    handle: u32,
    ring: CqRing,
    load: Load,
}

/// A shard, by its handle if it is hidden.
pub type ShardId = Option<u32>;

#[derive(Clone, Copy, PartialEq)]
enum Arming {
    Never,
    Solicited,
    All,
}

/// A CQ that is not large has only the first shard, whose load is kept in case of a resize.
pub struct Shards {
    spec: CqSpec,
    first_load: Load,
    /// Set once the CQ is large. It then stays so.
    first_ring: Option<CqRing>,
    hidden: Vec<HiddenShard>,
    /// CQEs taken from the shards and not yet polled, with the kernel's own flags.
    backlog: VecDeque<Completion>,
    capacity: usize,
    /// How the kernel's CQs were last armed.
    armed: Arming,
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
            armed: Arming::Never,
            was_armed_for_all: false,
            failed_queues: 0,
            events: [0; 2],
        }
    }

    pub fn is_large(&self) -> bool {
        self.first_ring.is_some()
    }

    pub fn make_large(&mut self, ring: &CqRing, capacity: u32) {
        (self.first_ring, self.capacity) = (Some(ring.clone()), capacity as usize);
    }

    fn rings(&self) -> impl Iterator<Item = &CqRing> {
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

    pub fn is_overloaded(&mut self) -> bool {
        self.is_large() && self.loads().any(|(_, load)| load.slots() > BUDGET)
    }

    pub fn attach(&mut self, cq: &CqReader, queue: &WorkQueue) -> Result<ShardId> {
        let is_large = self.is_large();
        let fitting = self
            .loads()
            .find(|(_, load)| !is_large || load.has_room_for(queue));
        if let Some((id, load)) = fitting {
            return load.add(queue).map(|()| id);
        }
        let mut load = Load::default();
        load.add(queue)?;
        self.hidden.try_reserve(1)?;
        let (created, info) = cq.kernel.create_cq::<MapInfo>(&self.spec)?;
        let ring = Queue::map(cq.kernel, info)?;
        // The program may be asleep already. If not, this costs it one event too many.
        if self.armed != Arming::Never {
            cq.kernel.arm_cq(created.handle, !self.was_armed_for_all)?;
        }
        cq.header.set_trusted(false);
        let handle = created.keep();
        self.hidden.push(HiddenShard { handle, ring, load });
        Ok(Some(handle))
    }

    pub fn detach(&mut self, shard: ShardId, queue: &WorkQueue) {
        if let Some((_, load)) = self.loads().find(|(id, _)| *id == shard) {
            load.remove(queue);
        }
    }

    /// Removes the oldest completion.
    pub fn take_one(&mut self, cq: &CqReader) -> Result<Option<Completion>> {
        if self.backlog.is_empty()
            && let Err(error) = self.drain(cq)
            && self.backlog.is_empty()
        {
            return Err(error);
        }
        let oldest = self.backlog.pop_front();
        if self.backlog.is_empty() {
            if self.backlog.capacity() > BACKLOG_KEPT {
                self.backlog = VecDeque::new();
            }
            cq.header.set_trusted(self.hidden.is_empty());
        }
        Ok(oldest)
    }

    pub fn make_room(&mut self, cq: &CqReader) {
        if self.rings().any(|ring| ring.len() > HIGH_WATER)
            && let Err(error) = self.drain(cq)
        {
            log!(Error, "a large CQ may overflow: {}", error.cause());
        }
    }

    /// Moves the CQEs of every shard to the backlog, so that none waits behind a busier one.
    fn drain(&mut self, cq: &CqReader) -> Result<()> {
        let hidden = self.hidden.iter().map(|shard| &shard.ring);
        for ring in self.first_ring.iter().chain(hidden) {
            let room = self.capacity.saturating_sub(self.backlog.len());
            let count = room.min(ring.len() as usize);
            if count != 0 {
                self.backlog.try_reserve(count)?;
                cq.header.set_trusted(false);
                cq.oldest(ring, count)
                    .take(|slot| self.backlog.push_back(slot.read::<0, _>()));
            }
        }
        Ok(())
    }

    pub fn purge(&mut self, qp_num: u32) {
        self.backlog.retain(|kept| kept.qp_num != qp_num);
        self.rings().for_each(|ring| cqe::purge(ring, qp_num));
    }

    /// `handle` is the first shard's.
    pub fn arm(&mut self, kernel: Kernel, handle: u32, solicited_only: bool) -> Result<()> {
        let solicited_only = solicited_only && self.failed_queues == 0;
        std::iter::once(handle)
            .chain(self.hidden.iter().map(|shard| shard.handle))
            .try_for_each(|handle| kernel.arm_cq(handle, solicited_only))?;
        self.armed = if solicited_only {
            Arming::Solicited
        } else {
            Arming::All
        };
        self.was_armed_for_all |= !solicited_only;
        Ok(())
    }

    /// A flush should raise a solicited event, and the kernel raises none. So while a QP is known to
    /// have failed, or is about to, its CQs are armed for every completion.
    pub fn set_failed(&mut self, kernel: Kernel, handle: u32, failed: bool) -> Result<()> {
        if !failed {
            self.failed_queues -= 1;
            return Ok(());
        }
        self.failed_queues += 1;
        match self.armed {
            Arming::Solicited => self.arm(kernel, handle, false),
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
