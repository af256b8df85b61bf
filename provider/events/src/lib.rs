//! What a program did, as typed events. The provider makes them; `FERROCE_LOG=trace` prints them,
//! and the command reads them from a [`ring`] for `--trace` and `ferroce check`.

mod encoding;
pub mod hooks;
mod request;
pub mod ring;

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::path::PathBuf;

use ferroce_abi::names;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use request::{Buffer, Completed, Outstanding, Request, retire};

/// Names the folder in which each process makes its ring.
pub const FOLDER_VARIABLE: &str = "FERROCE_EVENTS";
/// Set if the events have to serve the checks too, which need call stacks and watched buffers.
pub const CHECK_VARIABLE: &str = "FERROCE_EVENTS_CHECK";

/// The address by which the program knows a context or an object.
pub type Id = u64;
/// The number of a call stack within its process, or 0 for none.
pub type Site = u32;

/// When, and by whom.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize, FromBytes, Immutable, IntoBytes,
)]
pub struct Stamp {
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub time: u64,
    pub thread: u32,
    pub site: Site,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum Event {
    /// The post of this thread did not take its last `count` requests.
    Refused {
        queue: Id,
        count: u32,
    },

    /// The first event of each process.
    Started {
        pid: u32,
        name: String,
    },
    /// Comes before the first event that has this site. The innermost frame is first.
    Stack {
        site: Site,
        frames: Vec<Frame>,
    },
    /// Any control verb, in words. Those that the checks follow have an event of their own too.
    Verb {
        name: String,
        subject: String,
        errno: i32,
        since: u64,
    },

    Opened {
        context: Id,
        limits: Sizes,
    },
    Closing {
        context: Id,
    },
    /// Memory may be registered in a context by a process other than the one that opened it.
    ContextShared,
    /// Also a re-registration or a resize, which gives an object anew.
    Created {
        id: Id,
        context: Id,
        pd: Id,
        object: Object,
    },
    /// Another thread may have made a new object at this address `since` the call began.
    Destroyed {
        id: Id,
        since: u64,
        errno: i32,
    },
    Modified {
        qp: Id,
        attributes: Box<Attributes>,
    },
    /// The connection manager has connected an iWARP QP, whose addresses no verb shows.
    Connected {
        qp: Id,
        own: Endpoint,
        peer: Endpoint,
    },
    /// This thread's destroy waits until the program acknowledges so many events.
    Unacknowledged {
        id: Id,
        count: u32,
    },
    Async {
        event_type: u32,
        element: Id,
    },

    Armed {
        cq: Id,
        solicited_only: bool,
        was_empty: bool,
    },
    /// A poll found nothing. Told about once a second.
    Empty {
        cq: Id,
    },
    Full {
        cq: Id,
        async_event_waits: bool,
    },
    /// This thread enters `ibv_get_cq_event`.
    Sleeping {
        channel: Id,
    },
    /// It returns, with the event of a CQ or with 0.
    Woken {
        cq: Id,
    },

    /// The bytes of an outstanding request are no longer those that were posted.
    Changed {
        qp: Id,
        wr_id: u64,
        opcode: u32,
        buffers: Vec<Range<u64>>,
        posted: Stamp,
    },
    /// Told only of memory that has been registered.
    Memory {
        change: MemoryChange,
        range: Range<u64>,
    },
    /// This thread uses an object while another is inside a call on the same thread domain.
    Overlapped {
        id: Id,
        other: Stamp,
    },

    // These two come last, since serde numbers the others wrongly after one that it skips.
    /// Told before the device has the request, since another thread may see it complete at once.
    /// The requests of one call share a time.
    #[serde(skip)]
    Posting(Request),
    #[serde(skip)]
    Completed(Completed),
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Frame {
    pub file: PathBuf,
    /// The return address, as the file's own tables number it.
    pub address: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum MemoryChange {
    Freed,
    Allocated,
    /// The pages are gone, or others have taken their place.
    Unmapped,
}

/// What the program asks for, or the most that a device grants.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Sizes {
    pub wr: u32,
    pub srq_wr: u32,
    pub sge: u32,
    pub inline_data: u32,
    pub rd_atomic: u32,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Object {
    /// A parent domain has the handle of its PD.
    Pd {
        handle: u32,
    },
    Td,
    Mr(Region),
    Window {
        rkey: u32,
    },
    Ah {
        handle: u32,
    },
    Cq {
        handle: u32,
        capacity: u32,
        channel: Id,
    },
    Srq {
        handle: u32,
        capacity: u32,
        asked: Sizes,
    },
    Qp(Qp),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Region {
    pub lkey: u32,
    pub rkey: u32,
    pub addr: u64,
    pub length: u64,
    /// The address by which requests name its first byte.
    pub iova: u64,
    pub access: u32,
}

impl Region {
    /// Where the bytes that a request names lie in memory, unless some are outside the region.
    pub fn locate(&self, iova: u64, length: u64) -> Option<Range<u64>> {
        let offset = iova.checked_sub(self.iova)?;
        let end = offset
            .checked_add(length)
            .filter(|&end| end <= self.length)?;
        Some(self.addr.checked_add(offset)?..self.addr.checked_add(end)?)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Qp {
    pub number: u32,
    pub qp_type: u32,
    pub send_cq: Id,
    pub recv_cq: Id,
    pub srq: Id,
    /// As the program was told them, which may be more than it asked for.
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub asked: Sizes,
}

/// One end of a connection: a GID and a QP number, or on iWARP an IP address and a port.
pub type Endpoint = (Ipv6Addr, u32);

/// What one `ibv_modify_qp` sets.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Attributes {
    pub state: Option<u32>,
    pub access: Option<u32>,
    /// The QP's own GID, and its peer's.
    pub gids: Option<(Ipv6Addr, Ipv6Addr)>,
    pub dest_qp_num: Option<u32>,
    pub path_mtu: Option<u32>,
    pub sq_psn: Option<u32>,
    pub rq_psn: Option<u32>,
    pub max_rd_atomic: Option<u32>,
    pub max_dest_rd_atomic: Option<u32>,
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pd { handle } => write!(f, "PD {handle}"),
            Self::Td => write!(f, "a thread domain"),
            Self::Mr(region) => write!(f, "the MR with lkey {:#x}", region.lkey),
            Self::Window { rkey } => write!(f, "the window with rkey {rkey:#x}"),
            Self::Ah { handle } => write!(f, "AH {handle}"),
            Self::Cq { handle, .. } => write!(f, "CQ {handle}"),
            Self::Srq { handle, .. } => write!(f, "SRQ {handle}"),
            Self::Qp(qp) => write!(f, "{} QP {}", names::qp_type(qp.qp_type), qp.number),
        }
    }
}
