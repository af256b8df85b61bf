//! The lock of a queue. It can be *parked*: held from one C call to a later one, as between
//! `ibv_wr_start` and `ibv_wr_complete`.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::owner::{Owner, State};

/// Which threads may call on a queue at once.
#[derive(Clone, Copy)]
pub struct Sharing {
    one_at_a_time: bool,
}

impl Sharing {
    pub const ANY_THREAD: Self = Self {
        one_at_a_time: false,
    };

    /// # Safety
    ///
    /// The program has promised to make one call at a time on each queue that is given this.
    pub unsafe fn one_thread_at_a_time() -> Self {
        Self {
            one_at_a_time: true,
        }
    }
}

pub struct Lock<T> {
    owner: Owner,
    /// Not zero while no other thread can want the lock.
    alone: &'static AtomicU8,
    /// Zero if the program makes one call at a time: every thread then counts as the same one, so a batch may move.
    thread_mask: usize,
    value: UnsafeCell<T>,
}

// SAFETY: the owner word, or else the program's promise, lets one thread at a time at the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// It stays with its thread, whose token parks it.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<*mut T>);

impl<T> Lock<T> {
    pub fn new(value: T, sharing: Sharing) -> Self {
        static PROMISED: AtomicU8 = AtomicU8::new(1);
        let (alone, thread_mask) = match sharing.one_at_a_time {
            false => (process_has_one_thread(), usize::MAX),
            true => (&PROMISED, 0),
        };
        Self {
            owner: Owner::new(),
            alone,
            thread_mask,
            value: UnsafeCell::new(value),
        }
    }

    fn token(&self) -> usize {
        this_thread() & self.thread_mask
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let acquired = match self.alone.load(Relaxed) {
            0 => self.owner.try_acquire(),
            _ => self.owner.try_acquire_alone(),
        };
        acquired.then(|| Guard(self, PhantomData))
    }

    /// For a lock that is never parked.
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    /// None if this thread has parked the lock.
    pub fn lock_unless_parked(&self) -> Option<Guard<'_, T>> {
        self.try_lock()
            .or_else(|| (!self.owner.is_parked_by(self.token())).then(|| self.wait()))
    }

    fn wait(&self) -> Guard<'_, T> {
        self.owner.acquire();
        Guard(self, PhantomData)
    }

    /// Runs `work` if this thread parked the lock, which is parked again afterwards.
    #[inline]
    pub fn while_parked<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut guard = self.resume()?;
        let result = work(&mut guard);
        guard.park();
        Some(result)
    }

    /// Takes back the guard that this thread parked. That unparks the lock, so no second guard
    /// can be had.
    #[inline]
    pub fn resume(&self) -> Option<Guard<'_, T>> {
        self.owner
            .unpark(self.token())
            .then(|| Guard(self, PhantomData))
    }

    /// Runs `work` under the lock, even if this thread has parked it, and leaves it as it was.
    #[inline]
    pub fn lock_or_parked<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let (mut guard, before) = match self.try_lock() {
            Some(guard) => (guard, State::FREE),
            None => self.resume_or_wait(),
        };
        let result = work(&mut guard);
        std::mem::forget(guard);
        self.owner.restore(before);
        result
    }

    #[cold]
    #[inline(never)]
    fn resume_or_wait(&self) -> (Guard<'_, T>, State) {
        match self.resume() {
            Some(guard) => (guard, State::parked(self.token())),
            None => (self.wait(), State::FREE),
        }
    }
}

/// glibc's flag, which it clears before it starts a second thread. A lock taken while the flag is
/// set still marks its word, so that a thread started meanwhile waits. Before glibc 2.32 there is
/// no flag, and every process counts as having many threads.
fn process_has_one_thread() -> &'static AtomicU8 {
    static UNKNOWN: AtomicU8 = AtomicU8::new(0);
    static FLAG: LazyLock<&AtomicU8> = LazyLock::new(|| {
        // SAFETY: the symbol is a public `char`, which is written only while one thread exists.
        unsafe {
            libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr())
                .cast::<AtomicU8>()
                .as_ref()
        }
        .unwrap_or(&UNKNOWN)
    });
    *FLAG
}

impl<T> Guard<'_, T> {
    pub fn park(self) {
        self.0.owner.park(self.0.token());
        std::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.0.owner.release();
    }
}

/// An even number that no other live thread has: the thread pointer, read without a call where
/// we know how.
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
