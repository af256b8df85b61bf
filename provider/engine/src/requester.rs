//! The requester: turns a WQE into a message for the responder, and completes it.

use std::net::Ipv6Addr;

use ferroce_abi::sys::*;
use ferroce_abi::verbs::{Completion, WR_ATOMIC_WRITE, WR_FLUSH};

use crate::arena::{Arena, U64, address_of};
use crate::key::Span;
use crate::plan::{NO_REGION, Piece};
use crate::qp::{self, Path, Qp, Wqe};
use crate::vitals::Vitals;

pub const HEADER_LENGTH: u32 = 40;
const WC_FLUSH: u32 = 8;
const WC_ATOMIC_WRITE: u32 = 9;

/// What the responder is told of a request: the headers of its packets.
#[derive(Clone, Copy)]
pub struct Message {
    pub opcode: u32,
    pub length: u32,
    pub immediate: u32,
    /// A datagram's Q_Key.
    pub rkey: u32,
    pub remote_address: u64,
    pub solicited: bool,
    pub source_qp: u32,
    pub log2_mtu: u32,
}

impl Message {
    #[inline]
    pub fn has_immediate(&self) -> bool {
        matches!(
            self.opcode,
            IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM
        )
    }

    #[inline]
    pub fn is_atomic(&self) -> bool {
        matches!(
            self.opcode,
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD
        )
    }

    #[inline]
    pub fn packets(&self) -> u32 {
        (self.length.saturating_sub(1) >> self.log2_mtu) + 1
    }
}

/// A WQE, read once, since its writer may be writing garbage.
pub struct Request<'a> {
    pub message: Message,
    pub wqe: &'a Wqe,
    pub signaled: bool,
    inline: bool,
    data: &'a [U64],
    arena: &'a Arena,
    pd: u32,
}

impl<'a> Request<'a> {
    #[inline]
    pub fn new(arena: &'a Arena, qp: &Qp, (wqe, data): (&'a Wqe, &'a [U64])) -> Self {
        let (flags, mut rkey) = (wqe.flags.get(), wqe.rkey.get());
        // A Q_Key with its top bit set stands for the QP's own.
        if qp.qp_type.get() == IBV_QPT_UD && rkey >> 31 != 0 {
            rkey = qp.qkey.get();
        }
        Self {
            message: Message {
                opcode: wqe.opcode.get(),
                length: wqe.length.get().min(1 << 31),
                immediate: wqe.immediate.get(),
                rkey,
                remote_address: wqe.remote_address.get(),
                solicited: flags & IBV_SEND_SOLICITED != 0,
                source_qp: qp.qp_num.get(),
                log2_mtu: qp.log2_mtu.get() & 15,
            },
            wqe,
            signaled: flags & IBV_SEND_SIGNALED != 0 || qp.signal_all.get() != 0,
            inline: flags & IBV_SEND_INLINE != 0,
            data,
            arena,
            pd: qp.pd.get(),
        }
    }

    /// The oldest request of a QP, if it has one.
    pub fn oldest(arena: &'a Arena, qp: &Qp) -> Option<Self> {
        let ring = arena.ring(&qp.wqes).filter(|_| qp.send.waiting() != 0)?;
        Some(Self::new(arena, qp, ring.at(qp.send.consumer.get())))
    }

    /// What an atomic leaves in a word that held `old`.
    pub fn atomic_result(&self, old: u64) -> u64 {
        let [compare_add, swap, _] = self.wqe.operands.each_ref().map(U64::get);
        match self.message.opcode {
            IBV_WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(compare_add),
            _ if old == compare_add => swap,
            _ => old,
        }
    }

    /// A datagram's destination.
    #[inline]
    pub fn remote_qp(&self) -> u32 {
        self.message.remote_address as u32 & qp::MULTICAST_QP
    }

    /// Passes each piece of the local buffer, with its key unless it is inline, and its place in the
    /// message. Fails with the completion's status if an SGE is bad.
    #[inline]
    pub fn buffer(
        &self,
        writing: bool,
        mut visit: impl FnMut(Piece, Option<Span<'a>>, u64),
    ) -> Result<(), u32> {
        let length = self.message.length;
        if self.inline {
            if writing || length as usize > size_of_val(self.data) {
                return Err(IBV_WC_LOC_LEN_ERR);
            }
            visit(
                Piece {
                    address: address_of(self.data),
                    length,
                    region: NO_REGION,
                },
                None,
                0,
            );
            return Ok(());
        }
        let mut start = 0;
        for sge in qp::sges(self.data, self.wqe.num_sge.get()) {
            let span = (self.arena.translate_sge(sge, self.pd, writing, u32::MAX))
                .ok_or(IBV_WC_LOC_PROT_ERR)?;
            visit(span.into(), Some(span), start);
            start += u64::from(span.length);
        }
        if start == length.into() {
            Ok(())
        } else {
            Err(IBV_WC_LOC_LEN_ERR)
        }
    }

    #[inline]
    pub fn completion(&self, status: u32) -> Completion {
        let message = &self.message;
        let opcode = match message.opcode {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_WC_RDMA_WRITE,
            IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
            IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
            IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
            IBV_WR_LOCAL_INV => IBV_WC_LOCAL_INV,
            IBV_WR_BIND_MW => IBV_WC_BIND_MW,
            WR_FLUSH => WC_FLUSH,
            WR_ATOMIC_WRITE => WC_ATOMIC_WRITE,
            _ => IBV_WC_SEND,
        };
        Completion {
            wr_id: self.wqe.wr_id.get(),
            status,
            opcode,
            byte_len: message.length,
            qp_num: message.source_qp,
            wc_flags: if message.has_immediate() {
                IBV_WC_WITH_IMM
            } else {
                0
            },
            ..Default::default()
        }
    }

    /// The IP header that a datagram's receiver finds before its bytes, and the packet type that
    /// RoCE cards give as the completion's service level.
    pub fn routing_header(&self, vitals: &Vitals) -> ([u8; HEADER_LENGTH as usize], u8) {
        const UDP: u8 = 17;
        let path = Path::load(&self.wqe.operands);
        let source = vitals.gid(path.sgid_index);
        // The UDP, base and datagram headers, the immediate, the padded payload and the ICRC.
        let immediate = if self.message.has_immediate() { 4 } else { 0 };
        let payload = (8 + 12 + 8 + immediate + self.message.length.next_multiple_of(4) + 4) as u16;
        let mut header = [0; HEADER_LENGTH as usize];
        if Ipv6Addr::from(path.dgid).to_ipv4_mapped().is_none() {
            let first = 6 << 28 | u32::from(path.traffic_class) << 20 | path.flow_label & 0xf_ffff;
            header[..4].copy_from_slice(&first.to_be_bytes());
            header[4..6].copy_from_slice(&payload.to_be_bytes());
            (header[6], header[7]) = (UDP, path.hop_limit);
            header[8..24].copy_from_slice(&source);
            header[24..].copy_from_slice(&path.dgid);
            return (header, 1);
        }
        let [high, low] = payload.wrapping_add(20).to_be_bytes();
        header[20..30].copy_from_slice(&[
            0x45,
            path.traffic_class,
            high,
            low,
            0,
            0,
            0x40,
            0,
            path.hop_limit,
            UDP,
        ]);
        header[32..36].copy_from_slice(&source[12..]);
        header[36..].copy_from_slice(&path.dgid[12..]);
        let words = header[20..].as_chunks().0.iter();
        let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        header[30..32].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
        (header, 2)
    }
}
