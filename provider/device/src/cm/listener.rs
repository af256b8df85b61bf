//! Leads a request to its listener, and makes the id for it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ferroce_abi::cm::{self as abi, event, reject};
use nix::errno::Errno;

use super::connection::{Connection, Phase, datagram_param};
use super::events::Event;
use super::id::{Handle, Id, State, owned};
use super::ports::Missed;
use super::{Cm, FileId};

/// Linux's `net.rdma_ucm.max_backlog`.
pub const MAX_BACKLOG: u32 = 1024;

pub struct Listener {
    /// How many more requests may be unread.
    room: u32,
    /// Requesters that found no room. The kernel drops their requests, and takes them when they
    /// are sent again, seconds later. Here each gets in as soon as there is room.
    pub waiting: BTreeSet<Handle>,
}

impl Cm {
    pub(super) fn listen(&mut self, file: FileId, c: abi::Listen) -> nix::Result<()> {
        let id = owned(&mut self.ids, file, c.id)?;
        match id.state {
            State::Idle => self.ports.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?,
            State::Bound => {}
            _ => return Err(Errno::EINVAL),
        }
        self.ports.listen(id, c.id)?;
        let room = match c.backlog {
            1..=MAX_BACKLOG => c.backlog,
            _ => MAX_BACKLOG,
        };
        let waiting = BTreeSet::new();
        id.state = State::Listening(Listener { room, waiting });
        Ok(())
    }

    fn listener(&mut self, handle: Handle) -> Option<&mut Listener> {
        match &mut self.ids.get_mut(&handle)?.state {
            State::Listening(listener) => Some(listener),
            _ => None,
        }
    }

    /// The program has read one of the listener's requests.
    pub(super) fn admit_next_request(&mut self, handle: Handle) {
        if let Some(listener) = self.listener(handle) {
            listener.room += 1;
        }
        while let Some(listener) = self.listener(handle)
            && listener.room > 0
            && let Some(requester) = listener.waiting.pop_first()
        {
            self.deliver_request(requester);
        }
    }

    pub(super) fn stop_waiting(&mut self, listener: Handle, requester: Handle) {
        if let Some(listener) = self.listener(listener) {
            listener.waiting.remove(&requester);
        }
    }

    pub(super) fn deliver_request(&mut self, requester: Handle) {
        if let Some(Err(reason)) = self.try_request(requester) {
            self.receive_rejection(requester, reason, &[]);
        }
    }

    /// The error is the reason to reject it.
    fn try_request(&mut self, requester: Handle) -> Option<Result<(), u8>> {
        let active = self.ids.get(&requester)?;
        let handle = match self.ports.listener(active.port_space, active.destination?) {
            Ok(handle) => handle,
            Err(Missed::Port) => return Some(Err(reject::INVALID_SERVICE_ID)),
            Err(Missed::Address) => return Some(Err(reject::CONSUMER_DEFINED)),
        };
        let listening = self.ids.get(&handle)?;
        // A listener with no QP type takes any.
        if ![0, active.qp_type].contains(&listening.qp_type) {
            return Some(Err(reject::CONSUMER_DEFINED));
        }
        let mut passive = Id::new(listening.file, active.port_space, active.qp_type);
        (passive.source, passive.destination) = (active.destination, active.source);
        passive.path = active.path.map(|path| path.reversed());

        let listener = self.listener(handle)?;
        if listener.room == 0 {
            listener.waiting.insert(requester);
            self.connection(requester)?.waits_at = Some(handle);
            return Some(Ok(()));
        }
        let Ok(responder) = self.allocate(passive.file) else {
            return Some(Err(reject::NO_RESOURCES));
        };
        self.listener(handle)?.room -= 1;

        let active = self.connection(requester)?;
        let (request, ece) = active.request;
        let connection = Connection::answering(requester, responder, active);
        let event = Event::new(handle, event::CONNECT_REQUEST, 0);
        let mut event = match passive.is_datagram() {
            true => event.with(datagram_param(&request)),
            false => event.with(request),
        };
        (event.body.id, event.body.ece) = (responder, ece);
        passive.state = State::Connection(Box::new(connection));
        self.ids.insert(responder, passive);
        self.enter(requester, Phase::RequestSent);
        self.report(event);
        Some(Ok(()))
    }
}
