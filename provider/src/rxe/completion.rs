//! Polls and resizes a CQ.

use std::sync::Mutex;

use triomphe::Arc;

use super::cqe::{CqReader, CqRing, SIZE, is_datagram, purge};
use super::datagram::DatagramQps;
use super::large::LargeCqs;
use super::resizable::Resizable;
use super::shards::Shards;
use super::shared_cq::SharedCq;
use crate::abi::rxe::WC_WITH_INVALIDATE;
use crate::abi::sys::{IBV_WC_GRH, IBV_WC_WITH_IMM, IBV_WC_WITH_INV};
use crate::abi::verbs::Completion;
use crate::driver::CompletionRing;
use crate::error::Result;
use crate::kernel::{CqSpec, Kernel};
use crate::ring::{LocklessHeader, locked};
use crate::rxe::KERNEL_MAX_CQE;

pub struct Completions {
    queue: Resizable<SIZE>,
    /// `queue` has every CQE. False for a large CQ, and until a resize has been finished.
    is_one_ring: bool,
    shared: Arc<SharedCq>,
    large_cqs: Arc<LargeCqs>,
}

impl Completions {
    pub fn new(
        kernel: Kernel,
        spec: &CqSpec,
        queue: CqRing,
        large_cqs: Arc<LargeCqs>,
    ) -> Result<(Self, Arc<SharedCq>)> {
        let shared = Arc::try_new(SharedCq {
            reader: CqReader {
                header: LocklessHeader::new(queue.mapping().clone()),
                kernel,
                datagram_qps: DatagramQps::default(),
            },
            shards: Mutex::new(Shards::new(spec)),
        })?;
        let ring = Self {
            queue: Resizable::new(queue),
            is_one_ring: true,
            shared: shared.clone(),
            large_cqs,
        };
        Ok((ring, shared))
    }

    /// Returns the capacity to report, for a CQ whose ring in the kernel is large enough or is the
    /// largest there is.
    pub fn set_capacity(&mut self, entries: u32) -> Result<u32> {
        let capacity = (entries + 1).next_power_of_two() - 1;
        if capacity > KERNEL_MAX_CQE {
            self.is_one_ring = false;
            let ring = self.queue.last_mapped();
            LargeCqs::add(&self.large_cqs, &self.shared, ring, capacity)?;
        }
        Ok(capacity)
    }

    /// Finishes a resize, if that is still to do. True if the CQ is a large one.
    #[cold]
    fn finish_resize(&mut self) -> Result<bool> {
        if locked(&self.shared.shards).is_large() {
            return Ok(true);
        }
        self.shared
            .reader
            .header
            .replace(self.queue.recover()?.mapping())?;
        self.shared.reader.header.set_trusted(true);
        self.is_one_ring = true;
        Ok(false)
    }

    #[cold]
    fn take_from_shards(&self) -> Result<Option<Completion>> {
        locked(&self.shared.shards).take_one(&self.shared.reader)
    }

    fn len(&mut self) -> Result<usize> {
        Ok(match self.finish_resize()? {
            true => locked(&self.shared.shards).len(),
            false => self.queue.last_mapped().len() as usize,
        })
    }
}

impl CompletionRing for Completions {
    #[inline(always)] // or an extended poll takes 23% more instructions
    fn take(&mut self, limit: usize, mut sink: impl FnMut(Completion)) -> Result<()> {
        if self.is_one_ring || !self.finish_resize()? {
            let cqes = self.shared.reader.oldest(self.queue.last_mapped(), limit);
            cqes.take(|slot| sink(translate(slot.read::<0, _>())));
            return Ok(());
        }
        // One at a time, since handing `sink` to a call would keep its state out of registers above.
        for taken in 0..limit {
            match self.take_from_shards() {
                Ok(Some(cqe)) => sink(translate(cqe)),
                Err(error) if taken == 0 => return Err(error),
                _ => break,
            }
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.queue.last_mapped().is_full() || locked(&self.shared.shards).is_full()
    }

    fn purge(&mut self, qp_num: u32) {
        match self.finish_resize() {
            Ok(true) => locked(&self.shared.shards).purge(qp_num),
            Ok(false) => purge(self.queue.last_mapped(), qp_num),
            Err(_) => {}
        }
    }

    /// The kernel's ring only ever grows, which bounds the addresses that `header` has to keep.
    fn resize(&mut self, handle: u32, entries: u32) -> Result<u32> {
        let held = self.len()?;
        require!(
            held <= entries as usize,
            EINVAL,
            "the CQ holds {held} completions, more than {entries}; poll them first"
        );
        let (kernel, in_kernel) = (self.shared.reader.kernel, entries.min(KERNEL_MAX_CQE));
        if in_kernel > self.queue.last_mapped().capacity() {
            self.is_one_ring = false;
            self.shared.reader.header.set_trusted(false);
            let replace = |entries| kernel.resize_cq(handle, entries);
            let resized = self.queue.resize(kernel, in_kernel, replace);
            resized.and(self.finish_resize())?;
        }
        self.set_capacity(entries)
    }
}

/// The kernel numbers the flags in its own way, and sets `GRH` on every receive.
#[inline]
fn translate(cqe: Completion) -> Completion {
    let invalidate = (cqe.wc_flags & WC_WITH_INVALIDATE) * (IBV_WC_WITH_INV / WC_WITH_INVALIDATE);
    let grh = IBV_WC_GRH * u32::from(is_datagram(&cqe));
    Completion {
        wc_flags: cqe.wc_flags & IBV_WC_WITH_IMM | invalidate | grh,
        pkey_index: 0,
        slid: 0,
        dlid_path_bits: 0,
        padding: [0; 2],
        ..cqe
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        self.large_cqs.remove(&self.shared);
    }
}
