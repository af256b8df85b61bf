//! A send or receive ring of `siw`. An entry is the kernel's while its flags are not zero.

use std::sync::atomic::{AtomicBool, AtomicU32};

use triomphe::Arc;

use super::flush::Flusher;
use crate::abi::siw::{CONTROL, EntryControl};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::order::Ownership;
use crate::ring::{Slots, from_word, to_word};

pub struct WorkQueue<const SIZE: usize> {
    pub slots: Slots<0, SIZE>,
    /// The index after the last entry given to the kernel.
    pub published: AtomicU32,
    /// The QP has failed for good, and the kernel will not look at the ring again.
    pub closed: AtomicBool,
    /// None for an SRQ, which does not fail with its QPs.
    pub flusher: Option<Flusher>,
}

impl<const SIZE: usize> WorkQueue<SIZE> {
    pub fn map(
        kernel: Kernel,
        key: u64,
        count: u32,
        flusher: Option<Flusher>,
    ) -> Result<Arc<Self>> {
        let slots = Slots::new(kernel.map(key, count as usize * SIZE)?, count, SIZE as u32)?;
        Ok(Arc::try_new(Self {
            slots,
            published: AtomicU32::new(0),
            closed: AtomicBool::new(false),
            flusher,
        })?)
    }

    #[inline(always)]
    pub fn capacity(&self) -> u32 {
        self.slots.mask() + 1
    }

    #[inline(always)]
    pub fn control(&self, index: u32) -> EntryControl {
        from_word(Ownership(self.slots.slot(index).word::<CONTROL>()).get())
    }

    #[inline(always)]
    pub fn set_control(&self, index: u32, control: EntryControl) {
        Ownership(self.slots.slot(index).word::<CONTROL>()).set(to_word(control));
    }

    #[inline(always)]
    pub fn is_waiting(&self, index: u32) -> bool {
        self.control(index).flags != 0
    }
}

/// The indices from `first` up to `end`, which may have wrapped around.
#[inline(always)]
pub fn indices(first: u32, end: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..end.wrapping_sub(first)).map(move |position| first.wrapping_add(position))
}
