//! Access to mapped rings. The other side may write at any time, so no `&mut` to the memory ever
//! exists. Indices and flags are atomics; they say whose turn it is with the rest of an entry,
//! which is copied a word at a time.
#![allow(unsafe_code)]

mod header;
mod output;
mod pages;

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use memmap2::MmapRaw;
use triomphe::Arc;

pub use self::header::LocklessHeader;
pub use self::output::OutputArray;
use self::pages::Pages;
use crate::abi::Plain;
use crate::error::Result;

const WORD: usize = size_of::<u64>();

/// A mapping that is at least `HEAD` bytes long. It is unmapped when its last clone is dropped.
#[derive(Clone)]
pub struct Mapping<const HEAD: usize = 0> {
    start: *const u8,
    length: usize,
    pages: Arc<Pages>,
}

// SAFETY: `start` points into `pages`, which is `Send`, and is used for atomic accesses only.
unsafe impl<const HEAD: usize> Send for Mapping<HEAD> {}
// SAFETY: as for `Send`.
unsafe impl<const HEAD: usize> Sync for Mapping<HEAD> {}

impl<const HEAD: usize> Mapping<HEAD> {
    pub fn new(memory: MmapRaw) -> Result<Self> {
        Self::pair(memory, None).map(|(only, _)| only)
    }

    /// Two mappings that stay until the last clone of either is dropped.
    pub fn pair(first: MmapRaw, second: Option<MmapRaw>) -> Result<(Self, Option<Self>)> {
        let extent = |memory: &MmapRaw| {
            require!(
                memory.len() >= HEAD,
                EPROTO,
                "the kernel's ring is smaller than its header"
            );
            Ok((memory.as_ptr(), memory.len()))
        };
        let extents = (extent(&first)?, second.as_ref().map(extent).transpose()?);
        let pages = Arc::try_new(Pages(Some(first), second))?;
        let mapping = |(start, length)| Self {
            start,
            length,
            pages: pages.clone(),
        };
        Ok((mapping(extents.0), extents.1.map(mapping)))
    }

    pub fn header<const OFFSET: usize>(&self) -> &AtomicU32 {
        const { assert!(OFFSET.is_multiple_of(4) && OFFSET + 4 <= HEAD) };
        // SAFETY: aligned, and within the length that `pair` checked.
        unsafe { &*self.start.add(OFFSET).cast() }
    }

    /// The word at an offset that is known only at run time.
    pub fn word_at(&self, offset: usize) -> Option<&AtomicU32> {
        let inside = offset.is_multiple_of(4) && offset < self.length / 4 * 4;
        // SAFETY: aligned and inside the mapping.
        inside.then(|| unsafe { &*self.start.add(offset).cast() })
    }
}

/// A power-of-two number of entries after a mapping's header, each at least `MIN` bytes long.
#[derive(Clone)]
pub struct Slots<const HEAD: usize, const MIN: usize> {
    pub mapping: Mapping<HEAD>,
    mask: u32,
    stride: u32,
}

impl<const HEAD: usize, const MIN: usize> Slots<HEAD, MIN> {
    /// Checks the shape that the kernel gave against the mapping, once.
    pub fn new(mapping: Mapping<HEAD>, count: u32, stride: u32) -> Result<Self> {
        const { assert!(HEAD.is_multiple_of(WORD) && MIN.is_multiple_of(WORD)) };
        let (size, length) = (stride as usize, mapping.length);
        require!(
            count.is_power_of_two()
                && size >= MIN
                && size.is_multiple_of(WORD)
                && count as usize * size <= length - HEAD,
            EPROTO,
            "the kernel's ring of {count} entries of {size} bytes does not fit its {length} bytes"
        );
        Ok(Self {
            mapping,
            mask: count - 1,
            stride,
        })
    }

    /// One less than the number of entries.
    pub fn mask(&self) -> u32 {
        self.mask
    }

    pub fn stride(&self) -> usize {
        self.stride as usize
    }

    pub fn slot(&self, index: u32) -> Slot<'_, MIN> {
        self.view().slot(index)
    }

    pub fn view(&self) -> View<'_, MIN> {
        let first = self.mapping.start.wrapping_add(HEAD);
        View {
            first,
            mask: self.mask,
            stride: self.stride(),
            slots: PhantomData,
        }
    }
}

/// A ring's shape as a value, which stays in registers. From `Slots` the compiler would load it
/// again after every atomic access.
#[derive(Clone, Copy)]
pub struct View<'a, const MIN: usize> {
    first: *const u8,
    mask: u32,
    stride: usize,
    slots: PhantomData<&'a [AtomicU64]>,
}

impl<'a, const MIN: usize> View<'a, MIN> {
    /// Any index is valid: it is taken modulo the number of entries.
    pub fn slot(self, index: u32) -> Slot<'a, MIN> {
        let offset = (index & self.mask) as usize * self.stride;
        // SAFETY: `Slots::new` checked that all `mask + 1` entries are aligned and inside the mapping.
        Slot(unsafe {
            std::slice::from_raw_parts(self.first.add(offset).cast(), self.stride / WORD)
        })
    }
}

