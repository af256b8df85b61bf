//! What a driver gives the shared code: its rings, and the kernel calls that carry its own data.
//!
//! A *ring* is used under its queue's lock. The driver's `Qp` and `Cq` are used without it, from
//! any thread.

use std::ffi::CStr;

use triomphe::Arc;

use crate::abi::verbs::{Completion, Sge};
use crate::abi::{Plain, rxe::AddressVector, sys};
use crate::error::Result;
use crate::kernel::{CqSpec, Kernel, QpSpec, SrqSpec};
use crate::library::ResolvedPath;
use crate::regions::{LocalKeys, Regions};
use crate::request::{Opcodes, Request, Wqe};

/// The most entries that a CQ can have, on every device. It is also mlx5's limit.
pub const MAX_CQE: u32 = (1 << 22) - 1;

/// One value for each open context. Entry points are compiled once for each driver, so none pays
/// for another.
pub trait Driver: Sized + Send + Sync + 'static {
    const NAME: &CStr;
    const ID: sys::rdma_driver_id;
    /// A pattern for libibverbs to match a device by, where it has only sysfs and so no driver id.
    const MODALIAS: Option<&CStr>;
    const ABI_VERSIONS: (u32, u32);
    const MAX_INLINE: u32;
    /// An iWARP QP is connected by the kernel, and only the doorbell knows whether it can send.
    /// Any other changes its state only by `ibv_modify_qp`, or by failing.
    const IS_IWARP: bool;
    /// Driver data that the kernel insists on at an open and at `reg_mr`, and that may be zeros.
    type DriverData: Plain + Default;

    type Completions: CompletionRing;
    type Cq: DriverCq;
    type Sends: SendRing;
    type Receives: ReceiveRing;
    type Qp: DriverQp;
    /// What a QP needs to know of its SRQ.
    type Srq: Send + Sync;

    fn open(kernel: Kernel) -> Result<Self>;

    /// The operations of a QP of this type, or none if there is no such QP. `device_flags` are
    /// the device's extended capability flags.
    fn opcodes(qp_type: sys::ibv_qp_type, device_flags: u64) -> Option<Opcodes>;

    /// What datagram entries need for the address handle that the kernel numbered `number`.
    fn address(
        number: u32,
        attr: &sys::ib_uverbs_ah_attr,
        resolve: impl FnOnce() -> Result<ResolvedPath>,
    ) -> Result<Address>;

    /// A failed create leaves nothing behind, in the kernel or here.
    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq<Self>>;
    fn create_qp(&self, spec: &QpSpec, attached: Attached<'_, Self>) -> Result<NewQp<Self>>;
    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq<Self>>;
}

pub struct NewCq<D: Driver> {
    pub handle: u32,
    pub capacity: u32,
    pub ring: D::Completions,
    pub driver: D::Cq,
}

/// What a new QP is attached to.
pub struct Attached<'a, D: Driver> {
    pub send_cq: &'a D::Cq,
    pub recv_cq: &'a D::Cq,
    pub srq: Option<&'a D::Srq>,
    pub regions: &'a Arc<Regions>,
}

pub struct NewQp<D: Driver> {
    pub handle: u32,
    pub qp_num: u32,
    /// What the rings really hold, which is at least what was asked for.
    pub cap: sys::ib_uverbs_qp_cap,
    pub sends: D::Sends,
    /// None for a QP that has no receive queue of its own.
    pub receives: Option<D::Receives>,
    pub driver: D::Qp,
}

pub struct NewSrq<D: Driver> {
    pub handle: u32,
    pub capacity: u32,
    pub max_sge: u32,
    pub ring: D::Receives,
    pub driver: D::Srq,
}

/// Where a datagram goes, as the kernel knows an address handle.
#[derive(Default)]
pub struct Address {
    /// Zero from kernels that number no address handles, and want `vector` in each entry.
    pub number: u32,
    pub vector: AddressVector,
}

/// Requests arrive validated. Each is begun, given its data and destination in any order, and
/// finished; the kernel sees none of them before `publish`.
pub trait SendRing: Send {
    /// Starts an entry with no data, or starts an unfinished one again. ENOMEM if there is no room.
    fn begin(&mut self, request: &Request) -> Result<()>;
    fn set_destination(&mut self, address: &Address, qp_num: u32, qkey: u32);
    /// `length` is the sum of the parts.
    fn set_sges(&mut self, sges: &[Sge], length: u32) -> Result<()>;
    fn set_inline<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, length: u32) -> Result<()>;
    fn finish(&mut self);
    /// Forgets every entry that is not published.
    fn discard(&mut self);
    /// Hands over the finished entries, of which there is at least one. After an error none of
    /// them will run.
    fn publish(&mut self) -> Result<Published>;
}

