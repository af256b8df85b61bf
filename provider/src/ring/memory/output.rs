//! The array into which a poll puts completions.

use std::mem::MaybeUninit;

use super::{WORD, store};
use crate::abi::Plain;

/// A caller's array, filled from the start.
pub struct OutputArray<'a, T> {
    places: &'a mut [MaybeUninit<T>],
    count: usize,
}

impl<'a, T: Plain> OutputArray<'a, T> {
    pub fn new(places: &'a mut [MaybeUninit<T>]) -> Self {
        Self { places, count: 0 }
    }

    /// Does nothing when the array is full.
    pub fn push(&mut self, value: T) {
        const { assert!(align_of::<T>() == WORD) };
        if let Some(place) = self.places.get_mut(self.count) {
            // SAFETY: the place is a `T`.
            unsafe { store(place.as_mut_ptr().cast(), value) };
        }
        // Counted either way, so that in a loop the compiler can drop the check above.
        self.count += 1;
    }

    pub fn filled(self) -> &'a mut [T] {
        let count = self.count.min(self.places.len());
        // SAFETY: `push` wrote the first `count` places.
        unsafe { std::slice::from_raw_parts_mut(self.places.as_mut_ptr().cast(), count) }
    }
}
