//! The direct device's own uverbs methods, its driver data, and its doorbells.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Methods of the device object, numbered in the range that uverbs leaves to drivers.
///
/// Gives the caller's [`Identity`].
pub const IDENTIFY: u32 = 0x1000;
/// Takes the serial of an arena, or [`VITALS`]. Gives its count of segments, and its descriptor.
pub const OPEN_ARENA: u32 = 0x1001;
/// Takes a QP's number and that of its destination, and gives their [`Route`].
pub const ROUTE: u32 = 0x1002;
/// Takes a CQ's handle, and copies the messages that wait in its entries to their buffers.
pub const PLACE_MESSAGES: u32 = 0x1003;

pub const ATTR_IN: u32 = 0x1000;
pub const ATTR_OUT: u32 = 0x1001;
pub const ATTR_DESCRIPTOR: u32 = 0x1002;

pub const VITALS: u64 = 0;

/// Doorbells, each with a number.
///
/// The QP has requests that only the device can execute, or receives to flush.
pub const RING_NOW: u32 = 1;
/// The QP has requests that its poster means to execute.
pub const RING_LATER: u32 = 2;
/// The CQ with this handle has raised an event.
pub const RING_CQ: u32 = 3;
/// The SRQ with this handle has crossed its limit.
pub const RING_SRQ: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Identity {
    pub arena: u64,
    pub context: u32,
    pub space: u32,
}

/// The driver data of a new CQ, QP or SRQ.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Created {
    pub record: u64,
    /// How many segments the arena now has.
    pub segments: u64,
}

/// Leave for one QP to execute its requests to another, while neither changes.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Route {
    pub requester_version: u64,
    pub send_subring: u64,
    pub segments: u64,
    pub responder_version: u64,
    pub responder_arena: u64,
    pub responder_segments: u64,
    pub responder_qp: u64,
    pub receive_subring: u64,
    /// The address space that has the responder's memory, with its process and its guard.
    pub guard: u64,
    pub space: u32,
    /// Zero if the requester cannot copy to it.
    pub pid: u32,
    pub responder_context: u32,
    pub reserved: u32,
}
