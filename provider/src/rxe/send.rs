//! Writes send WQEs. Every request of either interface goes through here.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use triomphe::Arc;

use super::bad_buffer::BufferCheck;
use super::doorbell::Requester;
use super::empty_write::{EmptyWrites, is_empty_write};
use super::fence::{Fences, READS};
use super::large::Pacer;
use super::status::{FailedSend, OVERSIZE_DATAGRAM};
use super::wqe::{self, FLAGS, SendQueue, SendSlot};
use crate::abi::rxe::{self, send::*, *};
use crate::abi::sys::*;
use crate::abi::verbs::Sge;
use crate::driver::{Address, Published, SendRing};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::request::{Operands, Request};

pub struct Sends {
    queue: SendQueue,
    pacer: Pacer,
    /// The WQE being written. Those from the producer index up to it are finished.
    next: u32,
    may_skip_doorbells: bool,
    /// A fenced WQE may still be ahead of the next one.
    is_behind_fence: bool,
    has_unpublished_fence: bool,
    has_unpublished_read_behind_fence: bool,
    has_unpublished_empty_write: bool,
    /// A longer request takes the slow way: over the port's MTU on a UD QP, or any with a `buffer_check`.
    longest_unchecked: u32,
    buffer_check: Option<BufferCheck>,
    kernel: Kernel,
    state: Arc<SendState>,
}

/// What is also needed without the send queue's lock.
#[derive(Default)]
pub struct SendState {
    pub failed: FailedSend,
    pub fences: Fences,
    pub empty_writes: EmptyWrites,
    /// A send with invalidate was posted.
    pub has_invalidated: AtomicBool,
}

impl Sends {
    pub fn new(
        kernel: Kernel,
        queue: SendQueue,
        pacer: Pacer,
        qp_type: ibv_qp_type,
        requester: Requester,
        state: Arc<SendState>,
        buffer_check: BufferCheck,
    ) -> Result<Self> {
        let checks_buffers = qp_type == IBV_QPT_RC && requester == Requester::IgnoresFailedQps;
        Ok(Self {
            next: queue.outgoing().0.get(),
            queue,
            pacer,
            may_skip_doorbells: requester.may_skip_doorbells(qp_type),
            is_behind_fence: false,
            has_unpublished_fence: false,
            has_unpublished_read_behind_fence: false,
            has_unpublished_empty_write: false,
            longest_unchecked: match qp_type {
                IBV_QPT_UD => kernel.active_mtu()?,
                _ if checks_buffers => 0,
                _ => u32::MAX,
            },
            buffer_check: checks_buffers.then_some(buffer_check),
            kernel,
            state,
        })
    }

    #[cold]
    fn check_finished(&mut self, length: u32) {
        match &self.buffer_check {
            _ if length == 0 => self.has_unpublished_empty_write |= is_empty_write(self.slot()),
            Some(check) => check.apply(self.slot()),
            None => self.check_datagram_length(length),
        }
    }

    /// The kernel would report success and send nothing, so this makes it fail the WQE instead.
    fn check_datagram_length(&mut self, length: u32) {
        // The interface's MTU may have grown.
        self.longest_unchecked = self.kernel.active_mtu().unwrap_or(self.longest_unchecked);
        if length > self.longest_unchecked {
            self.slot().write::<0, _>(SendHead {
                opcode: OVERSIZE_DATAGRAM,
                ..wqe::head(self.slot())
            });
        }
    }

    #[cold]
    fn track_fences(&mut self, opcode: u32, is_fenced: bool) {
        let fences = &self.state.fences;
        self.has_unpublished_fence |= is_fenced && fences.set(&self.queue, self.next);
        self.is_behind_fence = self.has_unpublished_fence || fences.remain();
        self.has_unpublished_read_behind_fence |= self.is_behind_fence && READS.contains(opcode);
    }

    fn slot(&self) -> SendSlot<'_> {
        self.queue.slot(self.next)
    }

    fn set_transfer(&self, flag: u32, length: u32, num_sge: u32) {
        let slot = self.slot();
        let [flags, immediate]: [u32; 2] = slot.read::<FLAGS, _>();
        slot.write::<FLAGS, _>([flags & !IBV_SEND_INLINE | flag, immediate]);
        // The first four fields of a `Transfer`: `length`, `resid`, `cur_sge` and `num_sge`.
        slot.write::<TRANSFER, _>([length, length, 0, num_sge]);
    }
}

