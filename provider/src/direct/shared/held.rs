//! Receives that wait to learn which path will use them, since the kernel gives none back.
//!
//! The oldest is either *taken* for a direct message, or *given* to the kernel for a message that
//! a sender has *asked* for. Whoever does either holds the cursor meanwhile.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::seal::Secret;
use crate::abi::rxe::Transfer;
use crate::abi::rxe::receive::{DATA, TRANSFER};
use crate::abi::verbs::Sge;
use crate::ring::{Slots, from_word};
use crate::rxe::receive::write_entry;

const HEAD: usize = 384;
const POSTED: usize = 0;
const CURSOR: usize = 128;
const ASKED: usize = 256;

/// Entries are the kernel's, with a seal in this word, which the kernel does not read.
const SEAL: usize = 1;
/// The most that rxe allows in a request.
pub const MOST_SGES: usize = 32;

const COUNT_BITS: u32 = 20;
const COUNT: u32 = (1 << COUNT_BITS) - 1;
/// The deepest queue that the cursor's counts can serve.
pub const MOST_RECEIVES: u32 = 1 << (COUNT_BITS - 2);

/// Holders other than a sender, which goes by its QP's number. The owner adds [`SEIZED`] to that.
pub const NOBODY: u32 = 0;
pub const SEIZED: u32 = 1 << 23;
const KERNEL: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// Counts the receives that have left by either way.
    used: u32,
    /// Also the producer index of the kernel's ring.
    pub given: u32,
    pub holder: u32,
}

impl Cursor {
    #[inline]
    fn from_word(word: u64) -> Self {
        let (used, given) = (word as u32 & COUNT, (word >> COUNT_BITS) as u32 & COUNT);
        Self {
            used,
            given,
            holder: (word >> (2 * COUNT_BITS)) as u32,
        }
    }

    #[inline]
    fn word(self) -> u64 {
        u64::from(self.used)
            | u64::from(self.given) << COUNT_BITS
            | u64::from(self.holder) << (2 * COUNT_BITS)
    }

    #[inline]
    pub fn after_taking(self) -> Self {
        Self {
            used: (self.used + 1) & COUNT,
            ..self
        }
    }

    pub fn after_giving(self) -> Self {
        Self {
            given: (self.given + 1) & COUNT,
            ..self.after_taking()
        }
    }

    /// The receives are the kernel's for good.
    #[inline]
    pub fn is_surrendered(self) -> bool {
        self.holder == KERNEL
    }
}

/// A private copy of an entry, checked against its seal.
pub struct Receive {
    words: [u64; DATA / 8 + 2 * MOST_SGES],
    used: usize,
    /// Counts all that its queue has had.
    pub number: u64,
}

impl Default for Receive {
    fn default() -> Self {
        Self {
            words: [0; _],
            used: DATA / 8,
            number: 0,
        }
    }
}

impl Receive {
    pub fn wr_id(&self) -> u64 {
        self.words[0]
    }

    pub fn length(&self) -> u32 {
        from_word::<[u32; 2]>(self.words[TRANSFER / 8])[0]
    }

    /// As the kernel's ring wants it.
    pub fn entry(&self) -> &[u64] {
        &self.words[..self.used]
    }

    #[inline]
    pub fn sges(&self) -> impl Iterator<Item = Sge> {
        self.entry()[DATA / 8..]
            .chunks_exact(2)
            .map(|words| sge(words[0], words[1]))
    }
}

#[inline]
pub fn sge(addr: u64, rest: u64) -> Sge {
    let [length, lkey] = from_word(rest);
    Sge { addr, length, lkey }
}

pub struct Held {
    slots: Slots<HEAD, DATA>,
    secret: Secret,
}

impl Held {
    /// The slots are as many and as long as those of the kernel's ring.
    pub fn new(slots: Slots<HEAD, DATA>, secret: Secret) -> Self {
        Self { slots, secret }
    }

    /// For the owner, before anyone else knows of the queue.
    pub fn start(&self, kernel_producer: u32) {
        self.word().store(
            Cursor {
                used: 0,
                given: kernel_producer,
                holder: NOBODY,
            }
            .word(),
            SeqCst,
        );
        self.ask(kernel_producer);
    }

    /// The offset of the kernel's entry at `producer` among its entries, and the next index.
    pub fn kernel_slot(&self, producer: u32) -> (u64, u32) {
        let mask = self.slots.mask();
        (
            u64::from(producer & mask) * self.slots.stride() as u64,
            (producer + 1) & mask,
        )
    }

