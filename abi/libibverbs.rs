//! The part of libibverbs' private provider interface that is the same from rdma-core 34 to 65.
//! No installed header has it; what does move is found at run time, in `library`.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::sys;

/// The private ABI numbers whose structures below were checked against the source.
pub const PRIVATE_ABIS: [(u32, &CStr); 5] = [
    (34, c"verbs_register_driver_34"),
    (57, c"verbs_register_driver_57"),
    (59, c"verbs_register_driver_59"),
    (64, c"verbs_register_driver_64"),
    (65, c"verbs_register_driver_65"),
];

/// The file names under which libibverbs may look for ferroce: one for each private ABI number.
///
/// A libibverbs that finds no such file prints warnings in every program. So the names also cover
/// the previous ABI and the next releases, on which ferroce loads and silently stands aside.
pub fn provider_link_names() -> impl Iterator<Item = String> {
    const PREVIOUS: u32 = 25;
    // A new ABI takes the number of its release, and there are about five releases a year.
    const FUTURE_RELEASES: u32 = 30;
    let known = PRIVATE_ABIS.map(|(abi, _)| abi);
    let newest = known[known.len() - 1];
    let future = newest + 1..=newest + FUTURE_RELEASES;
    let all = [PREVIOUS].into_iter().chain(known).chain(future);
    all.map(|abi| format!("libferroce-rdmav{abi}.so"))
}

pub const MATCH_MODALIAS: u8 = 2;
pub const MATCH_DRIVER_ID: u8 = 3;
/// The bit of `verbs_qp.comp_mask` that `ibv_qp_to_qp_ex` tests.
pub const QP_IS_EXTENDED: u32 = 1 << 1;
pub const MR_TYPE_REGISTERED: u32 = 0;
pub const MR_TYPE_IMPORTED: u32 = 2;

/// Where rdma-core 44 appended `wr_atomic_write` to `struct ibv_qp_ex`, and 45 `wr_flush`.
pub const QP_WR_ATOMIC_WRITE: usize = std::mem::offset_of!(sys::ibv_qp_ex, wr_abort) + 8;
pub const QP_WR_FLUSH: usize = QP_WR_ATOMIC_WRITE + 8;

/// `struct verbs_match_ent`. An entry of zeros ends a table.
#[repr(C)]
#[derive(Default)]
pub struct MatchEntry {
    pub driver_data: usize,
    /// A driver id, or the address of a pattern.
    pub value: u64,
    pub vendor: u16,
    pub device: u16,
    pub kind: u8,
}

/// `struct verbs_device_ops`. Contexts are returned as `struct verbs_context *`.
#[repr(C)]
pub struct DeviceOps {
    pub name: *const c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    pub match_table: *const MatchEntry,
    pub static_providers: usize,
    pub match_device: usize,
    pub alloc_context: unsafe extern "C" fn(*mut Device, c_int, *mut c_void) -> *mut c_void,
    pub import_context: unsafe extern "C" fn(*mut Device, c_int) -> *mut c_void,
    pub alloc_device: extern "C" fn(*mut c_void) -> *mut Device,
    pub uninit_device: unsafe extern "C" fn(*mut Device),
}

/// `struct verbs_device`.
#[repr(C)]
#[derive(Default)]
pub struct Device {
    pub device: sys::ibv_device,
    pub ops: usize,
    pub refcount: c_int,
    pub entry: [usize; 2],
    pub sysfs: usize,
    pub core_support: u64,
}

/// `struct verbs_mr`.
#[repr(C)]
#[derive(Default)]
pub struct Mr {
    pub mr: sys::ibv_mr,
    pub mr_type: u32,
    pub access: u32,
}

/// `struct verbs_qp`: an `ibv_qp_ex` of the library's size, then `comp_mask` and a pointer.
#[repr(C)]
#[derive(Default)]
pub struct Qp {
    pub qp: sys::ibv_qp_ex,
    pub room: [u64; 6],
}

/// `struct verbs_srq`, whose tail serves XRC and tag matching only.
#[repr(C)]
#[derive(Default)]
pub struct Srq {
    pub srq: sys::ibv_srq,
    pub room: [u64; 4],
}
