//! Looks, with no lock, at the header of a ring that another thread may be replacing.

use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::Mapping;
use crate::error::Result;
use crate::ring::locked;

/// A reader may hold an old ring's address for any length of time, so every ring that there ever
/// was stays readable until this is dropped.
pub struct LocklessHeader<const HEAD: usize> {
    header: AtomicPtr<u8>,
    /// The same as `header`, or null while there may be entries that it does not count: during a
    /// resize, or in the other rings or the backlog of a large CQ.
    trusted: AtomicPtr<u8>,
    /// The present ring, and those before it.
    mappings: Mutex<(Mapping<HEAD>, Vec<Mapping<HEAD>>)>,
}

impl<const HEAD: usize> LocklessHeader<HEAD> {
    pub fn new(mapping: Mapping<HEAD>) -> Self {
        Self {
            header: mapping.start.cast_mut().into(),
            trusted: mapping.start.cast_mut().into(),
            mappings: Mutex::new((mapping, Vec::new())),
        }
    }

    /// Whether the words at two offsets are equal, in a header that was trusted all the while.
    pub fn are_equal<const A: usize, const B: usize>(&self) -> bool {
        const { assert!(A.is_multiple_of(4) && B.is_multiple_of(4) && A + 4 <= HEAD && B + 4 <= HEAD) };
        let header = self.header.load(Acquire);
        // SAFETY: aligned, and in the header of one of `mappings`.
        let word = |offset| unsafe { AtomicU32::from_ptr(header.add(offset).cast()) }.load(Acquire);
        let difference = (word(A) ^ word(B)) as usize;
        difference | (self.trusted.load(Relaxed).addr() ^ header.addr()) == 0
    }

    pub fn set_trusted(&self, trusted: bool) {
        let header = self.header.load(Relaxed);
        self.trusted
            .store(if trusted { header } else { null_mut() }, Release);
    }

    /// Goes on to another ring, not yet trusted. If nothing else uses the old one, the kernel gets
    /// its pages back.
    pub fn replace(&self, new: &Mapping<HEAD>) -> Result<()> {
        let (present, retired) = &mut *locked(&self.mappings);
        if present.start == new.start {
            return Ok(());
        }
        retired.try_reserve(1)?;
        self.set_trusted(false);
        self.header.store(new.start.cast_mut(), Release);
        let old = std::mem::replace(present, new.clone());
        if old.pages.is_unique() {
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let start = old.start.cast_mut().cast();
            // SAFETY: the range is ours, and only `are_equal` still reads it. It turns to zeros in
            // one step; after an error it is as it was.
            unsafe { libc::mmap(start, old.length, libc::PROT_READ, flags, -1, 0) };
        }
        retired.push(old);
        Ok(())
    }
}