    #[inline]
    fn word(&self) -> &AtomicU64 {
        self.slots.mapping.head().word::<CURSOR>()
    }

    #[inline]
    pub fn cursor(&self) -> Cursor {
        Cursor::from_word(self.word().load(SeqCst))
    }

    #[inline]
    fn posted(&self) -> u64 {
        self.slots.mapping.head().word::<POSTED>().load(SeqCst)
    }

    /// How many receives are here.
    #[inline]
    pub fn count(&self, cursor: Cursor) -> u32 {
        (self.posted() as u32).wrapping_sub(cursor.used) & COUNT
    }

    /// How many more the kernel needs.
    #[inline]
    pub fn owed(&self, cursor: Cursor) -> u32 {
        self.slots
            .mapping
            .header::<ASKED>()
            .load(SeqCst)
            .wrapping_sub(cursor.given)
            & COUNT
    }

    /// Whether the kernel needs a receive that is here. The owner posts and then asks this, and a
    /// sender asks for receives and then asks this, so one of them sees both.
    #[inline]
    pub fn is_due(&self, cursor: Cursor) -> bool {
        !cursor.is_surrendered() && self.owed(cursor) != 0 && self.count(cursor) != 0
    }

    pub fn ask(&self, receives: u32) {
        self.slots
            .mapping
            .header::<ASKED>()
            .fetch_add(receives, SeqCst);
    }

    /// For the owner, which has checked that there is room.
    #[inline]
    pub fn post(&self, wr_id: u64, sges: &[Sge], length: u32) {
        let number = self.posted();
        let slot = self.slots.slot(number as u32);
        write_entry(slot, wr_id, sges, length);
        let words = slot.words::<0>();
        let written = words
            .iter()
            .take(DATA / 8 + 2 * sges.len())
            .map(|word| word.load(Relaxed));
        words[SEAL].store(self.seal(number, written), Relaxed);
        self.slots
            .mapping
            .head()
            .word::<POSTED>()
            .store(number.wrapping_add(1), SeqCst);
    }

    #[inline]
    fn seal(&self, number: u64, words: impl Iterator<Item = u64>) -> u64 {
        self.secret.seal(
            number,
            words
                .enumerate()
                .filter(|&(index, _)| index != SEAL)
                .map(|(_, word)| word),
        )
    }

    /// The number of the oldest receive, or of the next if there is none.
    #[inline]
    pub fn oldest(&self, cursor: Cursor) -> u64 {
        let posted = self.posted();
        posted.wrapping_sub(((posted as u32).wrapping_sub(cursor.used) & COUNT).into())
    }

    /// Copies the oldest receive. None if there is none, or if it is garbage.
    #[inline]
    pub fn read(&self, cursor: Cursor, into: &mut Receive) -> Option<()> {
        (self.count(cursor) != 0).then_some(())?;
        into.number = self.oldest(cursor);
        let slot = self.slots.slot(into.number as u32);
        let sges = (slot.read::<TRANSFER, Transfer>().num_sge as usize).min(MOST_SGES);
        into.used = DATA / 8 + 2 * sges;
        let words = slot.words::<0>().get(..into.used)?;
        into.words
            .iter_mut()
            .zip(words)
            .for_each(|(to, from)| *to = from.load(Relaxed));
        (self.seal(into.number, into.entry().iter().copied()) == into.words[SEAL]).then_some(())
    }

    /// Takes the cursor for `holder`, if it is still as seen.
    #[inline]
    pub fn hold(&self, seen: Cursor, holder: u32) -> Option<Cursor> {
        let held = Cursor { holder, ..seen };
        self.word()
            .compare_exchange(seen.word(), held.word(), SeqCst, SeqCst)
            .is_ok()
            .then_some(held)
    }

    /// Takes the cursor for the owner, whoever has it.
    pub fn seize(&self) -> Cursor {
        let mark = u64::from(SEIZED) << (2 * COUNT_BITS);
        Cursor::from_word(self.word().fetch_or(mark, SeqCst) | mark)
    }

    /// Does nothing if the owner has seized the cursor: it then finds out what was done.
    #[inline]
    pub fn release(&self, held: Cursor, moved: Cursor) {
        let _ = self.word().compare_exchange(
            held.word(),
            Cursor {
                holder: NOBODY,
                ..moved
            }
            .word(),
            SeqCst,
            SeqCst,
        );
    }

    /// For the owner, which holds the cursor and has given away every receive.
    pub fn surrender(&self, cursor: Cursor) {
        self.word().store(
            Cursor {
                holder: KERNEL,
                ..cursor
            }
            .word(),
            SeqCst,
        );
    }
}
