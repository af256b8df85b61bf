//! Adding CQEs to a subring.

use ferroce_abi::verbs::Completion;

use super::{Cq, Cqe, Subring, first_lines};
use crate::arena::{Arena, Ring, U64, prefetch_to_write};

/// Why a producer cannot add a CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Subring,
    Cq,
}

/// A subring's producer, which stages CQEs beyond the tail and then publishes them.
pub struct Producer<'a> {
    arena: &'a Arena,
    pub subring: &'a Subring,
    pub cq: &'a Cq,
    ring: Ring<'a, Cqe>,
    pub tail: u32,
    pub staged: u32,
    room: u32,
    ticketed: u32,
}

impl<'a> Producer<'a> {
    #[inline]
    pub fn new(arena: &'a Arena, subring: &'a Subring) -> Option<Self> {
        Some(Self {
            arena,
            subring,
            cq: arena.get(subring.cq.get())?,
            ring: arena.ring(&subring.cqes)?,
            tail: subring.producer.tail.get(),
            staged: 0,
            room: 0,
            ticketed: 0,
        })
    }

    /// Makes sure that there is room for one more.
    #[inline]
    pub fn reserve(&mut self) -> Result<(), Full> {
        if self.staged < self.room {
            return Ok(());
        }
        let (own, capacity) = (&self.subring.producer, self.cq.capacity.get());
        let in_subring =
            || (self.ring.capacity()).saturating_sub(self.tail.wrapping_sub(own.head.get()));
        let in_cq = || capacity.saturating_sub(self.cq.count_at_most(own.consumed.get()));
        self.room = in_subring().min(in_cq());
        if self.staged < self.room {
            return Ok(());
        }
        own.head.set(self.subring.head.get());
        own.consumed.set(self.cq.consumed.count.get());
        let in_cq = match in_cq() {
            room if room > self.staged => room,
            _ => capacity.saturating_sub(self.cq.count(self.arena)),
        };
        self.room = in_subring().min(in_cq);
        match self.staged {
            staged if staged < self.room => Ok(()),
            staged if staged < in_cq => Err(Full::Subring),
            _ => Err(Full::Cq),
        }
    }

    /// Asks for the cache lines of an entry that is yet to be staged, if it is free.
    #[inline]
    pub fn prefetch(&self, ahead: u32) {
        let index = self.tail.wrapping_add(self.staged + ahead);
        if index.wrapping_sub(self.subring.producer.head.get()) < self.ring.capacity() {
            first_lines(self.ring.at(index), prefetch_to_write);
        }
    }

    /// The entry that `stage` will count.
    #[inline]
    pub fn next(&self) -> (&'a Cqe, &'a [U64]) {
        self.ring.at(self.tail.wrapping_add(self.staged))
    }

    #[inline]
    pub fn stage(&mut self, completion: &Completion) -> &'a Cqe {
        let (cqe, _) = self.next();
        cqe.store(completion);
        self.staged += 1;
        cqe
    }

    /// Stages a CQE whose message has been written behind it.
    #[inline]
    pub fn stage_inline(&mut self, completion: &Completion, key: u32, address: u64) {
        let (cqe, own) = (self.stage(completion), &self.subring.producer);
        cqe.inline_length.set(completion.byte_len);
        cqe.key.set(key);
        cqe.address.set(address);
        let lowest = if own.highest.get() == 0 {
            address
        } else {
            own.lowest.get()
        };
        own.lowest.set(lowest.min(address));
        own.highest
            .set((own.highest.get()).max(address.saturating_add(completion.byte_len.into())));
    }

    /// Whether a message that waits in this subring is for any of these bytes.
    #[inline]
    pub fn has_message_for(&self, address: u64, length: u32) -> bool {
        let (own, end) = (
            &self.subring.producer,
            address.saturating_add(length.into()),
        );
        if address >= own.highest.get() || end <= own.lowest.get() {
            return false;
        }
        let head = self.subring.head.get();
        let count = self.tail.wrapping_add(self.staged).wrapping_sub(head);
        let mut waiting = (0..count.min(self.ring.capacity()))
            .map(|position| self.ring.at(head.wrapping_add(position)).0)
            .map(|cqe| (cqe.address.get(), u64::from(cqe.inline_length.get())))
            .filter(|&(_, length)| length != 0)
            .peekable();
        if waiting.peek().is_none() {
            own.highest.set(0);
        }
        waiting.any(|(start, length)| start < end && address < start.saturating_add(length))
    }

    /// Gives the staged CQEs their place in the CQ's order.
    #[inline]
    pub fn take_tickets(&mut self) {
        if self.staged != 0 {
            let first = self.cq.tickets.issued.add(self.staged);
            for position in 0..self.staged {
                let (cqe, _) = self.ring.at(self.tail.wrapping_add(position));
                cqe.ticket.set(first.wrapping_add(position));
            }
            self.ticketed = self.staged;
        }
    }

    /// Publishes the first `count` CQEs, and drops the others.
    #[inline]
    pub fn publish(&mut self, count: u32) {
        if count != 0 {
            self.tail = self.tail.wrapping_add(count);
            self.subring.tail.set(self.tail);
            self.subring.producer.tail.set(self.tail);
        }
        if self.ticketed > count {
            self.cq.tickets.abandoned.add(self.ticketed - count);
        }
        (self.staged, self.room, self.ticketed) = (0, 0, 0);
    }

    /// Called after publishing. Gives the CQ's handle if that raised an event.
    #[inline]
    pub fn notify(&self, solicited: bool) -> Option<u32> {
        (self.cq.has_channel.get() != 0 && self.cq.notify.fire(solicited))
            .then(|| self.subring.cq_handle.get())
    }
}
