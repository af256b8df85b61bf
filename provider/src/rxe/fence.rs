//! Keeps a fence on a WQE only while a read or an atomic is ahead of it.
//!
//! From Linux 6.1 on, `rxe_wqe_is_fenced` waits for every read that was sent, even one behind the
//! fenced WQE, or that WQE itself. A retry goes back to the fence, which then waits for a read
//! that cannot be answered before it. So a fence is left out when it is posted, or lifted later:
//! at a doorbell, or by `fence_thread`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::wqe::{FLAGS, SendQueue, SendSlot, head};
use crate::abi::rxe::SendHead;
use crate::abi::sys::{IBV_SEND_FENCE, IBV_WR_RDMA_READ};
use crate::abi::verbs::{WR_ATOMIC_WRITE, WR_FLUSH};
use crate::request::Opcodes;
use crate::ring::{locked, to_word};

/// What a fence waits for.
pub const READS: Opcodes =
    Opcodes::of(&[IBV_WR_RDMA_READ, WR_ATOMIC_WRITE, WR_FLUSH]).and(Opcodes::ATOMICS);

/// Put in a WQE's `reserved` field, which the kernel does not read, to end later searches there.
const NO_READ_AHEAD: u32 = 1;

#[derive(Default)]
pub struct Fences {
    /// Held to set a fence or to lift them, so that none is lifted from a slot's next WQE.
    changing: Mutex<()>,
    /// The ring may hold a fenced WQE.
    published: AtomicBool,
    /// It may also hold a read that is fenced, or is behind a fence.
    read_behind: AtomicBool,
}

impl Fences {
    /// Fences the unpublished WQE at `index` if it needs that, and says whether it did.
    pub fn set(&self, queue: &SendQueue, index: u32) -> bool {
        let ahead = queue.distance(queue.outgoing().1.get(), index);
        let is_needed = (1..=ahead)
            .map(|back| head(queue.slot(index.wrapping_sub(back))))
            .find(|head| waits_or_reads(head) || head.reserved == NO_READ_AHEAD)
            .is_some_and(|head| waits_or_reads(&head));
        let slot = queue.slot(index);
        let mut head = head(slot);
        match is_needed {
            true => head.send_flags |= IBV_SEND_FENCE,
            false => head.reserved = NO_READ_AHEAD,
        }
        let _changing = locked(&self.changing);
        slot.write::<0, _>(head);
        is_needed
    }

    /// Called after a fenced WQE, or a read behind one, is published.
    #[cold]
    pub fn note_published(&self, read_behind: bool) {
        let _changing = locked(&self.changing);
        self.published.store(true, Relaxed);
        self.read_behind.fetch_or(read_behind, Relaxed);
    }

    pub fn may_deadlock(&self) -> bool {
        self.read_behind.load(Relaxed)
    }

    pub fn remain(&self) -> bool {
        self.published.load(Relaxed)
    }

    /// Lifts the fences that have no read ahead. If there were any, the doorbell is due.
    #[cold]
    pub fn lift(&self, queue: &SendQueue) -> bool {
        let _changing = locked(&self.changing);
        let (mut slots, mut lifted) = (queue.outstanding(), false);
        for slot in slots.by_ref() {
            if is_fenced(slot) {
                (slot.word::<FLAGS>()).fetch_and(!to_word([IBV_SEND_FENCE, 0]), Relaxed);
                lifted = true;
            }
            if READS.contains(head(slot).opcode) {
                break;
            }
        }
        if !slots.any(is_fenced) {
            self.published.store(false, Relaxed);
            self.read_behind.store(false, Relaxed);
        }
        lifted
    }
}

fn is_fenced(slot: SendSlot<'_>) -> bool {
    head(slot).send_flags & IBV_SEND_FENCE != 0
}

fn waits_or_reads(head: &SendHead) -> bool {
    READS.contains(head.opcode) || head.send_flags & IBV_SEND_FENCE != 0
}
