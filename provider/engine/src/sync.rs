//! The words by which processes agree. All the ordering of the protocol is here, and `models`
//! runs this file under loom.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::atomic::{AtomicU32, AtomicU64, fence};

/// Orders the caller's stores before its loads. Where two sides each store and then look at what
/// the other stores, at least one of them sees the other.
#[inline]
fn store_then_load() {
    fence(SeqCst);
}

/// `store_then_load` after a locked instruction, which on x86-64 is such a fence itself.
#[inline]
fn exchange_then_load() {
    if cfg!(any(test, not(target_arch = "x86_64"))) {
        fence(SeqCst);
    }
}

/// A word that hands over what was written before it: a ring's index, or a key.
#[repr(transparent)]
#[derive(Default)]
pub struct Published(AtomicU32);

impl Published {
    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(Acquire)
    }

    #[inline]
    pub fn set(&self, value: u32) {
        self.0.store(value, Release);
    }

    /// For a store that its owner may yet make, or may have made and gone beyond.
    #[inline]
    pub fn replace(&self, old: u32, new: u32) -> bool {
        self.0.compare_exchange(old, new, AcqRel, Acquire).is_ok()
    }
}

#[repr(transparent)]
#[derive(Default)]
pub struct Counter(AtomicU32);

impl Counter {
    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Returns the count before.
    #[inline]
    pub fn add(&self, count: u32) -> u32 {
        self.0.fetch_add(count, Relaxed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    /// The executor is checking keys, and has changed nothing that another can see.
    Planning,
    /// It is about to copy, or is in the system call that does.
    Copying,
    /// It has consumed its receives. Its journal says what is left to store.
    Committed,
    /// It will start no copy, and cannot commit.
    Revoked,
}

/// A turn's number and its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn(u32);

impl Turn {
    #[inline]
    pub fn number(self) -> u32 {
        self.0 >> 3
    }

    #[inline]
    pub fn phase(self) -> Phase {
        match self.0 & 7 {
            0 => Phase::Idle,
            1 => Phase::Planning,
            2 => Phase::Copying,
            3 => Phase::Committed,
            _ => Phase::Revoked,
        }
    }

    #[inline]
    pub fn at(self, phase: Phase) -> Self {
        Self(self.0 & !7 | phase as u32)
    }
}

/// A turn slot's turn. The executor moves it forward, and the device can take it away.
#[repr(transparent)]
#[derive(Default)]
pub struct TurnWord(AtomicU32);

impl TurnWord {
    #[inline]
    pub fn get(&self) -> Turn {
        Turn(self.0.load(Acquire))
    }

    /// None if the slot is taken. A turn that begins after `revoke` looked sees whatever the device
    /// withdrew before that.
    #[inline]
    pub fn begin(&self) -> Option<Turn> {
        let turn = self.advance(self.get().at(Phase::Idle), Phase::Planning);
        exchange_then_load();
        turn
    }

    /// None if the turn was revoked.
    #[inline]
    pub fn advance(&self, turn: Turn, phase: Phase) -> Option<Turn> {
        let next = turn.at(phase);
        let moved = self.0.compare_exchange(turn.0, next.0, SeqCst, Acquire);
        moved.ok().map(|_| next)
    }

    #[inline]
    pub fn end(&self, turn: Turn) {
        self.0
            .store(turn.at(Phase::Idle).0.wrapping_add(8), Release);
    }

    /// Revokes the turn under way, unless it has committed. Returns it as it was.
    pub fn revoke(&self) -> Turn {
        store_then_load();
        let mut turn = self.get();
        // Each failure is a step of the executor's. After three the turn that we saw is over.
        for _ in 0..3 {
            let open = matches!(turn.phase(), Phase::Planning | Phase::Copying);
            if !open || self.advance(turn, Phase::Revoked).is_some() {
                return turn;
            }
            turn = self.get();
        }
        turn.at(Phase::Idle)
    }

    /// Whether what was just read of the journal is that of `turn`.
    pub fn is_still(&self, turn: Turn) -> bool {
        fence(Acquire);
        self.get() == turn
    }

    /// Comes between `begin` and the writing of the journal, for `is_still`.
    #[inline]
    pub fn before_journal(&self) {
        fence(Release);
    }
}

/// A receive queue's consumer index, and who is consuming.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Consumer(pub u64);

impl Consumer {
    pub const INDEX_MASK: u32 = (1 << 24) - 1;
    pub const NOBODY: u32 = 0;
    /// With a QP's number: the oldest receive holds the first part of that QP's message.
    pub const RESERVED: u32 = 1 << 23;

    /// The turn's number tells two holds by one turn slot apart.
    #[inline]
    pub fn new(index: u32, holder: u32, turn: u32) -> Self {
        let [index, holder] = [index, holder].map(|field| u64::from(field & Self::INDEX_MASK));
        Self(index | holder << 24 | u64::from(turn) << 48)
    }

    #[inline]
    pub fn index(self) -> u32 {
        self.0 as u32 & Self::INDEX_MASK
    }

    #[inline]
    pub fn holder(self) -> u32 {
        (self.0 >> 24) as u32 & Self::INDEX_MASK
    }

    /// After `count` receives, with a new holder.
    #[inline]
    pub fn advanced(self, count: u32, holder: u32) -> Self {
        Self::new(self.index() + count, holder, (self.0 >> 48) as u32)
    }
}

#[repr(transparent)]
#[derive(Default)]
pub struct ConsumerWord(AtomicU64);

impl ConsumerWord {
    #[inline]
    pub fn get(&self) -> Consumer {
        Consumer(self.0.load(Acquire))
    }

    #[inline]
    pub fn replace(&self, old: Consumer, new: Consumer) -> bool {
        let replaced = self.0.compare_exchange(old.0, new.0, AcqRel, Acquire);
        replaced.is_ok()
    }
}

/// A lock that is only ever tried, and that names its holder.
#[repr(transparent)]
#[derive(Default)]
pub struct Hold(AtomicU32);

impl Hold {
    #[inline]
    pub fn holder(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Fails with the present holder.
    #[inline]
    pub fn acquire(&self, holder: u32) -> Result<(), u32> {
        let acquired = self.0.compare_exchange(0, holder, Acquire, Relaxed);
        acquired.map(drop)
    }

    #[inline]
    pub fn release(&self) {
        self.0.store(0, Release);
    }
}

/// How soon the device will look at a send queue without a doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attention {
    None,
    /// At its next tick, to execute what the poster has left.
    Later,
    Now,
}

#[repr(transparent)]
#[derive(Default)]
pub struct AttentionWord(AtomicU32);

impl AttentionWord {
    /// Called after publishing. True if the caller has to ring the doorbell.
    #[inline]
    pub fn raise(&self, wanted: Attention) -> bool {
        store_then_load();
        let wanted = wanted as u32;
        self.0.load(Relaxed) < wanted && self.0.fetch_max(wanted, SeqCst) < wanted
    }

    /// Only the device calls this, and it looks at the queue once more afterwards.
    pub fn set(&self, attention: Attention) {
        self.0.swap(attention as u32, SeqCst);
        exchange_then_load();
    }
}

/// Whether a CQ is armed, under the count of events that it has raised.
#[repr(transparent)]
#[derive(Default)]
pub struct Notify(AtomicU32);

impl Notify {
    const SOLICITED: u32 = 1;
    const ANY: u32 = 2;
    const EVENT: u32 = 4;

    /// A completion that this misses is seen by the poll that follows.
    pub fn arm(&self, solicited_only: bool) {
        let bit = if solicited_only {
            Self::SOLICITED
        } else {
            Self::ANY
        };
        self.0.fetch_or(bit, SeqCst);
        exchange_then_load();
    }

    /// Called after publishing completions. True if that raised an event.
    #[inline]
    pub fn fire(&self, solicited: bool) -> bool {
        store_then_load();
        let wanted = Self::ANY | if solicited { Self::SOLICITED } else { 0 };
        let fired = |word: u32| (word & wanted != 0).then(|| (word & !3).wrapping_add(Self::EVENT));
        self.0.try_update(AcqRel, Relaxed, fired).is_ok()
    }

    /// How many events were raised since the count was `seen`, which is brought up to date.
    pub fn events_since(&self, seen: &mut u32) -> u32 {
        let count = self.0.load(Acquire) & !3;
        count.wrapping_sub(std::mem::replace(seen, count)) / Self::EVENT
    }
}
