//! The rings of `siw`. They have no indices: a flag in each entry says whose it is.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const ABI_VERSIONS: (u32, u32) = (1, 1);
pub const MAX_INLINE: u32 = 80;

#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable)]
pub struct CqResponse {
    pub cq_id: u32,
    pub num_cqe: u32,
    pub cq_key: u64,
}

#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable)]
pub struct QpResponse {
    pub qp_id: u32,
    pub num_sqe: u32,
    pub num_rqe: u32,
    pub pad: u32,
    pub sq_key: u64,
    pub rq_key: u64,
}

#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable)]
pub struct SrqResponse {
    pub num_rqe: u32,
    pub pad: u32,
    pub srq_key: u64,
}

/// Every entry starts with its `wr_id`, followed by the word that holds its flags.
pub const CONTROL: usize = 8;

/// The control word of `struct siw_sqe` and `struct siw_rqe`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct EntryControl {
    pub flags: u16,
    pub num_sge: u8,
    pub opcode: u8,
    pub rkey: u32,
}

/// The control word of `struct siw_cqe`.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct CompletionControl {
    pub flags: u8,
    pub opcode: u8,
    pub status: u16,
    pub bytes: u32,
}

/// Offsets in `struct siw_sqe`.
pub mod send {
    pub const REMOTE_ADDR: usize = 16;
    pub const SGES: usize = 24;
    /// Inline data follows the first SGE, which holds its length.
    pub const INLINE: usize = 40;
    pub const SIZE: usize = 120;
}

/// Offsets in `struct siw_rqe`.
pub mod receive {
    pub const SGES: usize = 16;
    pub const SIZE: usize = 112;
}

/// Offsets in `struct siw_cqe`. A `struct siw_cq_ctrl` follows the last entry.
pub mod completion {
    pub const QP_ID: usize = 24;
    pub const SIZE: usize = 32;
    pub const TRAILER_SIZE: usize = 8;
}
