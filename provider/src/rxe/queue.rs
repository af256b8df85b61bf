//! The ring that `rdma_rxe` uses for every queue: a header with two indices, then the entries.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use triomphe::Arc;

use crate::abi::rxe::{MapInfo, queue::*};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::order::{Ours, Theirs};
use crate::ring::{Mapping, Slot, Slots, View};

/// Entries have `FIXED` bytes before their data, if they have any.
#[derive(Clone)]
pub struct Queue<const FIXED: usize> {
    slots: Slots<DATA, FIXED>,
    /// Takes the place of the ring's producer index, while a throttle moves the real one.
    private_producer: Option<Arc<AtomicU32>>,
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
            private_producer: None,
        })
    }

    pub fn with_private_producer(self, private_producer: Option<Arc<AtomicU32>>) -> Self {
        Self {
            private_producer,
            ..self
        }
    }

    pub fn share(&self) -> Result<SharedQueue<FIXED>> {
        Ok(Arc::try_new(Mutex::new(self.clone()))?)
    }

    pub fn mapping(&self) -> &Mapping<DATA> {
        &self.slots.mapping
    }

    pub fn stride(&self) -> usize {
        self.slots.stride()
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
        match &self.private_producer {
            None => self.slots.mapping.header::<PRODUCER>(),
            Some(private) => private,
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

    /// Up to `limit` entries of a ring that the kernel fills.
    #[inline]
    pub fn oldest(&self, limit: usize) -> Oldest<'_, FIXED> {
        let (producer, consumer) = self.incoming();
        let first = consumer.get();
        let count = limit.min(self.distance(first, producer.get()) as usize);
        Oldest {
            queue: self,
            first,
            count,
        }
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

/// The entries at the front of a ring that the kernel fills.
pub struct Oldest<'a, const FIXED: usize> {
    queue: &'a Queue<FIXED>,
    pub first: u32,
    pub count: usize,
}

impl<const FIXED: usize> Oldest<'_, FIXED> {
    /// Hands each to `sink`, and then gives their slots back.
    #[inline]
    pub fn take(self, mut sink: impl FnMut(Slot<'_, FIXED>)) {
        let Self {
            queue,
            first,
            count,
        } = self;
        let (slots, (_, consumer)) = (queue.slots(), queue.incoming());
        for position in 0..count {
            sink(slots.slot(first.wrapping_add(position as u32)));
        }
        consumer.advance(queue.wrap(first.wrapping_add(count as u32)));
    }
}
