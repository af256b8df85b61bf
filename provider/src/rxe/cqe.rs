//! The CQEs in one of the kernel's rings.

use super::datagram::DatagramQps;
use super::queue::Queue;
use crate::abi::rxe::{WC_WITH_INVALIDATE, queue};
use crate::abi::sys::{IBV_WC_GRH, IBV_WC_WITH_IMM, IBV_WC_WITH_INV};
use crate::abi::verbs::Completion;
use crate::kernel::Kernel;
use crate::ring::{LocklessHeader, compact};

pub const SIZE: usize = size_of::<Completion>();
pub type CqRing = Queue<SIZE>;

/// What it takes to read any ring of one CQ.
pub struct CqReader {
    pub header: LocklessHeader<{ queue::DATA }>,
    pub kernel: Kernel,
    pub datagram_qps: DatagramQps,
}

impl CqReader {
    /// Removes up to `limit` CQEs from one of the kernel's rings.
    #[inline]
    pub fn take_from(&self, queue: &CqRing, limit: usize, mut sink: impl FnMut(Completion)) {
        let (producer, consumer) = queue.incoming();
        let (first, slots) = (consumer.get(), queue.slots());
        let count = limit.min(queue.distance(first, producer.get()) as usize);
        if self.datagram_qps.any() {
            self.set_packet_types(queue, first, count as u32);
        }
        for position in 0..count {
            sink(translate(
                slots
                    .slot(first.wrapping_add(position as u32))
                    .read::<0, _>(),
            ));
        }
        consumer.advance(queue.wrap(first.wrapping_add(count as u32)));
    }

    /// Done in the ring and beforehand, so that the loop which copies CQEs makes no call.
    #[cold]
    fn set_packet_types(&self, queue: &CqRing, first: u32, count: u32) {
        for slot in (0..count).map(|position| queue.slot(first.wrapping_add(position))) {
            let cqe: Completion = slot.read::<0, _>();
            if is_datagram(&cqe) {
                let sl = self.datagram_qps.packet_type(cqe.qp_num, cqe.wr_id);
                slot.write::<0, _>(Completion { sl, ..cqe });
            }
        }
    }
}

#[inline]
fn is_datagram(cqe: &Completion) -> bool {
    cqe.src_qp != 0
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

/// Drops one QP's CQEs from one of the kernel's rings.
pub fn purge(queue: &CqRing, qp_num: u32) {
    let (producer, consumer) = queue.incoming();
    let first = consumer.get();
    let dropped = compact(
        queue.distance(first, producer.get()),
        |position| queue.slot(first.wrapping_add(position)),
        |cqe| cqe.read::<0, Completion>().qp_num != qp_num,
    );
    consumer.advance(queue.wrap(first.wrapping_add(dropped)));
}