/// What is left to do for published requests, once the queue's lock is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Published {
    /// The kernel will come to them.
    Running,
    /// [`DriverQp::ring_doorbell`] has to be called.
    NeedDoorbell,
    /// If the QP has failed, they will stay where they are until [`DriverQp::flush_if_failed`].
    MayNeedFlush,
}

pub trait ReceiveRing: Send {
    /// Publishes one validated receive, and tells whether the ring was empty before. `length` is
    /// the sum of the parts, or `i32::MAX` if that is less. ENOMEM if there is no room. After an
    /// error nothing has changed, and the same receive may be pushed again.
    fn push(&mut self, wr_id: u64, sges: &[Sge], length: u32) -> Result<bool>;

    /// Applies `ibv_modify_srq`, and returns the capacity. After an error the ring still works.
    fn modify_srq(&mut self, kernel: Kernel, change: sys::ib_uverbs_modify_srq) -> Result<u32>;
}

pub trait DriverQp: Send + Sync {
    /// Wakes the kernel. The result is [`Published::Running`] or [`Published::MayNeedFlush`];
    /// after an error the requests will never run.
    fn ring_doorbell(&self) -> Result<Published>;

    /// Completes the posted requests with flush errors, if the QP has failed. `failure_seen` says
    /// that there was a sign of it; the result says whether that still stands.
    fn flush_if_failed(&self, failure_seen: bool) -> Result<bool>;

    /// Applies `ibv_modify_qp`.
    fn modify(&self, change: &sys::ib_uverbs_modify_qp) -> Result<()>;

    /// Called before each attempt to destroy the QP.
    fn before_destroy(&self);

    /// Whether [`Self::flush_if_failed`] has to be called again soon, even though the QP has not failed.
    fn needs_recheck(&self) -> bool;

    /// Called once for each error completion of the QP, which came from the CQ of `queues`.
    fn diagnose(&self, cqe: &Completion, queues: Queues, keys: LocalKeys<'_>) -> Diagnosis;

    /// The oldest WQE of the send queue that has not completed.
    fn oldest_send(&self) -> Option<OldestSend>;
}

/// Which of a QP's queues complete on a CQ.
#[derive(Clone, Copy)]
pub struct Queues {
    pub send: bool,
    pub receive: bool,
}

pub struct Diagnosis {
    /// What hardware would report, if that is certain, and otherwise the device's own status.
    pub status: sys::ibv_wc_status,
    /// The request that failed, if it can be found. The log describes it.
    pub wqe: Option<Wqe>,
}

impl Diagnosis {
    pub fn unchanged(cqe: &Completion) -> Self {
        Self {
            status: cqe.status,
            wqe: None,
        }
    }
}

pub struct OldestSend {
    /// Its index in the ring.
    pub position: u32,
    pub bytes_done: u32,
    /// The device says that it waits for the peer to post a receive.
    pub awaits_receive: bool,
    pub wqe: Wqe,
}

pub trait CompletionRing: Send {
    /// Removes up to `limit` completions, and passes them on, oldest first.
    fn take(&mut self, limit: usize, sink: impl FnMut(Completion)) -> Result<()>;
    /// Whether a further completion would be lost.
    fn is_full(&self) -> bool;
    /// Drops the completions of a QP that was destroyed or reset, and keeps the others in order.
    fn purge(&mut self, qp_num: u32);
    /// Returns the new capacity. After an error the ring and its entries are as they were.
    fn resize(&mut self, handle: u32, entries: u32) -> Result<u32>;
}

pub trait DriverCq: Send + Sync {
    /// True only if `take` would find nothing, even during a resize.
    fn is_empty(&self) -> bool;
    /// Called by each poll. True only if `take` would neither find nor do anything.
    fn is_idle(&self) -> bool;
    /// Asks for an event at the next completion.
    fn arm(&self, handle: u32, solicited_only: bool) -> Result<()>;
    /// Destroys what the driver has created behind the CQ, which is about to be destroyed itself.
    /// Returns how many completion events and asynchronous events the program got from that.
    fn destroy_hidden(&self) -> Result<[u32; 2]>;
}
