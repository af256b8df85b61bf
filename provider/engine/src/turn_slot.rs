//! Where a program's threads keep the state of their turns. A turn slot is in shared memory so that
//! the device can end a turn whose thread is stopped or dead.

use crate::arena::{Arena, Padded, U32, U64};
use crate::cq::Subring;
use crate::plan::Pieces;
use crate::qp::ReceiveQueue;
use crate::sync::{Consumer, ConsumerWord, Phase, Turn, TurnWord};

pub const TURN_SLOTS: usize = 16;
/// The most requests in a turn.
pub const BATCH: usize = 64;
/// The holder's number of the device's own turn slot.
pub const DEVICE: u32 = Consumer::RESERVED - 1;

/// The number by which a queue names a turn slot that holds it.
pub fn holder(context: u32, turn_slot: u32) -> u32 {
    context * TURN_SLOTS as u32 + turn_slot + 1
}

/// The context and the turn slot of a holder.
pub fn of_holder(holder: u32) -> (u32, usize) {
    let number = holder.wrapping_sub(1);
    (number / TURN_SLOTS as u32, number as usize % TURN_SLOTS)
}

#[repr(C)]
pub struct TurnSlots {
    pub slots: [TurnSlot; TURN_SLOTS],
    pub scratch: [Scratch; TURN_SLOTS],
    /// The lock for atomics on this context's memory. The device keeps it if programs may make none.
    pub atomics: Padded<ConsumerWord>,
}

impl Arena {
    #[inline]
    pub fn turn_slots(&self) -> &TurnSlots {
        self.header()
    }
}

#[repr(C, align(128))]
pub struct TurnSlot {
    pub turn: TurnWord,
    /// The executor's address space, and its thread.
    pub space: U32,
    pub thread: U32,
    pub journal: Journal,
}

/// What a committed turn has yet to store at its responder.
#[repr(C)]
pub struct Journal {
    pub context: U32,
    pub receives: U32,
    pub tail: U32,
    pub queue: U64,
    pub consumer: U64,
    pub subring: U64,
}

/// A journal, as it was read.
#[derive(Clone, Copy)]
pub struct Commit {
    /// The responder's context.
    pub context: u32,
    pub receives: u32,
    /// The subring's tail before the turn.
    pub tail: u32,
    pub queue: u64,
    /// The queue's consumer word, as the turn holds it.
    pub consumer: Consumer,
    pub subring: u64,
}

impl TurnSlot {
    /// Begins a turn for an address space. None if the turn slot is taken.
    #[inline]
    pub fn begin(&self, space: u32) -> Option<Turn> {
        // Before the turn too, or the device might end it as that of a dead relative.
        if self.space.get() != space && self.turn.get().phase() == Phase::Idle {
            self.space.set(space);
        }
        self.turn.begin().inspect(|_| self.space.set(space))
    }

    #[inline]
    pub fn record(&self, commit: Commit) {
        let journal = &self.journal;
        self.turn.before_journal();
        journal.context.set(commit.context);
        journal.receives.set(commit.receives);
        journal.tail.set(commit.tail);
        journal.queue.set(commit.queue);
        journal.consumer.set(commit.consumer.0);
        journal.subring.set(commit.subring);
    }

    /// None if the committed `turn` is over.
    pub fn recorded(&self, turn: Turn) -> Option<Commit> {
        let journal = &self.journal;
        let commit = Commit {
            context: journal.context.get(),
            receives: journal.receives.get(),
            tail: journal.tail.get(),
            queue: journal.queue.get(),
            consumer: Consumer(journal.consumer.get()),
            subring: journal.subring.get(),
        };
        self.turn.is_still(turn).then_some(commit)
    }
}

impl Commit {
    /// Makes the stores for an executor that may be stopped, dead, or making them too. Returns the
    /// handle of the CQ, which may owe an event.
    pub fn finish(self, responder: &Arena) -> Option<u32> {
        let queue = responder.get::<ReceiveQueue>(self.queue)?;
        let subring = responder.get::<Subring>(self.subring)?;
        let receives = self.receives.min(BATCH as u32);
        let free = self.consumer.advanced(receives, Consumer::NOBODY);
        queue.consumer.word.replace(self.consumer, free);
        subring
            .tail
            .replace(self.tail, self.tail.wrapping_add(receives));
        Some(subring.cq_handle.get())
    }
}

/// The working memory of a turn.
#[repr(C, align(128))]
pub struct Scratch {
    pub local: Pieces,
    pub remote: Pieces,
    /// How far the turn has come after each request, for a copy that ends early.
    pub marks: [[U32; 6]; BATCH],
    /// The routing headers of datagrams.
    pub headers: [[U64; 5]; BATCH],
    /// The words that atomics change.
    pub values: [U64; BATCH],
    /// The local end of the byte that goes to or comes from the guard.
    pub guard_byte: [U64; 1],
}
