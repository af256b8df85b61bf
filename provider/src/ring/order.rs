//! The ordering of accesses to a ring. Entries are read and written relaxed, between these.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicU32, AtomicU64, fence};

/// An index that this side advances.
pub struct Ours<'a>(pub &'a AtomicU32);

/// An index that the other side advances.
pub struct Theirs<'a>(pub &'a AtomicU32);

impl Ours<'_> {
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Orders our accesses to the entries before the store that gives them away.
    pub fn advance(&self, index: u32) {
        self.0.store(index, Release);
    }
}

impl Theirs<'_> {
    /// Orders the load of the index before our accesses to the entries that it gives us.
    pub fn get(&self) -> u32 {
        self.0.load(Acquire)
    }
}

/// The word that says whose an entry is, in a ring that has no indices.
pub struct Ownership<'a>(pub &'a AtomicU64);

impl Ownership<'_> {
    /// Orders the load before our accesses to the rest of the entry.
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    /// Orders our accesses to the rest of the entry before the store.
    pub fn set(&self, word: u64) {
        self.0.store(word, Release);
    }
}

/// Orders the store that published an entry before the loads with which `look` sees how far the
/// kernel has come. The kernel does the same the other way round, so one side always sees the
/// other: either the kernel finds the entry, or we find that it has stopped and needs waking.
pub fn after_publishing<T>(look: impl FnOnce() -> T) -> T {
    fence(SeqCst);
    look()
}
