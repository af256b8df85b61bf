//! The lock of a queue. It can be *parked*: held from one C call to a later one, as between
//! `ibv_wr_start` and `ibv_wr_complete`.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::owner::Owner;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    AnyThread,
    /// The program promised, by a thread domain or a flag, to make one call at a time.
    OneThreadAtATime,
}

pub struct Lock<T> {
    owner: Owner,
    sharing: Sharing,
    value: UnsafeCell<T>,
}

// SAFETY: the owner word, or else the program's promise, lets one thread at a time at the value.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T>(&'a Lock<T>);

impl<T> Lock<T> {
    pub fn new(value: T, sharing: Sharing) -> Self {
        Self {
            owner: Owner::new(),
            sharing,
            value: UnsafeCell::new(value),
        }
    }

    /// Under a promise every thread counts as the same one, so a batch may move between threads.
    #[inline(always)]
    fn token(&self) -> usize {
        match self.sharing {
            Sharing::AnyThread => this_thread(),
            Sharing::OneThreadAtATime => 2,
        }
    }

    /// None if this thread holds the lock already.
    #[inline(always)]
    pub fn lock(&self) -> Option<Guard<'_, T>> {
        let token = self.token();
        let acquired = match self.sharing {
            Sharing::AnyThread => self.owner.try_acquire(token) || self.owner.acquire(token),
            Sharing::OneThreadAtATime => self.owner.try_acquire_alone(token),
        };
        acquired.then(|| Guard(self))
    }

    /// Runs `work`, which must not use this lock, if this thread parked it. It stays parked.
    #[inline(always)]
    pub fn while_parked<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: this thread holds the lock, and parking ended its guard's borrow.
        self.owner
            .is_parked_by(self.token())
            .then(|| work(unsafe { &mut *self.value.get() }))
    }

    /// Takes back the guard that this thread parked.
    #[inline(always)]
    pub fn resume(&self) -> Option<Guard<'_, T>> {
        self.owner.is_parked_by(self.token()).then(|| Guard(self))
    }

    /// Runs `work` under the lock, even if this thread has parked it. None only if the thread
    /// interrupted its own call, from a signal handler.
    pub fn lock_or_parked<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        match self.lock() {
            Some(mut guard) => Some(work(&mut guard)),
            None => self.while_parked(work),
        }
    }
}

impl<T> Guard<'_, T> {
    #[inline(always)]
    pub fn park(self) {
        self.0.owner.park(self.0.token());
        std::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.owner.release();
    }
}

/// An even number that no other live thread has: the thread pointer, read without a call where
/// we know how.
#[inline(always)]
fn this_thread() -> usize {
    let pointer: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the TLS ABI keeps the thread pointer at offset 0 of the FS segment.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: reads the thread pointer register.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        // SAFETY: always succeeds, and gives the address of the thread's descriptor.
        pointer = unsafe { libc::pthread_self() } as usize;
    }
    pointer
}

/// Locks a mutex of the control path. None is ever poisoned, since a panic aborts.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
