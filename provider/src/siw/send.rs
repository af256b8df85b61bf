//! Writes send entries, and rings the doorbell when the kernel has stopped.

use std::sync::atomic::Ordering::Relaxed;

use triomphe::Arc;

use super::queue::{WorkQueue, control, indices, set_control};
use crate::abi::siw::{EntryControl, send::*};
use crate::abi::sys::*;
use crate::abi::verbs::Sge;
use crate::driver::{Address, Published, SendRing};
use crate::error::{Errno, Error, Result};
use crate::explain::IWARP_DOES_NOT_RETRY;
use crate::kernel::Kernel;
use crate::request::{Operands, Request};
use crate::ring::order::after_publishing;

/// The kernel takes any flag as "this entry is mine", so until an entry is published its flags
/// wait in `num_sge`, above the three bits that the count needs.
const STAGED_FLAGS_SHIFT: u32 = 3;

pub struct Sends {
    queue: Arc<WorkQueue<SIZE>>,
    /// The entry being written, and its control word.
    next: u32,
    control: EntryControl,
    always_set: u32,
    kernel: Kernel,
    handle: u32,
}

impl Sends {
    pub fn new(kernel: Kernel, handle: u32, queue: Arc<WorkQueue<SIZE>>, signal_all: bool) -> Self {
        let always_set = if signal_all { IBV_SEND_SIGNALED } else { 0 };
        Self {
            queue,
            next: 0,
            control: EntryControl::default(),
            always_set,
            kernel,
            handle,
        }
    }

    /// The kernel refused the doorbell: takes the entries back, unless it has started on them.
    #[cold]
    fn withdraw(&mut self, first: u32, error: Error) -> Result<Published> {
        if !self.queue.withdraw(first) {
            return Ok(Published::MayNeedFlush);
        }
        self.next = first;
        Err(error.explain(|errno| match errno {
            Errno::ENOTCONN => Some(format!("the QP is not connected: connect it with librdmacm first. If it was: {IWARP_DOES_NOT_RETRY}")),
            Errno::EINVAL => {
                Some("a read needs a connection made with initiator_depth above 0".into())
            }
            _ => None,
        }))
    }
}

impl SendRing for Sends {
    #[inline]
    fn begin(&mut self, request: &Request) -> Result<()> {
        let (queue, flags) = (&*self.queue, request.flags | self.always_set);
        require!(
            request.opcode != IBV_WR_RDMA_READ || flags & IBV_SEND_FENCE == 0,
            EINVAL,
            "siw cannot fence a read"
        );
        let (capacity, entry) = (queue.capacity(), queue.slots.slot(self.next));
        require!(
            self.next.wrapping_sub(queue.published.load(Relaxed)) < capacity
                && control(entry).flags == 0,
            ENOMEM,
            "the send queue is full: max_send_wr is {capacity}; wait for completions"
        );
        let (remote_addr, rkey) = match request.operands {
            Operands::Remote { addr, rkey } => (addr, rkey),
            _ => (0, request.imm_or_rkey),
        };
        let opcode = match request.opcode {
            IBV_WR_RDMA_WRITE => SIW_OP_WRITE,
            IBV_WR_RDMA_READ => SIW_OP_READ,
            IBV_WR_SEND_WITH_INV => SIW_OP_SEND_REMOTE_INV,
            _ => SIW_OP_SEND,
        };
        let flag = |verbs: u32, siw: u32| if flags & verbs != 0 { siw } else { 0 };
        let flags = flag(IBV_SEND_SIGNALED, SIW_WQE_SIGNALLED)
            | flag(IBV_SEND_SOLICITED, SIW_WQE_SOLICITED)
            | flag(IBV_SEND_FENCE, SIW_WQE_READ_FENCE);
        entry.write::<0, _>(request.wr_id);
        entry.write::<REMOTE_ADDR, _>(remote_addr);
        // A read uses its first SGE whatever the count says.
        entry.write::<SGES, _>(Sge::default());
        self.control = EntryControl {
            flags: flags as u16,
            num_sge: 0,
            opcode: opcode as u8,
            rkey,
        };
        Ok(())
    }

