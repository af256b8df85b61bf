//! Edits the CQEs that wait in one of the kernel's rings.

use super::datagram::DatagramQps;
use super::queue::{Oldest, Queue};
use crate::abi::rxe::queue;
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
    /// The oldest CQEs of one of the kernel's rings, up to `limit`.
    #[inline]
    pub fn oldest<'a>(&self, queue: &'a CqRing, limit: usize) -> Oldest<'a, SIZE> {
        let oldest = queue.oldest(limit);
        if self.datagram_qps.any() {
            self.set_packet_types(queue, oldest.first, oldest.count as u32);
        }
        oldest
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
pub fn is_datagram(cqe: &Completion) -> bool {
    cqe.src_qp != 0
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
