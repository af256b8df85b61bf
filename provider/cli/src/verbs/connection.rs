//! Connecting through librdmacm, which is the only way on iWARP.

use super::{Owned, Verbs, c_library, device_name, endpoint::Endpoint};
use anyhow::{Context as _, Result, ensure};
use ferroce_abi::{
    cm::{event, port_space},
    sys::*,
};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::socket::{SockaddrLike, SockaddrStorage},
};
use std::{
    cell::RefCell,
    ffi::{CStr, c_char, c_int, c_void},
    net::SocketAddr,
    os::fd::BorrowedFd,
    ptr,
};

const TIMEOUT_MS: u16 = 10_000;

/// The leading fields of `struct rdma_cm_id`. Declaring these few spares the build its header.
#[repr(C)]
struct Id {
    verbs: *mut ibv_context,
    channel: *mut Channel,
    context: *mut c_void,
    qp: *mut ibv_qp,
}

/// The leading fields of `struct rdma_cm_event`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Event {
    id: *mut Id,
    listen_id: *mut Id,
    kind: c_int,
    status: c_int,
}

#[repr(C)]
struct Channel {
    fd: c_int,
}

c_library! {
    Rdmacm, "librdmacm.so.1",
    rdma_create_event_channel() -> *mut Channel;
    rdma_destroy_event_channel(*mut Channel) -> ();
    rdma_create_id(*mut Channel, *mut *mut Id, *mut c_void, c_int) -> c_int;
    rdma_destroy_id(*mut Id) -> c_int;
    rdma_bind_addr(*mut Id, *const libc::sockaddr) -> c_int;
    rdma_listen(*mut Id, c_int) -> c_int;
    rdma_resolve_addr(*mut Id, *const libc::sockaddr, *const libc::sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut Id, c_int) -> c_int;
    rdma_create_qp(*mut Id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
    rdma_connect(*mut Id, *mut c_void) -> c_int;
    rdma_accept(*mut Id, *mut c_void) -> c_int;
    rdma_get_cm_event(*mut Channel, *mut *mut Event) -> c_int;
    rdma_ack_cm_event(*mut Event) -> c_int;
    rdma_event_str(c_int) -> *const c_char;
}

pub fn require_library() -> Result<()> {
    Rdmacm::get().map(drop)
}

fn check(call: &str, status: c_int) -> Result<()> {
    Errno::result(status).map(drop).context(call.to_owned())
}

pub struct Connection {
    library: &'static Rdmacm,
    channel: *mut Channel,
    id: *mut Id,
    /// `id`, and the one that a listener accepted.
    ids: RefCell<Vec<Owned<Id>>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.ids.get_mut().clear();
        // SAFETY: the channel is ours, and its ids are gone.
        unsafe { (self.library.rdma_destroy_event_channel)(self.channel) };
    }
}

impl Connection {
    fn new() -> Result<Self> {
        let library = Rdmacm::get()?;
        // SAFETY: it takes no arguments.
        let channel = unsafe { (library.rdma_create_event_channel)() };
        check("rdma_create_event_channel", -c_int::from(channel.is_null()))?;
        let mut connection = Self {
            library,
            channel,
            id: ptr::null_mut(),
            ids: RefCell::default(),
        };
        // SAFETY: the channel is live.
        check("rdma_create_id", unsafe {
            (library.rdma_create_id)(
                channel,
                &mut connection.id,
                ptr::null_mut(),
                port_space::TCP.into(),
            )
        })?;
        connection.own(connection.id)?;
        Ok(connection)
    }

    fn own(&self, id: *mut Id) -> Result<()> {
        self.ids
            .borrow_mut()
            .push(Owned::new("rdma_cm_id", id, self.library.rdma_destroy_id)?);
        Ok(())
    }

