//! A posted request as it is read back from its queue, after a failure or for the log.

use super::{Opcodes, Request, total_length};
use crate::abi::verbs::Sge;

/// No device takes more.
const MAX_SGES: usize = 32;

#[derive(Clone, Copy)]
pub struct Wqe {
    pub wr_id: u64,
    /// None for a receive.
    pub send: Option<Request>,
    /// Of the message, or of a receive's buffers.
    pub length: u64,
    /// Unused ones have no length.
    sges: [Sge; MAX_SGES],
}

impl Wqe {
    pub fn receive(wr_id: u64, list: impl Iterator<Item = Sge>) -> Self {
        let mut sges = [Sge::default(); MAX_SGES];
        for (place, sge) in sges.iter_mut().zip(list) {
            *place = sge;
        }
        Self {
            wr_id,
            send: None,
            length: total_length(&sges),
            sges,
        }
    }

    /// Inline data has a length and no SGE.
    pub fn send(request: Request, length: u32, list: impl Iterator<Item = Sge>) -> Self {
        Self {
            send: Some(request),
            length: length.into(),
            ..Self::receive(request.wr_id, list)
        }
    }

    pub fn opcode(&self) -> Option<u32> {
        self.send.map(|request| request.opcode)
    }

    /// The SGEs that have a length. The keys of the others are never checked.
    pub fn buffers(&self) -> impl Iterator<Item = Sge> {
        self.sges.iter().copied().filter(|sge| sge.length != 0)
    }

    pub fn fills_its_buffers(&self) -> bool {
        !self
            .opcode()
            .is_some_and(|opcode| Opcodes::OUTGOING.contains(opcode))
    }
}
