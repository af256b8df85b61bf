//! The word of a spin lock. Held between two calls, it has its owner's token, so that calls made
//! out of order are refused instead of hanging or unlocking for another thread.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicUsize, spin_loop, yield_now};

const FREE: usize = 0;
/// Held within one call. Tokens are odd.
const BUSY: usize = 2;
/// Each pause is twice the last, so that a waiter seldom takes the owner's cache line away.
const FIRST_PAUSE: u32 = 8;
const LONGEST_PAUSE: u32 = if cfg!(test) { 0 } else { 128 };

/// What the word is between two calls.
pub struct State(usize);

impl State {
    pub const FREE: Self = Self(FREE);

    pub fn parked(token: usize) -> Self {
        Self(token | 1)
    }
}

pub struct Owner(AtomicUsize);

impl Owner {
    pub fn new() -> Self {
        Self(AtomicUsize::new(FREE))
    }

    pub fn try_acquire(&self) -> bool {
        self.0
            .compare_exchange(FREE, BUSY, Acquire, Relaxed)
            .is_ok()
    }

    /// For a lock that no other thread can be after: no atomic read-modify-write.
    pub fn try_acquire_alone(&self) -> bool {
        let free = self.0.load(Acquire) == FREE;
        if free {
            self.0.store(BUSY, Relaxed);
        }
        free
    }

    #[cold]
    #[inline(never)]
    pub fn acquire(&self) {
        let mut pause = FIRST_PAUSE;
        loop {
            if pause > LONGEST_PAUSE {
                // The owner may be waiting for this very processor.
                yield_now();
            } else {
                (0..pause).for_each(|_| spin_loop());
                pause *= 2;
            }
            if self.0.load(Relaxed) == FREE && self.try_acquire() {
                return;
            }
        }
    }

    pub fn release(&self) {
        self.0.store(FREE, Release);
    }

    pub fn restore(&self, state: State) {
        self.0.store(state.0, Release);
    }

    pub fn park(&self, token: usize) {
        self.0.store(token | 1, Relaxed);
    }

    /// Makes the lock busy again, if it was parked with this token.
    #[inline]
    pub fn unpark(&self, token: usize) -> bool {
        let parked = self.is_parked_by(token);
        if parked {
            self.0.store(BUSY, Relaxed);
        }
        parked
    }

    pub fn is_parked_by(&self, token: usize) -> bool {
        self.0.load(Relaxed) == token | 1
    }
}
