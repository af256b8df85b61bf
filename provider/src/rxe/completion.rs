//! Reads completion entries.

use std::mem::offset_of;

use super::queue::{Queue, Resizable};
use crate::abi::rxe::WC_WITH_INVALIDATE;
use crate::abi::sys::{IBV_WC_GRH, IBV_WC_WITH_IMM, IBV_WC_WITH_INV};
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, CompletionSlot, CompletionWindow, CqWatch};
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
    const TAKES_WITHOUT_CALLS: bool = true;

    #[inline(always)]
    fn take(&mut self, limit: usize, mut sink: impl FnMut(usize, Completion)) -> Result<usize> {
        let queue = self.queue.last_mapped();
        let (producer, consumer) = queue.incoming();
        let first = consumer.get();
        let count = limit.min(queue.distance(first, producer.get()) as usize);
        for position in 0..count {
            sink(
                position,
                read(queue.slot(first.wrapping_add(position as u32))),
            );
        }
        consumer.advance(queue.wrap(first.wrapping_add(count as u32)));
        Ok(count)
    }

    fn window(&self) -> CompletionWindow {
        CompletionWindow::over(self.queue.last_mapped().slots())
    }

    #[inline(always)]
    fn open<'a>(&self, window: &'a CompletionWindow) -> Option<CompletionSlot<'a>> {
        let queue = self.queue.last_mapped();
        let (producer, consumer) = queue.incoming();
        let first = consumer.get();
        window.open(queue.slots(), first, queue.distance(first, producer.get()))
    }

    #[inline(always)]
    fn release(&mut self, last: u32) {
        let queue = self.queue.last_mapped();
        queue.incoming().1.advance(queue.wrap(last.wrapping_add(1)));
    }

    #[inline(always)]
    fn verbs_flags(flags: u32) -> u32 {
        let invalidate = (flags & WC_WITH_INVALIDATE) * (IBV_WC_WITH_INV / WC_WITH_INVALIDATE);
        flags & (IBV_WC_GRH | IBV_WC_WITH_IMM) | invalidate
    }

    #[inline(always)]
    fn recover(&mut self) -> Result<()> {
        self.queue.recover().map(drop)
    }

    fn purge(&mut self, qp_num: u32) {
        let Ok(queue) = self.queue.recover() else {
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

/// Leaves out the last word, whose fields are for InfiniBand and which rxe keeps at zero.
#[inline(always)]
fn read(entry: CompletionSlot<'_>) -> Completion {
    let wr_id = entry.read::<0, _>();
    let [
        status,
        opcode,
        vendor_err,
        byte_len,
        imm_data,
        qp_num,
        src_qp,
        flags,
    ] = entry.read::<{ offset_of!(Completion, status) }, [u32; 8]>();
    let wc_flags = Completions::verbs_flags(flags);
    Completion {
        wr_id,
        status,
        opcode,
        vendor_err,
        byte_len,
        imm_data,
        qp_num,
        src_qp,
        wc_flags,
        ..Default::default()
    }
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
