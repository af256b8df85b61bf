//! A send or receive ring of `siw`. An entry is the kernel's while its flags are not zero.

use std::sync::atomic::{AtomicBool, AtomicU32};

use triomphe::Arc;

use super::completion::SharedCq;
use super::ownership::ownership;
use crate::abi::siw::EntryControl;
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::{Mapping, Slot, Slots, from_word, to_word};

pub struct WorkQueue<const SIZE: usize> {
    pub slots: Slots<0, SIZE>,
    /// The index after the last entry given to the kernel.
    pub published: AtomicU32,
    /// The QP has failed for good, and the kernel will not look at the ring again.
    pub closed: AtomicBool,
    /// None for an SRQ, which does not fail with its QPs.
    pub flusher: Option<Flusher>,
}

/// Where one ring's flush errors go.
pub struct Flusher {
    pub kernel: Kernel,
    pub pd: u32,
    pub qp_num: u32,
    pub cq_handle: u32,
    pub cq: Arc<SharedCq>,
}

impl<const SIZE: usize> WorkQueue<SIZE> {
    pub fn map(
        kernel: Kernel,
        key: u64,
        count: u32,
        flusher: Option<Flusher>,
    ) -> Result<Arc<Self>> {
        Self::new(kernel.map(key, count as usize * SIZE)?, count, flusher)
    }

    pub fn new(mapping: Mapping, count: u32, flusher: Option<Flusher>) -> Result<Arc<Self>> {
        Ok(Arc::try_new(Self {
            slots: Slots::new(mapping, count, SIZE as u32)?,
            published: AtomicU32::new(0),
            closed: AtomicBool::new(false),
            flusher,
        })?)
    }

    pub fn capacity(&self) -> u32 {
        self.slots.mask() + 1
    }

    pub fn control(&self, index: u32) -> EntryControl {
        control(self.slots.slot(index))
    }

    pub fn set_control(&self, index: u32, control: EntryControl) {
        set_control(self.slots.slot(index), control);
    }

    pub fn is_waiting(&self, index: u32) -> bool {
        self.control(index).flags != 0
    }
}

pub fn control<const SIZE: usize>(entry: Slot<'_, SIZE>) -> EntryControl {
    from_word(ownership(entry).get())
}

pub fn set_control<const SIZE: usize>(entry: Slot<'_, SIZE>, control: EntryControl) {
    ownership(entry).set(to_word(control));
}

/// The indices from `first` up to `end`, which may have wrapped around.
pub fn indices(first: u32, end: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..end.wrapping_sub(first)).map(move |position| first.wrapping_add(position))
}
