//! Reads posted WQEs back, for the log. The kernel clears only the flags of one that it takes.

use super::queue::{WorkQueue, control};
use crate::abi::siw::{receive, send};
use crate::abi::sys::*;
use crate::abi::verbs::Sge;
use crate::request::{Operands, Request, Wqe};

/// The one WQE of the ring that has this `wr_id`.
pub fn find<const SIZE: usize>(queue: &WorkQueue<SIZE>, wr_id: u64) -> Option<u32> {
    let mut matches = (0..queue.capacity()).filter(|&index| {
        queue.slots.slot(index).read::<0, u64>() == wr_id && queue.control(index).num_sge != 0
    });
    matches.next().filter(|_| matches.next().is_none())
}

pub fn read_send(queue: &WorkQueue<{ send::SIZE }>, index: u32) -> Wqe {
    let slot = queue.slots.slot(index);
    let control = control(slot);
    let remote = Operands::Remote {
        addr: slot.read::<{ send::REMOTE_ADDR }, _>(),
        rkey: control.rkey,
    };
    let (opcode, operands) = match control.opcode.into() {
        SIW_OP_WRITE => (IBV_WR_RDMA_WRITE, remote),
        SIW_OP_READ => (IBV_WR_RDMA_READ, remote),
        SIW_OP_SEND_REMOTE_INV => (IBV_WR_SEND_WITH_INV, Operands::None),
        _ => (IBV_WR_SEND, Operands::None),
    };
    let request = Request {
        wr_id: slot.read::<0, _>(),
        opcode,
        flags: 0,
        imm_or_rkey: control.rkey,
        operands,
    };
    let sges = || (slot.read_list::<{ send::SGES }, Sge>()).take(control.num_sge.into());
    let length = sges().fold(0_u32, |sum, sge| sum.saturating_add(sge.length));
    // The SGE that gives the length of inline data has neither address nor key.
    Wqe::send(
        request,
        length,
        sges().filter(|sge| (sge.addr, sge.lkey) != (0, 0)),
    )
}

pub fn read_receive(queue: &WorkQueue<{ receive::SIZE }>, index: u32) -> Wqe {
    let slot = queue.slots.slot(index);
    let sges = slot.read_list::<{ receive::SGES }, Sge>();
    Wqe::receive(slot.read::<0, _>(), sges.take(control(slot).num_sge.into()))
}
