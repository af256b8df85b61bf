//! Walks over entries where they lie, for a reader that takes one in each call.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use triomphe::Arc;

use super::{Pages, Slot, Slots, WORD};

/// A run of entries of one ring. Both pointers are null or point at entries of that ring, which
/// stays mapped, so even calls that race read nothing else.
#[derive(Default)]
pub struct Window<const MIN: usize> {
    at: AtomicPtr<u8>,
    last: AtomicPtr<u8>,
    stride: usize,
    first_slot: AtomicPtr<u8>,
    _mapping: Option<Arc<Pages>>,
}

impl<const MIN: usize> Window<MIN> {
    /// The default window is over no ring, and never opens.
    pub fn over<const HEAD: usize>(slots: &Slots<HEAD, MIN>) -> Self {
        if !slots.stride().is_power_of_two() {
            return Self::default();
        }
        let (first_slot, _mapping) = (
            address(slots.slot(0)).into(),
            Some(slots.mapping.pages.clone()),
        );
        Self {
            stride: slots.stride(),
            first_slot,
            _mapping,
            ..Self::default()
        }
    }

    /// Opens at entry `first`, over `count` entries or up to the end of the ring. None if there
    /// are none, or if this is another ring.
    #[inline(always)]
    pub fn open<const HEAD: usize>(
        &self,
        slots: &Slots<HEAD, MIN>,
        first: u32,
        count: u32,
    ) -> Option<Slot<'_, MIN>> {
        let same_ring = address(slots.slot(0)) == self.first_slot.load(Relaxed)
            && slots.stride() == self.stride;
        if count == 0 || !same_ring {
            return None;
        }
        let last = (first & slots.mask())
            .saturating_add(count - 1)
            .min(slots.mask());
        let (at, last) = (address(slots.slot(first)), address(slots.slot(last)));
        self.at.store(at, Relaxed);
        self.last.store(last, Relaxed);
        Some(self.slot(at))
    }

    /// Moves to the next entry, if the window has one.
    #[inline(always)]
    pub fn step(&self) -> Option<Slot<'_, MIN>> {
        let at = self.at.load(Relaxed);
        if at >= self.last.load(Relaxed) || at.is_null() {
            return None;
        }
        let next = at.wrapping_add(self.stride);
        self.at.store(next, Relaxed);
        Some(self.slot(next))
    }

    #[inline(always)]
    pub fn current(&self) -> Option<Slot<'_, MIN>> {
        let at = self.at.load(Relaxed);
        (!at.is_null()).then(|| self.slot(at))
    }

    /// Returns the index of the entry that it was at, if it was open.
    #[inline(always)]
    pub fn close(&self) -> Option<u32> {
        let at = self.at.load(Relaxed);
        if at.is_null() {
            return None;
        }
        self.at.store(null_mut(), Relaxed);
        Some(
            (at.addr().wrapping_sub(self.first_slot.load(Relaxed).addr())
                >> self.stride.trailing_zeros()) as u32,
        )
    }

    #[inline(always)]
    fn slot(&self, entry: *mut u8) -> Slot<'_, MIN> {
        // SAFETY: it points at an entry of the ring, whose size `Slots::new` checked.
        Slot(unsafe { std::slice::from_raw_parts(entry.cast(), MIN / WORD) })
    }
}

#[inline(always)]
fn address<const MIN: usize>(slot: Slot<'_, MIN>) -> *mut u8 {
    slot.0.as_ptr().cast_mut().cast()
}
