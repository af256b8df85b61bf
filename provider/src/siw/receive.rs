//! Writes receive entries, for a QP's own queue and for an SRQ.

use std::sync::atomic::Ordering::Relaxed;

use triomphe::Arc;

use super::queue::{WorkQueue, control, set_control};
use crate::abi::siw::{EntryControl, receive::*};
use crate::abi::sys::{IBV_SRQ_MAX_WR, SIW_OP_RECEIVE, SIW_WQE_VALID, ib_uverbs_modify_srq};
use crate::abi::verbs::Sge;
use crate::driver::ReceiveRing;
use crate::error::{Errno, Result};
use crate::kernel::Kernel;
use crate::ring::Slots;

pub struct Receives {
    queue: Arc<WorkQueue<SIZE>>,
    /// The queue's, here so that they stay in registers throughout a list.
    slots: Slots<0, SIZE>,
}

impl Receives {
    pub fn new(queue: Arc<WorkQueue<SIZE>>) -> Self {
        let slots = queue.slots.clone();
        Self { queue, slots }
    }
}

impl ReceiveRing for Receives {
    #[inline]
    fn push(&mut self, wr_id: u64, sges: &[Sge], _: u32) -> Result<bool> {
        let (queue, slots) = (&*self.queue, self.slots.view());
        let index = queue.published.load(Relaxed);
        let entry = slots.slot(index);
        if control(entry).flags != 0 {
            return Err(Errno::ENOMEM.into());
        }
        let was_empty = control(slots.slot(index.wrapping_sub(1))).flags == 0;
        entry.write::<0, _>(wr_id);
        entry.write_list::<SGES, _>(sges.iter().copied());
        let staged = EntryControl {
            flags: 0,
            num_sge: sges.len() as u8,
            opcode: SIW_OP_RECEIVE as u8,
            rkey: 0,
        };
        if queue.closed.load(Relaxed) {
            set_control(entry, staged);
            return queue.flush(std::iter::once(index)).map(|()| false);
        }
        set_control(
            entry,
            EntryControl {
                flags: SIW_WQE_VALID as u16,
                ..staged
            },
        );
        queue.published.store(index.wrapping_add(1), Relaxed);
        Ok(was_empty)
    }

    fn modify_srq(&mut self, kernel: Kernel, change: ib_uverbs_modify_srq) -> Result<u32> {
        require!(
            change.attr_mask & IBV_SRQ_MAX_WR == 0,
            EOPNOTSUPP,
            "siw cannot resize an SRQ"
        );
        kernel
            .modify_srq::<()>(&change)
            .map(|()| self.queue.capacity())
    }
}
