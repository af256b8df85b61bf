//! A context's shared memory: a sparse file that is mapped in segments, each twice the last, so
//! that it can grow while others use it.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Relaxed, SeqCst},
    compiler_fence,
};

use memmap2::{Advice, MmapOptions, MmapRaw};
use triomphe::Arc;

pub const FIRST_SEGMENT: u64 = 64 << 20;
pub const SEGMENTS: usize = 11;
/// Where the table of keys starts. The turn slots are before it.
pub const KEYS: u64 = 1 << 20;

/// The offsets that a segment covers.
pub fn segment(number: usize) -> Range<u64> {
    let end = FIRST_SEGMENT << number;
    if number == 0 { 0..end } else { end / 2..end }
}

/// # Safety
///
/// The type is made of atomic integers only.
pub unsafe trait Shared: Sync {}

macro_rules! relaxed {
    ($($name:ident($atomic:ty, $integer:ty)),*) => {$(
        /// A shared field whose accesses are ordered by one of the words in `sync`.
        #[repr(transparent)]
        #[derive(Default)]
        pub struct $name($atomic);

        impl $name {
            #[inline]
            pub fn get(&self) -> $integer {
                self.0.load(Relaxed)
            }

            #[inline]
            pub fn set(&self, value: $integer) {
                self.0.store(value, Relaxed);
            }
        }
    )*};
}
relaxed!(U32(AtomicU32, u32), U64(AtomicU64, u64));

/// Keeps a field that one side writes off the cache lines of the others.
#[repr(C, align(128))]
#[derive(Default)]
pub struct Padded<T>(pub T);

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

pub struct Arena {
    first: MmapRaw,
    later: [OnceLock<MmapRaw>; SEGMENTS - 1],
}

fn map(file: BorrowedFd<'_>, range: Range<u64>) -> io::Result<MmapRaw> {
    let memory = MmapOptions::new()
        .offset(range.start)
        .len((range.end - range.start) as usize)
        .map_raw(file.as_raw_fd())?;
    // A core dump would fill in every hole.
    let _ = memory.advise(Advice::DontDump);
    Ok(memory)
}

impl Arena {
    /// `file` has at least one segment, and is sealed against shrinking.
    pub fn new(file: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self {
            first: map(file, segment(0))?,
            later: Default::default(),
        })
    }

    /// Maps the rest of a file that now has `segments`.
    pub fn extend(&self, file: BorrowedFd<'_>, segments: usize) -> io::Result<()> {
        for (number, place) in (1..segments).zip(&self.later) {
            if place.get().is_none() {
                let _ = place.set(map(file, segment(number))?);
            }
        }
        Ok(())
    }

    pub fn segments(&self) -> usize {
        1 + self.later.iter().map_while(OnceLock::get).count()
    }

    #[inline]
    fn find(&self, offset: u64, length: u64, align: usize) -> Option<NonNull<u8>> {
        let end = offset.checked_add(length)?;
        if !offset.is_multiple_of(align as u64) {
            None
        } else if end <= FIRST_SEGMENT {
            NonNull::new(self.first.as_mut_ptr().wrapping_add(offset as usize))
        } else {
            self.find_later(offset, end)
        }
    }

    #[cold]
    fn find_later(&self, offset: u64, end: u64) -> Option<NonNull<u8>> {
        let index = (offset / FIRST_SEGMENT).checked_ilog2()? as usize;
        let (memory, range) = (self.later.get(index)?.get()?, segment(index + 1));
        let start = memory.as_mut_ptr();
        NonNull::new(start.wrapping_add((offset - range.start) as usize))
            .filter(|_| end <= range.end)
    }

    /// None if the offset is wrong, or in a segment that this process has yet to map.
    #[inline]
    pub fn get<T: Shared>(&self, offset: u64) -> Option<&T> {
        let start = self.find(offset, size_of::<T>() as u64, align_of::<T>())?;
        // SAFETY: aligned, mapped for as long as `self` lives, and any bytes are valid atomics.
        Some(unsafe { start.cast().as_ref() })
    }

    pub fn words(&self, offset: u64, count: usize) -> Option<&[U64]> {
        let start = self.find(offset, (count as u64).checked_mul(8)?, 8)?;
        // SAFETY: as in `get`.
        Some(unsafe { std::slice::from_raw_parts(start.cast().as_ptr(), count) })
    }

    /// What lies before the keys.
    #[inline]
    pub(crate) fn header<T: Shared>(&self) -> &T {
        const { assert!(size_of::<T>() as u64 <= KEYS && align_of::<T>() <= 4096) };
        // SAFETY: as in `get`; the first segment is always there.
        unsafe { &*self.first.as_ptr().cast() }
    }

    #[inline]
    pub fn ring<T: Shared>(&self, shape: &Shape) -> Option<Ring<'_, T>> {
        let (mask, stride) = (shape.mask.get(), shape.stride.get() as usize);
        if stride < size_of::<T>() || !stride.is_multiple_of(8) {
            return None;
        }
        const { assert!(align_of::<T>() == 8) };
        let length = (u64::from(mask) + 1) * stride as u64;
        Some(Ring {
            start: self.find(shape.offset.get(), length, 8)?,
            mask,
            stride,
            entries: PhantomData,
        })
    }
}

/// Where a ring is, and how it is divided.
#[repr(C)]
#[derive(Default)]
pub struct Shape {
    pub offset: U64,
    /// One less than the number of entries, which is a power of two.
    pub mask: U32,
    pub stride: U32,
}

/// Entries that each start with a `T`, and go on with words of data.
pub struct Ring<'a, T> {
    start: NonNull<u8>,
    mask: u32,
    stride: usize,
    entries: PhantomData<&'a T>,
}

