//! An `rdma_cm_id`: its state and its options.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ferroce_abi::sys;
use nix::errno::Errno;

use super::binding::Binding;
use super::connection::Connection;
use super::path::Path;
use super::{FileId, Handle};

/// The ids and memberships that one file may hold.
pub const MAX_IDS: usize = 1 << 16;

pub enum State {
    Idle,
    Bound,
    AddressResolved,
    RouteResolved,
    Listening(Listener),
    /// From the request on. An id connects only once.
    Connection(Box<Connection>),
}

pub struct Listener {
    /// How many more requests may be unread.
    pub room: u32,
    /// Requesters that found no room. The kernel drops their requests, and takes them when they
    /// are sent again, seconds later. Here each gets in as soon as there is room.
    pub waiting: BTreeSet<Handle>,
}

pub struct Id {
    pub file: FileId,
    /// librdmacm's name for it. A request's id has none until it is accepted, and so no events.
    pub uid: u64,
    pub port_space: u16,
    pub qp_type: u32,
    pub state: State,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub path: Option<Path>,
    /// Its hold on the source port. A request's id shares the listener's, and has none.
    pub binding: Option<Binding>,
    pub options: Options,
    /// The keys of its events in the file's queue.
    pub queued: BTreeSet<u64>,
    pub events_reported: u32,
    pub memberships: BTreeSet<Handle>,
}

#[derive(Default)]
pub struct Options {
    pub tos: u8,
    pub reuse_address: bool,
    pub af_only: Option<bool>,
    pub ack_timeout: Option<u8>,
}

impl Id {
    pub fn new(file: FileId, port_space: u16, qp_type: u32) -> Self {
        Self {
            file,
            uid: 0,
            port_space,
            qp_type,
            state: State::Idle,
            source: None,
            destination: None,
            path: None,
            binding: None,
            options: Options::default(),
            queued: BTreeSet::new(),
            events_reported: 0,
            memberships: BTreeSet::new(),
        }
    }

    pub fn is_datagram(&self) -> bool {
        self.qp_type == sys::IBV_QPT_UD
    }

    /// The source address, if it ties the id to the device, as a wildcard does not.
    pub fn address_on_device(&self) -> Option<SocketAddr> {
        self.source.filter(|source| !source.ip().is_unspecified())
    }

    pub fn binding_to(&self, source: SocketAddr) -> Binding {
        Binding {
            port: (self.port_space, source.port()),
            address: source.ip(),
            shared: self.options.reuse_address,
            af_only: self.options.af_only.unwrap_or(source.is_ipv4()),
        }
    }

    pub fn connection(&mut self) -> Option<&mut Connection> {
        match &mut self.state {
            State::Connection(connection) => Some(connection),
            _ => None,
        }
    }
}

/// The id that a command names, which must be the file's own.
pub fn owned(
    ids: &mut rustc_hash::FxHashMap<Handle, Id>,
    file: FileId,
    handle: Handle,
) -> nix::Result<&mut Id> {
    let id = ids.get_mut(&handle).ok_or(Errno::ENOENT)?;
    (id.file == file).then_some(id).ok_or(Errno::EINVAL)
}
