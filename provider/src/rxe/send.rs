//! Writes send entries. Every request of either interface goes through here.

use super::doorbell::Requester;
use super::queue::Queue;
use crate::abi::rxe::{self, send::*, *};
use crate::abi::sys::IBV_SEND_INLINE;
use crate::abi::verbs::Sge;
use crate::driver::{Address, Published, SendRing};
use crate::error::Result;
use crate::request::{Operands, Request};
use crate::ring::Slot;

pub type SendQueue = Queue<DATA>;

/// The word of an entry that holds `send_flags` and the immediate.
const FLAGS: usize = std::mem::offset_of!(SendHead, send_flags);

pub struct Sends {
    queue: SendQueue,
    /// The entry being written. Those from the producer index up to it are finished.
    next: u32,
    requester: Requester,
}

impl Sends {
    pub fn new(queue: SendQueue, requester: Requester) -> Self {
        Self {
            next: queue.outgoing().0.get(),
            queue,
            requester,
        }
    }

    #[inline(always)]
    fn entry(&self) -> Slot<'_, DATA> {
        self.queue.slot(self.next)
    }

    #[inline(always)]
    fn set_transfer(&self, flag: u32, length: u32, num_sge: u32) {
        let entry = self.entry();
        let [flags, immediate]: [u32; 2] = entry.read::<FLAGS, _>();
        entry.write::<FLAGS, _>([flags & !IBV_SEND_INLINE | flag, immediate]);
        // The first four fields of a `Transfer`: `length`, `resid`, `cur_sge` and `num_sge`.
        entry.write::<TRANSFER, _>([length, length, 0, num_sge]);
    }
}

impl SendRing for Sends {
    #[inline(always)]
    fn begin(&mut self, request: &Request) -> Result<()> {
        let capacity = self.queue.capacity();
        require!(
            self.queue
                .distance(self.queue.outgoing().1.get(), self.next)
                != capacity,
            ENOMEM,
            "the send queue is full: max_send_wr is {capacity}; wait for completions"
        );
        self.queue.before_posting(self.next);
        let entry = self.entry();
        let Request {
            wr_id,
            opcode,
            flags: send_flags,
            word: ex,
            operands,
        } = *request;
        entry.write::<0, _>(SendHead {
            wr_id,
            reserved: 0,
            opcode,
            send_flags,
            ex,
        });
        let (iova, length) = write_operands(entry, operands);
        entry.write::<PROGRESS, _>(Progress {
            status: 0,
            state: 0,
            iova,
        });
        entry.write::<BOOKKEEPING, _>(0_u64);
        entry.write::<TRANSFER, _>(Transfer {
            length,
            resid: length,
            ..Default::default()
        });
        Ok(())
    }

    #[inline(always)]
    fn set_destination(&mut self, address: &Address, remote_qpn: u32, remote_qkey: u32) {
        let (entry, ah_num) = (self.entry(), address.number);
        entry.write::<OPERANDS, _>(DatagramOperands {
            remote_qpn,
            remote_qkey,
            pkey_index: 0,
            reserved: 0,
            ah_num,
        });
        if ah_num == 0 {
            entry.write::<ADDRESS_VECTOR, _>(address.vector);
        }
    }

    #[inline(always)]
    fn set_sges(&mut self, sges: &[Sge], length: u32) -> Result<()> {
        self.set_transfer(0, length, sges.len() as u32);
        self.entry().write_list::<DATA, _>(sges.iter().copied());
        Ok(())
    }

    #[inline(always)]
    fn set_inline<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, length: u32) -> Result<()> {
        self.set_transfer(IBV_SEND_INLINE, length, 0);
        self.entry().write_bytes::<DATA>(parts);
        Ok(())
    }

    #[inline(always)]
    fn finish(&mut self) {
        self.next = self.queue.wrap(self.next.wrapping_add(1));
    }

    #[inline(always)]
    fn discard(&mut self) {
        self.next = self.queue.outgoing().0.get();
    }

    #[inline(always)]
    fn publish(&mut self) -> Result<Published> {
        let (producer, _) = self.queue.outgoing();
        let first = producer.get();
        producer.advance(self.next);
        Ok(
            match self.requester.will_reach(&self.queue, first, self.next) {
                true => Published::Running,
                false => Published::NeedDoorbell,
            },
        )
    }
}

/// Returns the remote address, and the length of a request that has one without having data.
#[inline(always)]
fn write_operands(entry: Slot<'_, DATA>, operands: Operands) -> (u64, u32) {
    match operands {
        Operands::None => (0, 0),
        Operands::Remote {
            addr: remote_addr,
            rkey,
        } => {
            entry.write::<OPERANDS, _>(RemoteOperands {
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
            entry.write::<OPERANDS, _>(AtomicOperands {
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
            entry.write::<OPERANDS, _>(FlushOperands {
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
            entry.write::<OPERANDS, _>(rxe::WindowOperands {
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
