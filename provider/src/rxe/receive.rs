//! Writes receive entries, for a QP's own queue and for an SRQ.

use super::queue::{Queue, Resizable, SharedQueue};
use crate::abi::rxe::{MapInfo, Transfer, receive::*};
use crate::abi::sys::{IBV_SRQ_MAX_WR, ib_uverbs_modify_srq};
use crate::abi::verbs::Sge;
use crate::driver::ReceiveRing;
use crate::error::{Errno, Result};
use crate::kernel::Kernel;
use crate::ring::Slot;

pub type ReceiveQueue = Queue<DATA>;

pub struct Receives(Resizable<DATA>);

impl Receives {
    pub fn new(queue: ReceiveQueue) -> Self {
        Self(Resizable::new(queue))
    }

    pub fn shared_as(self, shared: SharedQueue<DATA>) -> Self {
        Self(self.0.shared_as(shared))
    }
}

#[inline(always)]
pub fn write_entry(entry: Slot<'_, DATA>, wr_id: u64, sges: &[Sge], length: u32) {
    let num_sge = sges.len() as u32;
    entry.write::<0, _>(wr_id);
    entry.write::<TRANSFER, _>(Transfer {
        length,
        resid: length,
        num_sge,
        ..Default::default()
    });
    entry.write_list::<DATA, _>(sges.iter().copied());
}

impl ReceiveRing for Receives {
    #[inline(always)]
    fn push(&mut self, wr_id: u64, sges: &[Sge], length: u32) -> Result<bool> {
        let queue = self.0.mapped().ok_or(Errno::ENOMEM)?;
        let (producer, consumer) = queue.outgoing();
        let (index, capacity) = (producer.get(), queue.capacity());
        let (waiting, next) = (
            queue.distance(consumer.get(), index),
            queue.wrap(index.wrapping_add(1)),
        );
        if waiting == capacity {
            return Err(Errno::ENOMEM.into());
        }
        queue.before_posting(index);
        write_entry(queue.slot(index), wr_id, sges, length);
        producer.advance(next);
        Ok(waiting == 0)
    }

    #[inline(always)]
    fn recover(&mut self) -> Result<()> {
        self.0.recover().map(drop)
    }

    fn modify_srq(&mut self, kernel: Kernel, change: ib_uverbs_modify_srq) -> Result<u32> {
        let ib_uverbs_modify_srq {
            srq_handle,
            attr_mask,
            srq_limit,
            max_wr,
            ..
        } = change;
        let modify = |max_wr| {
            let change = ib_uverbs_modify_srq {
                srq_handle,
                attr_mask,
                srq_limit,
                max_wr,
                ..Default::default()
            };
            kernel.modify_srq::<MapInfo>(&change)
        };
        let queue = self.0.recover()?;
        if attr_mask & IBV_SRQ_MAX_WR == 0 {
            return modify(max_wr).map(|_| queue.capacity());
        }
        // Linux 6.1 refuses this too, but frees the ring as it does, and then crashes. The count
        // can only fall while we hold the lock.
        let (producer, consumer) = queue.outgoing();
        let held = queue.distance(consumer.get(), producer.get());
        require!(
            max_wr >= held,
            EINVAL,
            "max_wr is {max_wr}, and the SRQ holds {held} receives"
        );
        self.0.resize(kernel, max_wr, modify)
    }
}
