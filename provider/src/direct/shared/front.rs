//! The first part of an arena: whether its process lives, how to wake it, its guard, its keys.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use super::keys::{self, Keys};
use super::seal::Secret;
use crate::direct::arena::Place;
use crate::direct::os::{self, RandomPage, Span};
use crate::ring::Slots;

pub const HEAD: usize = 256;
const HELPER: usize = 0;
const GUARD: usize = 8;
const IDENTITY: usize = 16;
const BELL: usize = 128;

/// Why the helper thread is woken.
pub const LOOK_AT_CQS: u32 = 1;
pub const LOOK_AT_QPS: u32 = 2;
pub const LOOK_AT_KEYS: u32 = 4;

/// The guard's word has the page's address in its low half, and a seal in its high half.
const GUARD_ADDRESS_BITS: u32 = 32;

#[derive(Clone)]
pub struct Front(pub Slots<HEAD, { keys::ENTRY }>);

impl Front {
    pub const PLACE: Place = Place {
        offset: 0,
        count: keys::ENTRIES,
        stride: keys::ENTRY as u32,
    };

    pub fn keys(&self, secret: Secret) -> Keys {
        Keys::new(self.0.clone(), secret)
    }

    /// Holds the helper thread's id for as long as the context is open and its process lives.
    #[inline]
    pub fn helper(&self) -> &AtomicU32 {
        self.0.mapping.header::<HELPER>()
    }

    pub fn has_helper(&self) -> bool {
        self.helper().load(SeqCst) & libc::FUTEX_TID_MASK != 0
    }

    pub fn bell(&self) -> &AtomicU32 {
        self.0.mapping.header::<BELL>()
    }

    /// Wakes even if the bell was set: whoever set it may have died before waking.
    pub fn ring(&self, reason: u32) {
        self.bell().fetch_or(reason, SeqCst);
        os::wake(self.bell());
    }

    /// What two contexts must have in common.
    pub fn set_identity(&self, secret: Secret, identity: [u64; 2]) {
        secret.store(self.0.mapping.head().words::<IDENTITY>(), 0, identity);
    }

    pub fn identity(&self, secret: Secret) -> Option<[u64; 2]> {
        secret.load(self.0.mapping.head().words::<IDENTITY>(), 0)
    }

    pub fn set_guard(&self, secret: Secret, page: Option<&RandomPage>) {
        let word = page.map_or(0, |page| guard_word(secret, page.address()));
        self.0.mapping.head().word::<GUARD>().store(word, SeqCst);
    }

    #[inline]
    pub fn guard(&self) -> Guard {
        Guard(self.0.mapping.head().word::<GUARD>().load(Acquire))
    }
}

/// Names a private page of the context's process, which every copy touches first. A copy stops at
/// its first fault, so it moves nothing if the page is gone, or if the process is another one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Guard(u64);

impl Guard {
    fn address(self) -> u64 {
        self.0 % (1 << GUARD_ADDRESS_BITS) * RandomPage::ALIGNMENT
    }

    /// Where the secret is said to be. It is only read, and then shows whether that was so.
    pub fn secret(self) -> Span {
        Span {
            start: self.address(),
            length: size_of::<Secret>() as u64,
        }
    }

    /// A byte of the page that means nothing.
    #[inline]
    pub fn byte(self, secret: Secret) -> Option<Span> {
        (self.0 == guard_word(secret, self.address())).then(|| Span {
            start: self.address() + 64,
            length: 1,
        })
    }
}

#[inline]
fn guard_word(secret: Secret, address: u64) -> u64 {
    (secret.seal(0, [address]) << GUARD_ADDRESS_BITS) | (address / RandomPage::ALIGNMENT)
}