impl<'a, T: Shared> Ring<'a, T> {
    #[inline]
    pub fn capacity(&self) -> u32 {
        self.mask.saturating_add(1)
    }

    /// Any index is valid: it is taken modulo the number of entries.
    #[inline]
    pub fn at(&self, index: u32) -> (&'a T, &'a [U64]) {
        // SAFETY: `Arena::ring` checked that every entry is aligned, mapped and at least a `T`.
        unsafe {
            let entry = self.start.add((index & self.mask) as usize * self.stride);
            let data = entry.add(size_of::<T>()).cast().as_ptr();
            let words = (self.stride - size_of::<T>()) / 8;
            (
                entry.cast().as_ref(),
                std::slice::from_raw_parts(data, words),
            )
        }
    }
}

/// A ring that keeps its arena mapped, for the one who fills it.
pub struct OwnedRing<T: 'static> {
    ring: Ring<'static, T>,
    offset: u64,
    _arena: Arc<Arena>,
}

// SAFETY: it is a shared reference to atomics.
unsafe impl<T: Shared> Send for OwnedRing<T> {}

impl<T: Shared> OwnedRing<T> {
    pub fn new(arena: &Arc<Arena>, shape: &Shape) -> Option<Self> {
        let (
            offset,
            Ring {
                start,
                mask,
                stride,
                ..
            },
        ) = (shape.offset.get(), arena.ring::<T>(shape)?);
        Some(Self {
            ring: Ring {
                start,
                mask,
                stride,
                entries: PhantomData,
            },
            offset,
            _arena: arena.clone(),
        })
    }

    /// False once the ring has been replaced.
    #[inline]
    pub fn is_at(&self, shape: &Shape) -> bool {
        (self.offset, self.ring.mask) == (shape.offset.get(), shape.mask.get())
    }

    #[inline]
    pub fn capacity(&self) -> u32 {
        self.ring.capacity()
    }

    #[inline]
    pub fn at(&self, index: u32) -> (&T, &[U64]) {
        self.ring.at(index)
    }
}

/// A reference into an arena that keeps the arena mapped.
pub struct Record<T> {
    value: NonNull<T>,
    arena: Arc<Arena>,
}

// SAFETY: it is a shared reference to atomics.
unsafe impl<T: Shared> Send for Record<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Shared> Sync for Record<T> {}

impl<T: Shared> Record<T> {
    pub fn new(arena: &Arc<Arena>, offset: u64) -> Option<Self> {
        Some(Self {
            value: arena.get::<T>(offset)?.into(),
            arena: arena.clone(),
        })
    }

    #[inline]
    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }
}

impl<T> Clone for Record<T> {
    fn clone(&self) -> Self {
        Self {
            value: self.value,
            arena: self.arena.clone(),
        }
    }
}

impl<T: Shared> Deref for Record<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: it came from `Arena::get`, and the arena is alive.
        unsafe { self.value.as_ref() }
    }
}

/// A file that holds one `T`.
pub struct Page<T>(MmapRaw, PhantomData<T>);

impl<T: Shared> Page<T> {
    /// `file` is long enough, and sealed against shrinking. A store faults unless it is `writable`.
    pub fn new(file: BorrowedFd<'_>, writable: bool) -> io::Result<Self> {
        let (mut options, file) = (MmapOptions::new(), file.as_raw_fd());
        let memory = match writable {
            true => options.len(size_of::<T>()).map_raw(file),
            false => options.len(size_of::<T>()).map_raw_read_only(file),
        };
        Ok(Self(memory?, PhantomData))
    }
}

impl<T: Shared> Deref for Page<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is as long as a `T`, and any bytes are valid atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// Copies `bytes` to byte `at` of `words`, if they fit.
#[inline]
pub fn write_bytes(words: &[U64], at: usize, bytes: &[u8]) {
    if at.saturating_add(bytes.len()) <= size_of_val(words) {
        let start = words.as_ptr().cast::<u8>().cast_mut();
        // SAFETY: in bounds, and atomics may be written through a shared reference. Nobody reads
        // an entry before it is published.
        unsafe { copy_short(bytes.as_ptr(), start.add(at), bytes.len()) };
    }
}

/// Copies a short message with no call to `memcpy`. ThreadSanitizer sees that call, but not the
/// atomics that order it, and would report a race.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub unsafe fn copy_short(from: *const u8, to: *mut u8, length: usize) {
    /// The last piece may cover bytes of the one before it.
    #[inline]
    unsafe fn by<T>(from: *const u8, to: *mut u8, length: usize) {
        let (mut at, last) = (0, length - size_of::<T>());
        // SAFETY: every piece is within `length`.
        let copy = |at| unsafe {
            to.add(at)
                .cast::<T>()
                .write_unaligned(from.add(at).cast::<T>().read_unaligned())
        };
        while at < last {
            copy(at);
            at += size_of::<T>();
            // Keeps the compiler from turning the loop into that call.
            compiler_fence(SeqCst);
        }
        copy(last);
    }
    // SAFETY: the caller's promise, and one piece fits.
    unsafe {
        match length {
            0 => {}
            1..4 => by::<u8>(from, to, length),
            4..16 => by::<u32>(from, to, length),
            16..32 => by::<[u64; 2]>(from, to, length),
            _ => by::<[u64; 4]>(from, to, length),
        }
    }
}

/// The address of `words` in this process, for a system call or a copy.
#[inline]
pub fn address_of(words: &[U64]) -> u64 {
    words.as_ptr().expose_provenance() as u64
}

/// Asks for a cache line that another core has, ahead of its use.
#[inline]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
    let _ = value;
}

/// The same for a line that is about to be written.
#[inline]
pub fn prefetch_to_write<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which never faults; processors that lack it skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
    let _ = value;
}
