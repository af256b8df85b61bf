//! Resizing the ring of a CQ or an SRQ.

use super::queue::{Queue, SharedQueue};
use crate::abi::rxe::{MapInfo, queue::DATA};
use crate::error::Result;
use crate::kernel::{self, Kernel};
use crate::ring::locked;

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
    fn map_replacement(&mut self) -> Result<()> {
        if let Some((kernel, info)) = self.unmapped {
            self.queue = Queue::map(kernel, info)?;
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
        // The kernel switches rings before we can map the new one, so make sure first that we can.
        kernel::can_map(DATA + (entries as usize + 1).next_power_of_two() * self.queue.stride())?;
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
        Ok(self.queue.capacity())
    }
}