/// One entry of at least `MIN` bytes. Offsets are in bytes, and are checked when compiling.
#[derive(Clone, Copy)]
pub struct Slot<'a, const MIN: usize>(&'a [AtomicU64]);

impl<'a, const MIN: usize> Slot<'a, MIN> {
    /// Where the bytes from `OFFSET` on start, and how many there are.
    fn tail<const OFFSET: usize>(self) -> (*mut u64, usize) {
        const { assert!(OFFSET.is_multiple_of(WORD) && OFFSET <= MIN) };
        (
            self.0
                .as_ptr()
                .cast::<u64>()
                .cast_mut()
                .wrapping_byte_add(OFFSET),
            size_of_val(self.0) - OFFSET,
        )
    }

    pub fn word<const OFFSET: usize>(self) -> &'a AtomicU64 {
        const { assert!(OFFSET < MIN) };
        // SAFETY: within the `MIN` bytes that `Slots::new` checked.
        unsafe { AtomicU64::from_ptr(self.tail::<OFFSET>().0) }
    }

    pub fn write<const OFFSET: usize, T: Plain>(self, value: T) {
        const { assert!(OFFSET + size_of::<T>() <= MIN) };
        // SAFETY: within the `MIN` bytes that `Slots::new` checked.
        unsafe { store(self.tail::<OFFSET>().0, value) };
    }

    pub fn read<const OFFSET: usize, T: Plain>(self) -> T {
        const { assert!(OFFSET + size_of::<T>() <= MIN) };
        // SAFETY: within the `MIN` bytes that `Slots::new` checked.
        unsafe { load(self.tail::<OFFSET>().0) }
    }

    /// As many items as fit from `OFFSET` to the end of the entry.
    pub fn read_list<const OFFSET: usize, T: Plain>(self) -> impl Iterator<Item = T> {
        let room = self.tail::<OFFSET>().1;
        (0..room / size_of::<T>()).map(move |index| {
            // SAFETY: no more items are read than fit.
            unsafe { load(self.tail::<OFFSET>().0.byte_add(index * size_of::<T>())) }
        })
    }

    /// Writes as many items as fit. Callers check the count against the queue's limits.
    pub fn write_list<const OFFSET: usize, T: Plain>(self, items: impl Iterator<Item = T>) {
        let (start, room) = self.tail::<OFFSET>();
        // No change, but the compiler then knows that short lists fit.
        let room = room.max(MIN - OFFSET);
        for (index, item) in items.take(room / size_of::<T>()).enumerate() {
            // SAFETY: no more items are taken than fit.
            unsafe { store(start.byte_add(index * size_of::<T>()), item) };
        }
    }

    /// Writes the parts end to end, stopping at the first that does not fit.
    pub fn write_bytes<'b, const OFFSET: usize>(self, parts: impl Iterator<Item = &'b [u8]>) {
        let (start, mut room) = self.tail::<OFFSET>();
        let mut next = start.cast::<u8>();
        for part in parts {
            let Some(rest) = room.checked_sub(part.len()) else {
                return;
            };
            // SAFETY: the part fits, atomics may be written through a shared reference, and the
            // other side does not read the entry until it is published.
            unsafe {
                next.copy_from(part.as_ptr(), part.len());
                next = next.add(part.len());
            }
            room = rest;
        }
    }

    pub fn copy_from(self, other: Self) {
        for (to, from) in self.0.iter().zip(other.0) {
            to.store(from.load(Relaxed), Relaxed);
        }
    }
}

/// # Safety
///
/// `from` is aligned, and has the bytes of a `T` that may be read.
unsafe fn load<T: Plain>(from: *const u64) -> T {
    const { assert!(size_of::<T>().is_multiple_of(WORD)) };
    let mut value = MaybeUninit::<T>::uninit();
    let to = value.as_mut_ptr().cast::<u64>();
    // SAFETY: every word of the value is written, and any bytes are a valid `Plain` value.
    unsafe {
        for index in 0..size_of::<T>() / WORD {
            to.add(index)
                .write_unaligned(from.add(index).read_volatile());
        }
        value.assume_init()
    }
}

/// Stores whole words, where the compiler would store each field. They are volatile and not
/// atomic, since after each atomic store the compiler would load the ring's shape again.
///
/// # Safety
///
/// `to` is aligned, and has room for a `T` that may be written.
unsafe fn store<T: Plain>(to: *mut u64, value: T) {
    const { assert!(size_of::<T>().is_multiple_of(WORD)) };
    let from = (&raw const value).cast::<u64>();
    for index in 0..size_of::<T>() / WORD {
        // SAFETY: `index` counts the words of a `T`, which has no padding.
        unsafe {
            to.add(index)
                .write_volatile(from.add(index).read_unaligned())
        };
    }
}

pub fn to_word<T: Plain>(value: T) -> u64 {
    const { assert!(size_of::<T>() == WORD) };
    // SAFETY: the sizes are equal, and `Plain` has no padding.
    unsafe { std::mem::transmute_copy(&value) }
}

pub fn from_word<T: Plain>(word: u64) -> T {
    const { assert!(size_of::<T>() == WORD) };
    // SAFETY: the sizes are equal, and any bytes are a valid `Plain` value.
    unsafe { std::mem::transmute_copy(&word) }
}
