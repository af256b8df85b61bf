//! Reads posted WQEs back. The kernel leaves them in their slots when it completes them.

use super::queue::Queue;
use crate::abi::rxe::{self, *};
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::request::{Binding, Opcodes, Operands, Request, Wqe};
use crate::ring::Slot;

pub type SendQueue = Queue<{ send::DATA }>;
pub type SendSlot<'a> = Slot<'a, { send::DATA }>;
pub type ReceiveSlot<'a> = Slot<'a, { receive::DATA }>;

/// More of the kernel's `enum wqe_state`: it has not started on the WQE; its requester failed it.
pub const STATE_POSTED: u32 = 0;
pub const STATE_ERROR: u32 = 4;

/// No kernel has this operation, so its requester fails the WQE as it does one with a bad buffer.
const UNSENDABLE: u32 = IBV_WR_TSO;

/// The word of a send WQE that holds `send_flags` and the immediate.
pub const FLAGS: usize = std::mem::offset_of!(SendHead, send_flags);

pub fn head(slot: SendSlot<'_>) -> SendHead {
    slot.read::<0, _>()
}

pub fn progress(slot: SendSlot<'_>) -> Progress {
    slot.read::<{ send::PROGRESS }, _>()
}

pub fn send_transfer(slot: SendSlot<'_>) -> Transfer {
    slot.read::<{ send::TRANSFER }, _>()
}

pub fn receive_transfer(slot: ReceiveSlot<'_>) -> Transfer {
    slot.read::<{ receive::TRANSFER }, _>()
}

/// For a request that has no immediate, since its own opcode is kept there.
pub fn make_unsendable(slot: SendSlot<'_>) {
    let head = head(slot);
    slot.write::<0, _>(SendHead {
        opcode: UNSENDABLE,
        ex: head.opcode,
        ..head
    });
}

pub fn read_send(slot: SendSlot<'_>) -> Wqe {
    let (head, transfer) = (head(slot), send_transfer(slot));
    let opcode = if head.opcode == UNSENDABLE {
        head.ex
    } else {
        head.opcode
    };
    let request = Request {
        wr_id: head.wr_id,
        opcode,
        flags: head.send_flags,
        imm_or_rkey: head.ex,
        operands: read_operands(slot, opcode),
    };
    let sges = slot
        .read_list::<{ send::DATA }, Sge>()
        .take(transfer.num_sge as usize);
    Wqe::send(request, transfer.length, sges)
}

pub fn read_receive(slot: ReceiveSlot<'_>) -> Wqe {
    let count = receive_transfer(slot).num_sge;
    let sges = slot
        .read_list::<{ receive::DATA }, Sge>()
        .take(count as usize);
    Wqe::receive(slot.read::<0, _>(), sges)
}

/// Atomics and flushes are given as the remote range that they name.
fn read_operands(slot: SendSlot<'_>, opcode: u32) -> Operands {
    const AT: usize = send::OPERANDS;
    let (addr, rkey) = match opcode {
        IBV_WR_BIND_MW => {
            let bind: rxe::WindowOperands = slot.read::<AT, _>();
            return Operands::Bind(Binding {
                addr: bind.addr,
                length: bind.length,
                mr_lkey: (bind.length != 0).then_some(bind.mr_lkey),
                old_rkey: bind.mw_rkey,
                new_rkey: bind.rkey,
                access: bind.access,
            });
        }
        WR_FLUSH => {
            let flush: FlushOperands = slot.read::<AT, _>();
            (flush.remote_addr, flush.rkey)
        }
        _ if Opcodes::ATOMICS.contains(opcode) => {
            let atomic: AtomicOperands = slot.read::<AT, _>();
            (atomic.remote_addr, atomic.rkey)
        }
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ | WR_ATOMIC_WRITE => {
            let remote: RemoteOperands = slot.read::<AT, _>();
            (remote.remote_addr, remote.rkey)
        }
        _ => return Operands::None,
    };
    Operands::Remote { addr, rkey }
}
