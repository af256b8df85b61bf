//! Receive queues, a QP's own and shared ones.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ferroce_abi::sys::*;
use ferroce_engine::qp::{self, Receive};
use ferroce_engine::sync::Consumer;
use nix::errno::Errno;

use super::events::Events;
use super::heap::{Owned, RingBlock};
use super::{Card, Context, Kind, Object, Pd, limits};
use crate::{Result, require};

pub struct ReceiveQueue {
    pub(super) context: Rc<Context>,
    pub record: Owned<qp::ReceiveQueue>,
    pub(super) ring: RefCell<RingBlock>,
    pub max_sge: u32,
}

pub struct Srq {
    pub queue: Rc<ReceiveQueue>,
    _pd: Rc<Pd>,
    pub(super) events: Events,
    /// The limit was set, and its event has yet to be raised.
    armed: Cell<bool>,
}

/// Has room to spare, so that a program that keeps `depth` receives posted seldom has to look at
/// the consumer index, which is on another core.
fn ring(context: &Context, depth: u32, max_sge: u32) -> Result<RingBlock> {
    require(
        depth <= limits::QUEUE_DEPTH && max_sge <= limits::SGES,
        Errno::EINVAL,
    )?;
    (context.heap).ring::<Receive>((depth + depth / 8).min(limits::QUEUE_DEPTH), max_sge * 16)
}

impl ReceiveQueue {
    pub(super) fn new(context: &Rc<Context>, pd: &Pd, depth: u32, max_sge: u32) -> Result<Self> {
        let (ring, record) = (
            ring(context, depth, max_sge)?,
            context.heap.record::<qp::ReceiveQueue>()?,
        );
        ring.describe(&record.receives);
        record.pd.set(pd.handle);
        Ok(Self {
            context: context.clone(),
            record,
            ring: ring.into(),
            max_sge,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.ring.borrow().entries
    }
}

impl Object for Srq {
    const KIND: Kind = Kind::Srq;
}

impl Srq {
    /// Called after receives were consumed.
    pub(super) fn report_limit(&self) {
        if self.queue.record.limit.get() == 0 && self.armed.replace(false) {
            self.events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
        }
    }
}

impl Card {
    /// Runs `work` with the index of the oldest receive and their count, while nobody else can
    /// consume. It returns how many it consumed.
    pub(super) fn with_receives(
        &mut self,
        queue: &ReceiveQueue,
        work: impl FnOnce(u32, u32) -> u32,
    ) {
        let consumer = &queue.record.consumer;
        if let Some(held) = self.seize(&consumer.word) {
            let consumed = work(held.index(), queue.record.posted().min(queue.capacity()));
            consumer.known.set(held.index() + consumed);
            consumer
                .word
                .replace(held, held.advanced(consumed, Consumer::NOBODY));
        }
    }

    /// As on a card, the limit is armed only by a later change.
    pub fn create_srq(
        &mut self,
        context: &Rc<Context>,
        pd: Rc<Pd>,
        depth: u32,
        max_sge: u32,
        events: Events,
    ) -> Result<(u32, Rc<Srq>)> {
        require(depth != 0, Errno::EINVAL)?;
        self.objects.add(context, |handle| {
            let queue = ReceiveQueue::new(context, &pd, depth, max_sge.max(1))?;
            queue.record.handle.set(handle);
            Ok(Srq {
                queue: queue.into(),
                _pd: pd,
                events,
                armed: Cell::new(false),
            })
        })
    }

    pub fn modify_srq(&mut self, srq: &Srq, change: &ib_uverbs_modify_srq) -> Result<()> {
        let (queue, given) = (&srq.queue, |bit| change.attr_mask & bit != 0);
        let limit = if given(IBV_SRQ_LIMIT) {
            change.srq_limit
        } else {
            queue.record.limit.get()
        };
        if given(IBV_SRQ_MAX_WR) {
            // The program posts nothing meanwhile, so the count can only fall.
            require(
                change.max_wr >= limit.max(queue.record.posted()).max(1),
                Errno::EINVAL,
            )?;
            let (arena, new) = (
                queue.context.arena(),
                ring(&queue.context, change.max_wr, queue.max_sge)?,
            );
            self.with_receives(queue, |first, posted| {
                let old = queue.ring.replace(new);
                let new = queue.ring.borrow();
                if let (Some(from), Some(to)) = (
                    arena.ring::<Receive>(&old.shape()),
                    arena.ring::<Receive>(&new.shape()),
                ) {
                    for index in first..first + posted {
                        let ((from, from_sges), (to, to_sges)) = (from.at(index), to.at(index));
                        to.wr_id.set(from.wr_id.get());
                        to.length.set(from.length.get());
                        to.num_sge.set(from.num_sge.get());
                        to_sges
                            .iter()
                            .zip(from_sges)
                            .for_each(|(to, from)| to.set(from.get()));
                    }
                }
                new.describe(&queue.record.receives);
                0
            });
        }
        if given(IBV_SRQ_LIMIT) {
            require(limit <= queue.capacity(), Errno::EINVAL)?;
            srq.report_limit();
            srq.armed.set(limit != 0);
            queue.record.limit.set(limit);
        }
        Ok(())
    }
}
