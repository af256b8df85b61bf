//! Writes receive entries, for a QP's own queue and for an SRQ.

use super::large::{LargeCqs, Pacer};
use super::queue::{Queue, SharedQueue};
use super::resizable::Resizable;
use crate::abi::rxe::{MapInfo, Transfer, receive::*};
use crate::abi::sys::{IBV_QPT_RC, IBV_SRQ_MAX_WR, ib_uverbs_modify_srq, ibv_qp_type};
use crate::abi::verbs::Sge;
use crate::driver::ReceiveRing;
use crate::error::{Errno, Result};
use crate::kernel::Kernel;

pub type ReceiveQueue = Queue<DATA>;

pub struct Receives {
    ring: Resizable<DATA>,
    pacer: Pacer,
    /// The least length that a WQE claims. The kernel reports a message that is over the claimed
    /// length as it does a bad lkey, and one that runs out of SGEs as the length error that it is.
    /// It mishandles the latter on a UC or UD QP's own queue, so there the length is the true one.
    least_length: u32,
    /// Stands for a list of none, since the kernel looks at the first SGE whatever the count.
    no_sges: &'static [Sge],
}

impl Receives {
    pub fn new(queue: ReceiveQueue, pacer: Pacer, qp_type: ibv_qp_type, max_sge: u32) -> Self {
        const EMPTY: &[Sge] = &[Sge {
            addr: 0,
            length: 0,
            lkey: 0,
        }];
        Self {
            ring: Resizable::new(queue),
            pacer,
            least_length: if qp_type == IBV_QPT_RC {
                i32::MAX as u32
            } else {
                0
            },
            no_sges: if max_sge == 0 { &[] } else { EMPTY },
        }
    }

    pub fn of_srq(
        queue: ReceiveQueue,
        pacer: Pacer,
        max_sge: u32,
        shared: SharedQueue<DATA>,
    ) -> Self {
        let this = Self::new(queue, pacer, IBV_QPT_RC, max_sge);
        Self {
            ring: this.ring.shared_as(shared),
            ..this
        }
    }
}

impl ReceiveRing for Receives {
    #[inline(always)] // or a receive takes 27% more instructions
    fn push(&mut self, wr_id: u64, sges: &[Sge], length: u32) -> Result<bool> {
        let queue = self.ring.recover()?;
        let (producer, consumer) = queue.outgoing();
        let (index, capacity) = (producer.get(), queue.capacity());
        let (waiting, next) = (
            queue.distance(consumer.get(), index),
            queue.wrap(index.wrapping_add(1)),
        );
        if waiting == capacity {
            return Err(Errno::ENOMEM.into());
        }
        let sges = if sges.is_empty() { self.no_sges } else { sges };
        let (wqe, length) = (queue.slot(index), length.max(self.least_length));
        wqe.write::<0, _>(wr_id);
        wqe.write::<TRANSFER, _>(Transfer {
            length,
            resid: length,
            num_sge: sges.len() as u32,
            ..Default::default()
        });
        wqe.write_list::<DATA, _>(sges.iter().copied());
        producer.advance(next);
        self.pacer.after_publishing();
        self.pacer.before_writing(queue, next);
        Ok(waiting == 0)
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
        let queue = self.ring.recover()?;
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
        let capacity = self.ring.resize(kernel, max_wr, modify)?;
        LargeCqs::start_thread_if_overloaded(&self.pacer.large_cqs)?;
        Ok(capacity)
    }
}
