//! The word through which a sender enters a QP, and by which the owner shuts it out.
//!
//! A sender checks and copies during a *turn*. The owner first changes what the checks read and
//! then looks for a turn; the sender first takes its turn and then checks. All of these accesses
//! are sequentially consistent, so the owner sees the turn or the sender sees the change.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::direct::{os, wait};

/// The QP takes part in the direct path. Once cleared, it is never set again.
pub const OPEN: u64 = 1;
/// It has reached RTR, and its connection is published.
pub const RECEIVING: u64 = 2;
pub const MAY_WRITE: u64 = 4;
pub const MAY_READ: u64 = 8;
/// The turn was taken away, and can deliver nothing.
const REVOKED: u64 = 16;

const THREAD_SHIFT: u32 = 6;
const THREAD: u64 = ((1 << 22) - 1) << THREAD_SHIFT;
const ONE_TURN: u64 = 1 << 28;
const TURNS: u64 = 0xfff * ONE_TURN;
const DELIVERED_SHIFT: u32 = 40;
/// Messages are counted modulo this.
pub const MESSAGES: u32 = 1 << (64 - DELIVERED_SHIFT);

#[derive(Clone, Copy)]
pub struct Gate<'a>(pub &'a AtomicU64);

/// Ends when dropped.
pub struct Turn<'a> {
    gate: Gate<'a>,
    entered: u64,
}

impl<'a> Gate<'a> {
    #[inline]
    pub fn allows(self, flags: u64) -> bool {
        self.0.load(SeqCst) & flags == flags
    }

    /// How many messages have been delivered.
    #[inline]
    pub fn delivered(self) -> u32 {
        (self.0.load(SeqCst) >> DELIVERED_SHIFT) as u32
    }

    /// Takes a turn, if the gate has all of `flags`.
    #[inline]
    pub fn enter(self, flags: u64) -> Option<Turn<'a>> {
        let thread = (u64::from(os::this_thread()) << THREAD_SHIFT) & THREAD;
        let entering = |word: u64| {
            (word & !(THREAD | TURNS | REVOKED)) | thread | (word.wrapping_add(ONE_TURN) & TURNS)
        };
        let before = self.0.fetch_update(SeqCst, SeqCst, |word| {
            (word & flags == flags).then(|| entering(word))
        });
        Some(Turn {
            gate: self,
            entered: before.ok()?,
        })
    }

    pub fn set(self, flags: u64) {
        self.0.fetch_or(flags, SeqCst);
    }

    pub fn clear(self, flags: u64) {
        self.0.fetch_and(!flags, SeqCst);
    }

    /// Returns once the turn that is under way, if any, can move no further byte.
    ///
    /// A running sender is simply waited for. A stopped one would be waited for for ever, so
    /// `move_guard` makes the copy that it has prepared fail. It may have gone on and begun that
    /// copy just before, which is why the wait comes again.
    pub fn await_turn(self, move_guard: impl FnOnce()) {
        let seen = self.0.load(SeqCst);
        let same_turn = |word: u64| (word ^ seen) & (THREAD | TURNS) == 0;
        let over = || !same_turn(self.0.load(SeqCst));
        if seen & THREAD == 0 || wait::until(wait::MOMENT, over) {
            return;
        }
        let thread = ((seen & THREAD) >> THREAD_SHIFT) as u32;
        wait::while_running(thread, over);
        if self
            .0
            .fetch_update(SeqCst, SeqCst, |word| {
                same_turn(word).then_some(word | REVOKED)
            })
            .is_ok()
        {
            move_guard();
            wait::while_running(thread, over);
            // It is harmless now, and a dead sender would never end it.
            let _ = self.0.fetch_update(SeqCst, SeqCst, |word| {
                same_turn(word).then_some(word & !THREAD)
            });
        }
    }
}

impl Turn<'_> {
    /// The number of the message that this turn may deliver.
    #[inline]
    pub fn message(&self) -> u32 {
        (self.entered >> DELIVERED_SHIFT) as u32
    }

    /// Ends the turn and delivers that message in one step, unless the turn was revoked.
    #[inline]
    pub fn deliver(self) -> bool {
        let delivering = |word: u64| {
            (word & REVOKED == 0).then(|| (word & !THREAD).wrapping_add(1 << DELIVERED_SHIFT))
        };
        let delivered = self.gate.0.fetch_update(SeqCst, SeqCst, delivering).is_ok();
        if delivered {
            std::mem::forget(self);
        }
        delivered
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.gate.clear(THREAD | REVOKED);
    }
}
