//! Verbs definitions that are newer than some build hosts' headers, or that hide unions there.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const WR_FLUSH: u32 = 14;
pub const WR_ATOMIC_WRITE: u32 = 15;
pub const QP_EX_WITH_FLUSH: u64 = 1 << 11;
pub const QP_EX_WITH_ATOMIC_WRITE: u64 = 1 << 12;
pub const DEVICE_FLUSH: u64 = 0b11 << 38;
pub const DEVICE_ATOMIC_WRITE: u64 = 1 << 40;
pub const FLUSH_PLACEMENTS: u8 = 0b11;
pub const FLUSH_WHOLE_MR: u8 = 1;
/// Every `IBV_ACCESS_*` bit, and the range of optional bits that a device may ignore.
pub const ACCESS_KNOWN: u32 = 0x3ff | 0x3ff << 20;

/// `struct ibv_sge`, which both drivers' rings share.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// `struct ibv_wc`, which is also the kernel's `struct ib_uverbs_wc`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Completion {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
    pub padding: [u8; 2],
}

/// `struct ib_uverbs_query_port_resp_ex` as of Linux 6.7.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct PortResponse {
    pub port_cap_flags: u32,
    pub max_msg_sz: u32,
    pub bad_pkey_cntr: u32,
    pub qkey_viol_cntr: u32,
    pub gid_tbl_len: u32,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub state: u8,
    pub max_mtu: u8,
    pub active_mtu: u8,
    pub lmc: u8,
    pub max_vl_num: u8,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub init_type_reply: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub phys_state: u8,
    pub link_layer: u8,
    pub flags: u8,
    pub reserved: u8,
    pub port_cap_flags2: u16,
    pub reserved2: u16,
    pub active_speed_ex: u32,
}

/// Where rdma-core 49 appended `active_speed_ex` to `struct ibv_port_attr`.
pub const PORT_ACTIVE_SPEED_EX: usize = 52;
