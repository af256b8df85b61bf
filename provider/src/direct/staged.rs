//! Reads back a validated request that the rxe driver has written and the kernel has not been shown.

use std::sync::atomic::Ordering::Relaxed;

use super::link::{Obstacle, Spans, Step};
use super::os::Span;
use super::shared::held::sge;
use super::shared::keys::{Keys, Known};
use crate::abi::rxe::send::{DATA, OPERANDS, TRANSFER};
use crate::abi::rxe::{RemoteOperands, SendHead, Transfer};
use crate::abi::sys::*;
use crate::abi::verbs::{Completion, Sge};
use crate::request::Opcodes;
use crate::ring::Slot;

/// One system call copies a little less than 2 GiB.
const LONGEST: u32 = 1 << 30;
const CARRIED: Opcodes = Opcodes::SENDS
    .and(Opcodes::WRITES)
    .and(Opcodes::of(&[IBV_WR_RDMA_READ]));
const USE_A_RECEIVE: Opcodes = Opcodes::SENDS.and(Opcodes::of(&[
    IBV_WR_SEND_WITH_INV,
    IBV_WR_RDMA_WRITE_WITH_IMM,
]));

pub struct Staged<'a> {
    entry: Slot<'a, DATA>,
    wr_id: u64,
    pub opcode: u32,
    pub flags: u32,
    pub immediate: u32,
    pub length: u32,
    sges: u32,
}

impl<'a> Staged<'a> {
    #[inline]
    pub fn new(entry: Slot<'a, DATA>) -> Self {
        let SendHead {
            wr_id,
            opcode,
            send_flags: flags,
            ex: immediate,
            ..
        } = entry.read::<0, _>();
        let Transfer {
            length,
            num_sge: sges,
            ..
        } = entry.read::<TRANSFER, _>();
        Self {
            entry,
            wr_id,
            opcode,
            flags,
            immediate,
            length,
            sges,
        }
    }

    #[inline]
    pub fn is_in_scope(&self) -> bool {
        CARRIED.contains(self.opcode) && self.length <= LONGEST
    }

    #[inline]
    pub fn uses_a_receive(&self) -> bool {
        USE_A_RECEIVE.contains(self.opcode)
    }

    #[inline]
    pub fn remote(&self) -> Sge {
        let RemoteOperands {
            remote_addr, rkey, ..
        } = self.entry.read::<OPERANDS, _>();
        Sge {
            addr: remote_addr,
            length: self.length,
            lkey: rkey,
        }
    }

    /// Lists the request's memory in this process, if the kernel would allow it.
    #[inline]
    pub fn list_memory(&self, keys: &Keys, known: &mut Known, pd: u32, spans: &mut Spans) -> Step {
        let data = self.entry.words::<DATA>();
        spans.clear();
        if self.flags & IBV_SEND_INLINE != 0 {
            return spans.push(Span::of(data).part(0, self.length.into()));
        }
        let rights = if self.opcode == IBV_WR_RDMA_READ {
            IBV_ACCESS_LOCAL_WRITE
        } else {
            0
        };
        (data.chunks_exact(2).take(self.sges as usize))
            .map(|words| sge(words[0].load(Relaxed), words[1].load(Relaxed)))
            .filter(|sge| sge.length != 0)
            .try_for_each(|sge| {
                spans.push(
                    keys.resolve(known, pd, rights, sge)
                        .ok_or(Obstacle::Uncertain)?,
                )
            })
    }

    #[inline]
    pub fn completion(&self, qp_num: u32) -> Completion {
        let (opcode, wc_flags) = match self.opcode {
            IBV_WR_SEND => (IBV_WC_SEND, 0),
            IBV_WR_SEND_WITH_IMM => (IBV_WC_SEND, IBV_WC_WITH_IMM),
            IBV_WR_RDMA_WRITE => (IBV_WC_RDMA_WRITE, 0),
            IBV_WR_RDMA_WRITE_WITH_IMM => (IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM),
            _ => (IBV_WC_RDMA_READ, 0),
        };
        Completion {
            wr_id: self.wr_id,
            opcode,
            byte_len: self.length,
            qp_num,
            wc_flags,
            ..Default::default()
        }
    }
}
