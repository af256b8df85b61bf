//! Reads completion entries.

use super::queue::{Queue, Resizable};
use crate::abi::rxe::WC_WITH_INVALIDATE;
use crate::abi::sys::{IBV_WC_GRH, IBV_WC_WITH_IMM, IBV_WC_WITH_INV};
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, CqWatch};
use crate::error::Result;
use crate::kernel::Kernel;

const SIZE: usize = size_of::<Completion>();

pub struct Completions {
    queue: Resizable<SIZE>,
    kernel: Kernel,
    handle: u32,
}

/// It keeps the CQ's first ring mapped, since a poller may be looking at it during a resize.
pub struct CompletionsWatch {
    queue: Queue<SIZE>,
    kernel: Kernel,
    handle: u32,
}

impl Completions {
    pub fn new(kernel: Kernel, handle: u32, queue: Queue<SIZE>) -> (Self, CompletionsWatch) {
        let watch = CompletionsWatch {
            queue: queue.clone(),
            kernel,
            handle,
        };
        (
            Self {
                queue: Resizable::new(queue),
                kernel,
                handle,
            },
            watch,
        )
    }
}

impl CompletionRing for Completions {
    #[inline(always)]
    fn take(&mut self, limit: usize, mut sink: impl FnMut(usize, Completion)) -> Result<usize> {
        let queue = self.queue.current()?;
        let (producer, consumer) = queue.incoming();
        let first = consumer.get();
        let count = limit.min(queue.distance(first, producer.get()) as usize);
        for position in 0..count {
            let mut completion: Completion = queue
                .slot(first.wrapping_add(position as u32))
                .read::<0, _>();
            completion.wc_flags = verbs_flags(completion.wc_flags);
            sink(position, completion);
        }
        consumer.advance(queue.wrap(first.wrapping_add(count as u32)));
        Ok(count)
    }

    fn purge(&mut self, qp_num: u32) {
        let Ok(queue) = self.queue.current() else {
            return;
        };
        let (producer, consumer) = queue.incoming();
        let first = consumer.get();
        let dropped = crate::ring::compact(
            queue.distance(first, producer.get()),
            |position| queue.slot(first.wrapping_add(position)),
            |entry| entry.read::<0, Completion>().qp_num != qp_num,
        );
        consumer.advance(queue.wrap(first.wrapping_add(dropped)));
    }

    fn resize(&mut self, entries: u32) -> Result<u32> {
        let (kernel, handle) = (self.kernel, self.handle);
        self.queue
            .resize(kernel, entries, |entries| kernel.resize_cq(handle, entries))
    }
}

#[inline(always)]
fn verbs_flags(kernel_flags: u32) -> u32 {
    let invalidate = (kernel_flags & WC_WITH_INVALIDATE) * (IBV_WC_WITH_INV / WC_WITH_INVALIDATE);
    kernel_flags & (IBV_WC_GRH | IBV_WC_WITH_IMM) | invalidate
}

impl CqWatch for CompletionsWatch {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        self.kernel.arm_cq(self.handle, solicited_only)
    }
}