    /// Returns the id that the event is about.
    fn expect(&self, expected: u32) -> Result<*mut Id> {
        // SAFETY: the channel is live, and the event is copied before it is given back.
        unsafe {
            let ready = PollFd::new(
                BorrowedFd::borrow_raw((*self.channel).fd),
                PollFlags::POLLIN,
            );
            ensure!(
                poll(&mut [ready], TIMEOUT_MS)? == 1,
                "no connection was made in time"
            );
            let mut queued = ptr::null_mut();
            check(
                "rdma_get_cm_event",
                (self.library.rdma_get_cm_event)(self.channel, &mut queued),
            )?;
            let event = *queued;
            (self.library.rdma_ack_cm_event)(queued);
            let name = CStr::from_ptr((self.library.rdma_event_str)(event.kind)).to_string_lossy();
            ensure!(
                event.kind == expected as c_int,
                "{name}, status {}",
                event.status
            );
            Ok(event.id)
        }
    }

    pub fn listen(address: SocketAddr) -> Result<Self> {
        let listener = Self::new()?;
        let address = SockaddrStorage::from(address);
        // SAFETY: the id is live and the address outlives the call.
        unsafe {
            check(
                "rdma_bind_addr",
                (listener.library.rdma_bind_addr)(listener.id, address.as_ptr()),
            )?;
            check(
                "rdma_listen",
                (listener.library.rdma_listen)(listener.id, 1),
            )?;
        }
        Ok(listener)
    }

    pub fn resolve(address: SocketAddr) -> Result<Self> {
        let client = Self::new()?;
        let (address, limit) = (SockaddrStorage::from(address), c_int::from(TIMEOUT_MS));
        // SAFETY: the id is live and the address outlives the call.
        check("rdma_resolve_addr", unsafe {
            (client.library.rdma_resolve_addr)(client.id, ptr::null(), address.as_ptr(), limit)
        })?;
        client.expect(event::ADDR_RESOLVED)?;
        Ok(client)
    }

    /// The device that the kernel chose for the address, once it has chosen.
    pub fn device(&self) -> Option<String> {
        // SAFETY: the id is live, and librdmacm keeps its context open.
        unsafe {
            (*self.id)
                .verbs
                .as_ref()
                .map(|context| device_name(context.device))
        }
    }

    fn endpoint(&self, id: *mut Id, message: &[u8]) -> Result<Endpoint<'_>> {
        // SAFETY: the id is ours and bound to a device, whose context lives as long as the id.
        unsafe {
            let mut endpoint = Endpoint::on((*id).verbs, message)?;
            check(
                "rdma_create_qp",
                (self.library.rdma_create_qp)(id, endpoint.pd.raw(), &mut endpoint.qp_init_attr()),
            )?;
            endpoint.qp = Some(Owned::new(
                "rdma_create_qp",
                (*id).qp,
                Verbs::get()?.ibv_destroy_qp,
            )?);
            endpoint.post_receive()?;
            Ok(endpoint)
        }
    }

    pub fn connect(&self, message: &[u8]) -> Result<Endpoint<'_>> {
        // SAFETY: the id is live.
        check("rdma_resolve_route", unsafe {
            (self.library.rdma_resolve_route)(self.id, TIMEOUT_MS.into())
        })?;
        self.expect(event::ROUTE_RESOLVED)?;
        let endpoint = self.endpoint(self.id, message)?;
        // SAFETY: the id is live, and the parameters are optional.
        check("rdma_connect", unsafe {
            (self.library.rdma_connect)(self.id, ptr::null_mut())
        })?;
        self.expect(event::ESTABLISHED)?;
        Ok(endpoint)
    }

    pub fn accept(&self, message: &[u8]) -> Result<Endpoint<'_>> {
        let id = self.expect(event::CONNECT_REQUEST)?;
        self.own(id)?;
        let endpoint = self.endpoint(id, message)?;
        // SAFETY: the id is live, and the parameters are optional.
        check("rdma_accept", unsafe {
            (self.library.rdma_accept)(id, ptr::null_mut())
        })?;
        self.expect(event::ESTABLISHED)?;
        Ok(endpoint)
    }
}
