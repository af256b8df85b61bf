//! The responder: says where a message may land, and completes the receive that it uses. It knows
//! nothing of the requester but the message.

use ferroce_abi::sys::*;
use ferroce_abi::verbs::Completion;

use crate::arena::{Arena, U64};
use crate::key::Span;
use crate::qp::{self, Qp, Receive};
use crate::requester::Message;

/// Why the responder refuses a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    InvalidRequest,
    Access,
    /// The oldest receive is at fault, and completes with this status.
    Receive(u32),
    /// A datagram with the wrong Q_Key.
    Dropped,
}

pub struct Responder<'a> {
    pub arena: &'a Arena,
    pub qp: &'a Qp,
}

impl<'a> Responder<'a> {
    /// The checks that every message passes.
    #[inline]
    pub fn admit(&self, message: &Message) -> Result<(), Nak> {
        if self.qp.qp_type.get() == IBV_QPT_UD {
            return if message.rkey == self.qp.qkey.get() {
                Ok(())
            } else {
                Err(Nak::Dropped)
            };
        }
        // Ends that disagree on the MTU understand only packets that fit both.
        let own = self.qp.log2_mtu.get();
        let understood =
            own == message.log2_mtu || message.length <= 1 << own.min(message.log2_mtu);
        if understood {
            Ok(())
        } else {
            Err(Nak::InvalidRequest)
        }
    }

    /// The bytes that a write, a read or an atomic names. An access of no bytes needs no key.
    #[inline]
    pub fn access(
        &self,
        message: &Message,
        length: u32,
        right: u32,
    ) -> Result<Option<Span<'a>>, Nak> {
        if self.qp.access.get() & right != right {
            return Err(Nak::InvalidRequest);
        }
        if length == 0 {
            return Ok(None);
        }
        let (pd, qp_num) = (self.qp.pd.get(), self.qp.qp_num.get());
        let span = self
            .arena
            .translate(message.rkey, pd, right, message.remote_address, length);
        let span = span.filter(|span| [0, qp_num].contains(&span.key.qp_num.get()));
        span.map(Some).ok_or(Nak::Access)
    }

    pub fn atomic_target(&self, message: &Message) -> Result<Span<'a>, Nak> {
        match message.remote_address % 8 {
            0 => self
                .access(message, 8, IBV_ACCESS_REMOTE_ATOMIC)?
                .ok_or(Nak::Access),
            _ => Err(Nak::InvalidRequest),
        }
    }

    /// Passes each piece of a receive's buffer that `length` bytes use, with its place in the message.
    #[inline]
    pub fn scatter(
        &self,
        (receive, data): (&Receive, &[U64]),
        pd: u32,
        length: u32,
        mut visit: impl FnMut(Span<'a>, u64),
    ) -> Result<(), Nak> {
        let too_short = Err(Nak::Receive(IBV_WC_LOC_LEN_ERR));
        if u64::from(length) > receive.length.get().into()
            && receive.length.get() != i32::MAX as u32
        {
            return too_short;
        }
        let (mut start, mut sges) = (0, qp::sges(data, receive.num_sge.get()));
        while start < length.into() {
            let Some(sge) = sges.next() else {
                return too_short;
            };
            let span = self
                .arena
                .translate_sge(sge, pd, true, length - start as u32);
            let span = span.ok_or(Nak::Receive(IBV_WC_LOC_PROT_ERR))?;
            visit(span, start);
            start += u64::from(span.length);
        }
        Ok(())
    }

    /// `length` counts a datagram's routing header, and `packet_type` is zero unless it is one.
    #[inline]
    pub fn completion(
        &self,
        message: &Message,
        wr_id: u64,
        length: u32,
        packet_type: u8,
    ) -> Completion {
        let flag = match message.opcode {
            IBV_WR_SEND => 0,
            IBV_WR_SEND_WITH_INV => IBV_WC_WITH_INV,
            _ => IBV_WC_WITH_IMM,
        };
        Completion {
            wr_id,
            opcode: match message.opcode {
                IBV_WR_RDMA_WRITE_WITH_IMM => IBV_WC_RECV_RDMA_WITH_IMM,
                _ => IBV_WC_RECV,
            },
            byte_len: length,
            imm_data: if flag == 0 { 0 } else { message.immediate },
            qp_num: self.qp.qp_num.get(),
            src_qp: message.source_qp,
            wc_flags: flag | if packet_type == 0 { 0 } else { IBV_WC_GRH },
            sl: packet_type,
            ..Default::default()
        }
    }
}