impl SendRing for Sends {
    #[inline(always)] // or a send takes 17% more instructions
    fn begin(&mut self, request: &Request) -> Result<()> {
        let capacity = self.queue.capacity();
        require!(
            self.queue
                .distance(self.queue.outgoing().1.get(), self.next)
                != capacity,
            ENOMEM,
            "the send queue is full: max_send_wr is {capacity}; wait for completions"
        );
        let slot = self.slot();
        if wqe::progress(slot).status != IBV_WC_SUCCESS {
            self.state.failed.save(slot);
        }
        let Request {
            wr_id,
            opcode,
            flags,
            imm_or_rkey: ex,
            operands,
        } = *request;
        slot.write::<0, _>(SendHead {
            wr_id,
            reserved: 0,
            opcode,
            send_flags: flags & !IBV_SEND_FENCE,
            ex,
        });
        let (iova, length) = write_operands(slot, operands);
        slot.write::<PROGRESS, _>(Progress {
            status: 0,
            state: 0,
            iova,
        });
        slot.write::<BOOKKEEPING, _>(0_u64);
        slot.write::<TRANSFER, _>(Transfer {
            length,
            resid: length,
            ..Default::default()
        });
        if flags & IBV_SEND_FENCE != 0 || self.is_behind_fence {
            self.track_fences(opcode, flags & IBV_SEND_FENCE != 0);
        }
        if opcode == IBV_WR_SEND_WITH_INV {
            self.state.has_invalidated.store(true, Relaxed);
        }
        Ok(())
    }

    fn set_destination(&mut self, address: &Address, remote_qpn: u32, remote_qkey: u32) {
        let (slot, ah_num) = (self.slot(), address.number);
        slot.write::<OPERANDS, _>(DatagramOperands {
            remote_qpn,
            remote_qkey,
            pkey_index: 0,
            reserved: 0,
            ah_num,
        });
        if ah_num == 0 {
            std::hint::cold_path();
            slot.write::<ADDRESS_VECTOR, _>(address.vector);
        }
    }

    #[inline]
    fn set_sges(&mut self, sges: &[Sge], length: u32) -> Result<()> {
        self.set_transfer(0, length, sges.len() as u32);
        self.slot().write_list::<DATA, _>(sges.iter().copied());
        Ok(())
    }

    fn set_inline<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, length: u32) -> Result<()> {
        self.set_transfer(IBV_SEND_INLINE, length, 0);
        self.slot().write_bytes::<DATA>(parts);
        Ok(())
    }

    fn finish(&mut self) {
        let [length, _]: [u32; 2] = self.slot().read::<TRANSFER, _>();
        if length == 0 || length > self.longest_unchecked {
            self.check_finished(length);
        }
        self.next = self.queue.wrap(self.next.wrapping_add(1));
        self.pacer.before_writing(&self.queue, self.next);
    }

    fn discard(&mut self) {
        self.next = self.queue.outgoing().0.get();
    }

    #[inline]
    fn publish(&mut self) -> Result<Published> {
        let first = self.queue.outgoing().0.get();
        self.queue.outgoing().0.advance(self.next);
        self.pacer.after_publishing();
        let has_empty_write = self.has_unpublished_empty_write;
        if has_empty_write {
            self.has_unpublished_empty_write = false;
            self.state.empty_writes.note_published();
        }
        if self.has_unpublished_fence | self.has_unpublished_read_behind_fence {
            self.has_unpublished_fence = false;
            let read_behind = std::mem::take(&mut self.has_unpublished_read_behind_fence);
            self.state.fences.note_published(read_behind);
        } else if self.may_skip_doorbells
            && !has_empty_write
            && Requester::will_reach(&self.queue, first, self.next)
        {
            return Ok(Published::Running);
        }
        Ok(Published::NeedDoorbell)
    }
}

/// Returns the remote address, and the length of a request that has one without having data.
#[inline]
fn write_operands(slot: SendSlot<'_>, operands: Operands) -> (u64, u32) {
    match operands {
        Operands::None => (0, 0),
        Operands::Remote {
            addr: remote_addr,
            rkey,
        } => {
            slot.write::<OPERANDS, _>(RemoteOperands {
                remote_addr,
                rkey,
                reserved: 0,
            });
            (remote_addr, 0)
        }
        Operands::Atomic {
            addr: remote_addr,
            rkey,
            compare_add,
            swap,
        } => {
            slot.write::<OPERANDS, _>(AtomicOperands {
                remote_addr,
                compare_add,
                swap,
                rkey,
                reserved: 0,
            });
            (remote_addr, 0)
        }
        Operands::Flush {
            addr: remote_addr,
            rkey,
            length,
            placement,
            level,
        } => {
            let length = length as u32;
            slot.write::<OPERANDS, _>(FlushOperands {
                remote_addr,
                length,
                rkey,
                placement,
                level,
                padding: [0; 6],
            });
            (remote_addr, length)
        }
        Operands::Bind(binding) => {
            slot.write::<OPERANDS, _>(rxe::WindowOperands {
                addr: binding.addr,
                length: binding.length,
                mr_lkey: binding.mr_lkey.unwrap_or(0),
                mw_rkey: binding.old_rkey,
                rkey: binding.new_rkey,
                access: binding.access,
            });
            (0, 0)
        }
    }
}