    /// iWARP has no datagrams, so validation lets none through.
    fn set_destination(&mut self, _: &Address, _: u32, _: u32) {}

    #[inline]
    fn set_sges(&mut self, sges: &[Sge], _: u32) -> Result<()> {
        let count = sges.len();
        require!(
            count <= 1 || self.control.opcode != SIW_OP_READ as u8,
            EINVAL,
            "num_sge is {count}, and an iWARP read takes one SGE (max_sge_rd)"
        );
        let entry = self.queue.slots.slot(self.next);
        match sges {
            [] => entry.write::<SGES, _>(Sge::default()),
            _ => entry.write_list::<SGES, _>(sges.iter().copied()),
        }
        self.control.flags &= !SIW_WQE_INLINE as u16;
        self.control.num_sge = count as u8;
        Ok(())
    }

    fn set_inline<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, length: u32) -> Result<()> {
        require!(
            self.control.opcode != SIW_OP_SEND_REMOTE_INV as u8,
            EINVAL,
            "siw cannot send inline data with an invalidate"
        );
        let entry = self.queue.slots.slot(self.next);
        entry.write::<SGES, _>(Sge {
            length,
            ..Sge::default()
        });
        entry.write_bytes::<INLINE>(parts);
        self.control.flags |= SIW_WQE_INLINE as u16;
        self.control.num_sge = 1;
        Ok(())
    }

    fn finish(&mut self) {
        let num_sge = self.control.num_sge | (self.control.flags as u8) << STAGED_FLAGS_SHIFT;
        self.queue.set_control(
            self.next,
            EntryControl {
                flags: 0,
                num_sge,
                ..self.control
            },
        );
        self.next = self.next.wrapping_add(1);
    }

    fn discard(&mut self) {
        self.next = self.queue.published.load(Relaxed);
    }

    #[inline]
    fn publish(&mut self) -> Result<Published> {
        let (queue, slots) = (&*self.queue, self.queue.slots.view());
        let (first, end) = (queue.published.load(Relaxed), self.next);
        if queue.closed.load(Relaxed) {
            self.next = first;
            return queue
                .flush(indices(first, end))
                .map(|()| Published::Running);
        }
        // Last first: the kernel stops at the first entry that is not its own, so it gets all or none.
        for index in indices(first, end).rev() {
            let entry = slots.slot(index);
            let staged = control(entry);
            let flags = u16::from(staged.num_sge >> STAGED_FLAGS_SHIFT) | SIW_WQE_VALID as u16;
            let num_sge = staged.num_sge % (1 << STAGED_FLAGS_SHIFT);
            set_control(
                entry,
                EntryControl {
                    flags,
                    num_sge,
                    ..staged
                },
            );
        }
        queue.published.store(end, Relaxed);

        // `siw_activate_tx_from_sq` clears an entry's flags with a full barrier, and whoever
        // finishes that entry looks for the next. So an entry still waiting vouches for ours.
        let earlier_entry_waits = end.wrapping_sub(first) < queue.capacity()
            && after_publishing(|| {
                queue.is_waiting(first.wrapping_sub(1)) && !queue.closed.load(Relaxed)
            });
        if earlier_entry_waits {
            return Ok(Published::Running);
        }
        // Rung under the lock, so that a refusal can take these entries back.
        match self.kernel.ring_doorbell(self.handle) {
            // The kernel is busy; or the QP has failed, and then the doorbell succeeds and does nothing.
            Ok(()) if queue.is_waiting(first) => Ok(Published::MayNeedFlush),
            Ok(()) => Ok(Published::Running),
            Err(error) => self.withdraw(first, error),
        }
    }
}
