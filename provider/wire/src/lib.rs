//! The messages between a program and the direct device.
//!
//! An open device file is a `SOCK_SEQPACKET` connection to the device's process, and a system call
//! on it is one [`Request`]. The caller takes no lock, so threads, children and signal
//! handlers may share a file: a call passes one end of a new socket pair, on which its [`Reply`]
//! comes. A call that passes none finds its reply on the file itself, by its tag. That is quicker,
//! and serves one call at a time of the process that opened the file, and callers that have no
//! descriptor to spare.
#![no_std]

pub mod launch;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Changes with any message or shared layout. It is part of the device's address.
pub const VERSION: u32 = 2;
/// No message is longer, with its payload.
pub const MAX_MESSAGE: usize = 80 << 10;
/// What the port reports, and `/sys` shows.
pub const GUID: u64 = 0x02fe_770c_e000_0001;
/// The addresses in GID indices 0 and 1. Those of the host's interfaces follow.
pub const FIRST_GIDS: [core::net::Ipv6Addr; 2] = [
    core::net::Ipv6Addr::LOCALHOST,
    core::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped(),
];

/// [`Request::kind`].
pub mod kind {
    /// The first request on a connection, which makes it `/dev/infiniband/uverbs0`.
    pub const OPEN_VERBS: u32 = 1;
    /// The same for `/dev/infiniband/rdma_cm`.
    pub const OPEN_CM: u32 = 2;
    /// The payload is an `ib_uverbs_ioctl_hdr`, its attributes, and then the buffer of each
    /// attribute that is longer than eight bytes, end to end. The reply's is a run of [`Output`]s.
    pub const IOCTL: u32 = 3;
    /// The payload is what librdmacm wrote. The reply's belongs at the command's `response`.
    pub const WRITE: u32 = 4;
    /// The payload is a [`Doorbell`]. There is no reply.
    pub const DOORBELL: u32 = 5;
    /// A [`WRITE`] that gives EAGAIN in place of destroying an id whose events are unread.
    pub const WRITE_KEEPING_EVENTS: u32 = 6;
}

/// Bits of [`Request::attached`]. The descriptors come in this order, by `SCM_RIGHTS`.
pub mod attached {
    /// The socket for the reply.
    pub const REPLY: u32 = 1;
    /// The descriptor that [`super::need::DESCRIPTOR`] asked for.
    pub const DESCRIPTOR: u32 = 2;
    /// `/proc/self/mem`, open for reading and writing.
    pub const MEM: u32 = 4;
    /// `/proc/self/maps`.
    pub const MAPS: u32 = 8;
    /// No descriptor: the answer to [`super::need::SPACE`], with whichever of those two opened.
    pub const SPACE: u32 = 16;
}

/// [`Reply::need`]: nothing was done, and the call is to be made again with more attached.
pub mod need {
    pub const NOTHING: u32 = 0;
    /// The caller's descriptor whose number is [`super::Reply::descriptor`].
    pub const DESCRIPTOR: u32 = 1;
    /// The caller's address space, and its leave for the device to reach it.
    pub const SPACE: u32 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Request {
    pub kind: u32,
    pub attached: u32,
    /// Not zero, and no other call that is under way on the file has it.
    pub tag: u64,
    /// The caller's *guard*: a private, writable page at a random address, which no child
    /// inherits. Every copy starts there, so none lands in a process that took over the pid.
    pub guard: u64,
    /// With [`attached::SPACE`]. As the caller sees it, which differs in another pid namespace.
    pub pid: u32,
    pub reserved: u32,
}

/// A reply with tag zero is no reply: it makes an `rdma_cm` file readable while events wait.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Reply {
    pub tag: u64,
    pub errno: i32,
    pub need: u32,
    pub descriptor: i32,
    /// How many replies with tag zero the caller is to take off the file, without waiting.
    pub stale_signals: u16,
    /// Not zero if this came on the file, and a reply with tag zero is about to follow it.
    pub signal_follows: u16,
}

/// [`Output::kind`].
pub mod output {
    /// The bytes belong in the attribute's buffer.
    pub const BYTES: u16 = 1;
    /// The eight bytes belong in the attribute's own `data`: the handle of a new object.
    pub const HANDLE: u16 = 2;
    /// No bytes. The number of the descriptor that came with the reply belongs in `data`.
    pub const DESCRIPTOR: u16 = 3;
    /// No bytes. That number belongs at the start of the attribute's buffer, as a `u32`.
    pub const DESCRIPTOR_IN_BUFFER: u16 = 4;
}

/// One result of an ioctl. `length` bytes follow it, with no padding.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Output {
    /// The attribute's position in the command.
    pub index: u16,
    pub kind: u16,
    pub length: u32,
}

/// Has the device look at a queue in shared memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Doorbell {
    pub kind: u32,
    pub number: u32,
}
