//! The rings of `rdma_rxe`. Entries are declared in parts, each with its byte offset, so that a
//! writer stores only the parts that the kernel reads. The layouts hold from Linux 5.10 on.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const ABI_VERSIONS: (u32, u32) = (1, 2);
pub const MAX_INLINE: u32 = 512;

/// `struct mminfo`: what to pass to `mmap` for a ring.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct MapInfo {
    pub offset: u64,
    pub size: u32,
    pub pad: u32,
}

#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable)]
pub struct SrqResponse {
    pub mi: MapInfo,
    pub srq_num: u32,
    pub reserved: u32,
}

/// Offsets in `struct rxe_queue_buf`.
pub mod queue {
    pub const LOG2_ELEM_SIZE: usize = 0;
    pub const INDEX_MASK: usize = 4;
    pub const PRODUCER: usize = 128;
    pub const CONSUMER: usize = 256;
    pub const DATA: usize = 384;
}

/// Offsets in `struct rxe_send_wqe`.
pub mod send {
    pub const OPERANDS: usize = 24;
    pub const ADDRESS_VECTOR: usize = 56;
    pub const PROGRESS: usize = 144;
    /// `mask` and `first_psn`.
    pub const MASK: usize = 160;
    /// `ssn` and `has_rd_atomic`.
    pub const BOOKKEEPING: usize = 176;
    pub const TRANSFER: usize = 184;
    pub const DATA: usize = 208;
}

/// Offsets in `struct rxe_recv_wqe`.
pub mod receive {
    pub const TRANSFER: usize = 16;
    pub const DATA: usize = 40;
}

/// The kernel's `enum wqe_state`: the requester has finished with an entry from here on.
pub const STATE_PENDING: u32 = 2;
/// The kernel's `IB_WC_WITH_INVALIDATE`, which is not the bit that libibverbs uses.
pub const WC_WITH_INVALIDATE: u32 = 1 << 2;
pub const NETWORK_IPV4: u8 = 1;
pub const NETWORK_IPV6: u8 = 2;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct SendHead {
    pub wr_id: u64,
    pub reserved: u32,
    pub opcode: u32,
    pub send_flags: u32,
    pub ex: u32,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct RemoteOperands {
    pub remote_addr: u64,
    pub rkey: u32,
    pub reserved: u32,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct AtomicOperands {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
    pub reserved: u32,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct FlushOperands {
    pub remote_addr: u64,
    pub length: u32,
    pub rkey: u32,
    pub placement: u8,
    pub level: u8,
    pub padding: [u8; 6],
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct WindowOperands {
    pub addr: u64,
    pub length: u64,
    pub mr_lkey: u32,
    pub mw_rkey: u32,
    pub rkey: u32,
    pub access: u32,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct DatagramOperands {
    pub remote_qpn: u32,
    pub remote_qkey: u32,
    pub pkey_index: u16,
    pub reserved: u16,
    pub ah_num: u32,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Progress {
    pub status: u32,
    pub state: u32,
    pub iova: u64,
}

/// `struct rxe_dma_info`, up to its data.
#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable)]
pub struct Transfer {
    pub length: u32,
    pub resid: u32,
    pub cur_sge: u32,
    pub num_sge: u32,
    pub sge_offset: u32,
    pub reserved: u32,
}

/// `struct rxe_av`. Each address is a `sockaddr_in` or a `sockaddr_in6`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct AddressVector {
    pub port_num: u8,
    pub network_type: u8,
    pub dmac: [u8; 6],
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub padding: u8,
    pub sgid_addr: [u8; 28],
    pub dgid_addr: [u8; 28],
}
