//! A send request as both posting interfaces describe it, and the one validation that both pass.

mod wqe;

pub use self::wqe::Wqe;
use crate::abi::names;
use crate::abi::sys::{self, *};
use crate::abi::verbs::{self, Sge, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::error::Result;
use crate::flags::check_known;

/// The longest message that either driver carries.
pub const MAX_MESSAGE: u64 = 1 << 31;

const KNOWN_FLAGS: u32 =
    IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE | IBV_SEND_IP_CSUM;

/// A set of `IBV_WR_*` opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcodes(u32);

impl Opcodes {
    pub const SENDS: Self = Self::of(&[IBV_WR_SEND, IBV_WR_SEND_WITH_IMM]);
    pub const WRITES: Self = Self::of(&[IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM]);
    pub const ATOMICS: Self = Self::of(&[IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD]);
    /// Those that take bytes from the poster, and so can take them inline.
    pub const OUTGOING: Self = Self::of(&[IBV_WR_SEND_WITH_INV, WR_ATOMIC_WRITE])
        .and(Self::SENDS)
        .and(Self::WRITES);
    /// Those that have no local buffer. As on hardware, one that is given is ignored.
    pub const BUFFERLESS: Self = Self::of(&[IBV_WR_LOCAL_INV, IBV_WR_BIND_MW, WR_FLUSH]);

    pub const fn of(opcodes: &[u32]) -> Self {
        match opcodes {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first | Self::of(rest).0),
        }
    }

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn contains(self, opcode: u32) -> bool {
        opcode < u32::BITS && self.0 >> opcode & 1 != 0
    }

    /// The same set as `IBV_QP_EX_WITH_*` flags, whose first eleven are in opcode order.
    pub fn send_ops_flags(self) -> u64 {
        let flag = |opcode, flag| if self.contains(opcode) { flag } else { 0 };
        u64::from(self.0 & 0x7ff)
            | flag(WR_FLUSH, verbs::QP_EX_WITH_FLUSH)
            | flag(WR_ATOMIC_WRITE, verbs::QP_EX_WITH_ATOMIC_WRITE)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub wr_id: u64,
    pub opcode: u32,
    /// Without `IBV_SEND_INLINE` once validated: how the data is given decides that.
    pub flags: u32,
    /// The immediate, or the key to invalidate.
    pub imm_or_rkey: u32,
    pub operands: Operands,
}

#[derive(Clone, Copy, Debug)]
pub enum Operands {
    None,
    Remote {
        addr: u64,
        rkey: u32,
    },
    Atomic {
        addr: u64,
        rkey: u32,
        compare_add: u64,
        swap: u64,
    },
    Flush {
        addr: u64,
        rkey: u32,
        length: u64,
        placement: u8,
        level: u8,
    },
    Bind(Binding),
}

#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub addr: u64,
    pub length: u64,
    /// None unbinds the window.
    pub mr_lkey: Option<u32>,
    pub old_rkey: u32,
    pub new_rkey: u32,
    pub access: u32,
}

/// What one QP's send queue accepts.
pub struct Limits {
    pub qp_type: sys::ibv_qp_type,
    pub opcodes: Opcodes,
    pub max_sge: u32,
    pub max_inline: u32,
}

impl Limits {
    #[inline(always)] // or a send takes 27% more instructions
    pub fn check_request(&self, request: Request) -> Result<Request> {
        let (Request { opcode, flags, .. }, qp_type) = (request, self.qp_type);
        require!(
            self.opcodes.contains(opcode),
            EINVAL,
            "{} QPs of this device and kernel cannot do {}",
            names::qp_type(qp_type),
            names::opcode(opcode)
        );
        check_known(flags, KNOWN_FLAGS, "send_flags")?;
        check_operands(request.operands)?;
        Ok(Request {
            flags: flags & !(IBV_SEND_INLINE | IBV_SEND_IP_CSUM),
            ..request
        })
    }

    pub fn check_inline(&self, opcode: u32, length: u64) -> Result<u32> {
        let limit = self.max_inline;
        require!(
            Opcodes::OUTGOING.contains(opcode),
            EINVAL,
            "{} cannot take inline data",
            names::opcode(opcode)
        );
        require!(
            length <= limit.into(),
            EINVAL,
            "{length} bytes of inline data are over the QP's max_inline_data of {limit}"
        );
        Ok(length as u32)
    }
}

#[inline(always)] // or a send takes 13% more instructions
fn check_operands(operands: Operands) -> Result<()> {
    match operands {
        Operands::None | Operands::Remote { .. } => {}
        Operands::Atomic { addr, .. } => {
            require!(
                addr % 8 == 0,
                EINVAL,
                "an atomic's remote_addr {addr:#x} is not a multiple of 8"
            );
        }
        Operands::Flush {
            length,
            placement,
            level,
            ..
        } => {
            require!(
                length <= u32::MAX.into(),
                EINVAL,
                "a flush of {length} bytes is over 4 GiB"
            );
            require!(
                placement & !verbs::FLUSH_PLACEMENTS == 0 && level <= verbs::FLUSH_WHOLE_MR,
                EINVAL,
                "unknown flush type {placement:#x} or level {level}"
            );
        }
        Operands::Bind(Binding {
            addr,
            length,
            mr_lkey,
            access,
            ..
        }) => {
            require!(
                mr_lkey.is_some() || length == 0,
                EINVAL,
                "binding {length} bytes needs an MR"
            );
            require!(
                addr.checked_add(length).is_some(),
                EINVAL,
                "the window's range wraps around"
            );
            check_access(access, "mw_access_flags")?;
        }
    }
    Ok(())
}

pub fn check_access(access: u32, field: &'static str) -> Result<()> {
    check_known(access, verbs::ACCESS_KNOWN, field)
}

/// Comes before a list is read, since a wild count means a list that is not there.
pub fn check_count(count: i64, limit: u32, field: &'static str) -> Result<usize> {
    require!(
        count as u64 <= limit.into(),
        EINVAL,
        "num_sge is {count}, and the queue's {field} is {limit}"
    );
    Ok(count as usize)
}

/// Cannot wrap: the count was checked, and is far below 2^32.
pub fn total_length(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

pub fn check_message_length(length: u64) -> Result<u32> {
    require!(
        length <= MAX_MESSAGE,
        EINVAL,
        "the SGEs add up to {length} bytes, over the limit of {MAX_MESSAGE}"
    );
    Ok(length as u32)
}

/// The rules that depend on all of a request's data having been given.
pub fn check_operand_length(opcode: u32, length: u32) -> Result<()> {
    if Opcodes::ATOMICS
        .and(Opcodes::of(&[WR_ATOMIC_WRITE]))
        .contains(opcode)
    {
        // A longer buffer for the result of an atomic is harmless, and programs pass one.
        require!(
            length == 8 || (length > 8 && opcode != WR_ATOMIC_WRITE),
            EINVAL,
            "{} needs a buffer of 8 bytes, not {length}",
            names::opcode(opcode)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests;
