//! The word of a spin lock. It holds its owner's token, so that a thread can tell that it is the
//! owner, and calls made out of order are refused instead of hanging or unlocking for another.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicUsize, spin_loop, yield_now};

const FREE: usize = 0;
/// Added to a token, which is even, while the lock is held between two calls.
const PARKED: usize = 1;
const SPINS_BEFORE_YIELDING: u32 = if cfg!(test) { 0 } else { 128 };

pub struct Owner(AtomicUsize);

impl Owner {
    pub fn new() -> Self {
        Self(AtomicUsize::new(FREE))
    }

    #[inline(always)]
    pub fn try_acquire(&self, token: usize) -> bool {
        self.0
            .compare_exchange(FREE, token, Acquire, Relaxed)
            .is_ok()
    }

    /// For a lock that no other thread can be after: no atomic read-modify-write.
    #[inline(always)]
    pub fn try_acquire_alone(&self, token: usize) -> bool {
        let free = self.0.load(Relaxed) == FREE;
        if free {
            self.0.store(token, Relaxed);
        }
        free
    }

    /// Waits for the lock. False if `token` holds it already.
    #[cold]
    #[inline(never)]
    pub fn acquire(&self, token: usize) -> bool {
        let mut spins = 0;
        loop {
            match self.0.load(Relaxed) {
                FREE if self.try_acquire(token) => return true,
                owner if owner & !PARKED == token => return false,
                // The owner may be waiting for this very processor.
                _ if spins == SPINS_BEFORE_YIELDING => yield_now(),
                _ => {
                    spins += 1;
                    spin_loop();
                }
            }
        }
    }

    #[inline(always)]
    pub fn release(&self) {
        self.0.store(FREE, Release);
    }

    #[inline(always)]
    pub fn park(&self, token: usize) {
        self.0.store(token | PARKED, Relaxed);
    }

    #[inline(always)]
    pub fn is_parked_by(&self, token: usize) -> bool {
        self.0.load(Relaxed) == token | PARKED
    }
}
