//! The ring that `rdma_rxe` uses for every queue: a header with two indices, then the entries.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use triomphe::Arc;

use super::large::{Gate, LargeCqs};
use crate::abi::rxe::{MapInfo, queue::*};
use crate::error::Result;
use crate::kernel::{self, Kernel};
use crate::ring::order::{Ours, Theirs};
use crate::ring::{Mapping, Slot, Slots, View, locked};

/// Entries have `FIXED` bytes before their data, if they have any.
#[derive(Clone)]
pub struct Queue<const FIXED: usize> {
    slots: Slots<DATA, FIXED>,
    /// For a work queue: the large CQs that it may complete on.
    large_cqs: Option<Arc<LargeCqs>>,
    /// For a work queue that is too deep for the kernel's CQ.
    gate: Option<Arc<Gate>>,
}

/// The present ring of a queue that may be resized, for those who do not hold the queue's lock.
pub type SharedQueue<const FIXED: usize> = Arc<Mutex<Queue<FIXED>>>;

impl<const FIXED: usize> Queue<FIXED> {
    pub fn map(kernel: Kernel, info: MapInfo) -> Result<Self> {
        Self::new(kernel.map(info.offset, info.size as usize)?)
    }

    pub fn new(mapping: Mapping<DATA>) -> Result<Self> {
        let count = mapping.header::<INDEX_MASK>().load(Relaxed).wrapping_add(1);
        let stride = 1_u32.checked_shl(mapping.header::<LOG2_ELEM_SIZE>().load(Relaxed));
        Ok(Self {
            slots: Slots::new(mapping, count, stride.unwrap_or(0))?,
            large_cqs: None,
            gate: None,
        })
    }

    pub fn completing_on(self, large_cqs: &Arc<LargeCqs>) -> Self {
        Self {
            large_cqs: Some(large_cqs.clone()),
            ..self
        }
    }

    pub fn behind(self, gate: Option<Arc<Gate>>) -> Self {
        Self { gate, ..self }
    }

    pub fn share(&self) -> Result<SharedQueue<FIXED>> {
        Ok(Arc::try_new(Mutex::new(self.clone()))?)
    }

    pub fn mapping(&self) -> &Mapping<DATA> {
        &self.slots.mapping
    }

    /// Called before the WQE at `index` is written.
    #[inline]
    pub fn before_posting(&self, index: u32) {
        if self.wrap(index) == 0
            && let Some(large_cqs) = &self.large_cqs
        {
            large_cqs.make_room();
        }
    }

    /// Hands over the WQEs before `index`.
    #[inline]
    pub fn publish(&self, index: u32) {
        self.outgoing().0.advance(index);
        if let Some(gate) = &self.gate {
            gate.admit();
        }
    }

    /// Makes sure that the limits the kernel reported fit the entries it made.
    pub fn check_room(&self, data: u32) -> Result<()> {
        require!(
            FIXED + data as usize <= self.slots.stride(),
            EPROTO,
            "the kernel's entries are too small"
        );
        Ok(())
    }

    pub fn slots(&self) -> View<'_, FIXED> {
        self.slots.view()
    }

    /// One slot stays unused, so that a full ring differs from an empty one.
    pub fn capacity(&self) -> u32 {
        self.slots.mask()
    }

    pub fn wrap(&self, index: u32) -> u32 {
        index & self.slots.mask()
    }

    pub fn distance(&self, from: u32, to: u32) -> u32 {
        self.wrap(to.wrapping_sub(from))
    }

    pub fn slot(&self, index: u32) -> Slot<'_, FIXED> {
        self.slots.slot(index)
    }

    fn producer(&self) -> &AtomicU32 {
        match &self.gate {
            None => self.slots.mapping.header::<PRODUCER>(),
            Some(gate) => &gate.producer,
        }
    }

    /// The producer and consumer indices of a ring that we fill.
    pub fn outgoing(&self) -> (Ours<'_>, Theirs<'_>) {
        (
            Ours(self.producer()),
            Theirs(self.slots.mapping.header::<CONSUMER>()),
        )
    }

    /// The producer and consumer indices of a ring that the kernel fills.
    pub fn incoming(&self) -> (Theirs<'_>, Ours<'_>) {
        (
            Theirs(self.slots.mapping.header::<PRODUCER>()),
            Ours(self.slots.mapping.header::<CONSUMER>()),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The entries from the consumer index up to the producer index.
    pub fn outstanding(&self) -> impl Iterator<Item = Slot<'_, FIXED>> {
        let first = self.outgoing().1.get();
        (0..self.distance(first, Theirs(self.producer()).get()))
            .map(move |ahead| self.slot(first.wrapping_add(ahead)))
    }

    pub fn every_slot(&self) -> impl Iterator<Item = Slot<'_, FIXED>> {
        (0..=self.capacity()).map(|index| self.slot(index))
    }

    pub fn len(&self) -> u32 {
        self.distance(self.outgoing().1.get(), Theirs(self.producer()).get())
    }

    pub fn is_full(&self) -> bool {
        self.len() == self.capacity()
    }
}

/// A ring that the kernel can replace with one of another size, moving the entries over.
pub struct Resizable<const FIXED: usize> {
    queue: Queue<FIXED>,
    /// The kernel's present ring, while every attempt to map it has failed.
    unmapped: Option<(Kernel, MapInfo)>,
    shared: Option<SharedQueue<FIXED>>,
}

impl<const FIXED: usize> Resizable<FIXED> {
    pub fn new(queue: Queue<FIXED>) -> Self {
        Self {
            queue,
            unmapped: None,
            shared: None,
        }
    }

    /// Keeps `shared` up to date.
    pub fn shared_as(self, shared: SharedQueue<FIXED>) -> Self {
        Self {
            shared: Some(shared),
            ..self
        }
    }

    /// The kernel leaves a ring empty when it replaces it, so reading an old one is harmless.
    pub fn last_mapped(&self) -> &Queue<FIXED> {
        &self.queue
    }

    /// Maps the kernel's present ring, if that is still to do.
    pub fn recover(&mut self) -> Result<&Queue<FIXED>> {
        if self.unmapped.is_some() {
            self.map_replacement()?;
        }
        Ok(&self.queue)
    }

    #[cold]
    #[inline(never)]
    fn map_replacement(&mut self) -> Result<()> {
        if let Some((kernel, info)) = self.unmapped {
            self.queue.slots = Queue::map(kernel, info)?.slots;
            self.unmapped = None;
            if let Some(shared) = &self.shared {
                *locked(shared) = self.queue.clone();
            }
        }
        Ok(())
    }

    /// `replace` asks the kernel for a ring with room for a number of entries.
    pub fn resize(
        &mut self,
        kernel: Kernel,
        entries: u32,
        replace: impl Fn(u32) -> Result<MapInfo>,
    ) -> Result<u32> {
        let capacity = self.recover()?.capacity();
        // The kernel switches rings before we can map the new one, so look before leaping.
        kernel::can_map(
            DATA + (entries as usize + 1).next_power_of_two() * self.queue.slots.stride(),
        )?;
        self.unmapped = Some((kernel, replace(entries)?));
        if let Err(error) = self.map_replacement() {
            // Go back to the old size. The entries are safe in the kernel's ring either way, and
            // `recover` goes on trying to map it.
            if let Ok(info) = replace(capacity) {
                self.unmapped = Some((kernel, info));
            }
            let _ = self.map_replacement();
            return Err(error);
        }
        if let Some(large_cqs) = &self.queue.large_cqs {
            LargeCqs::start_thread_if_overloaded(large_cqs)?;
        }
        Ok(self.queue.capacity())
    }
}
