//! Leads a request to its listener, and makes the id for it.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use ferroce_abi::cm::{self as abi, event, reject};
use nix::errno::Errno;

use super::connection::{Connection, Phase, Wait};
use super::events::Event;
use super::id::{Id, Listener, State, owned};
use super::ports::Missed;
use super::protocol::{TIMEOUT, datagram_param};
use super::{Cm, FileId, Handle};

/// Linux's `net.rdma_ucm.max_backlog`.
pub const MAX_BACKLOG: u32 = 1024;

/// How long a request waits for somebody to listen on its port. People start a server and its
/// client in one command line, and no network delays the client here.
pub const GRACE: Duration = Duration::from_millis(250);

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
        let port = (id.port_space, id.source.map_or(0, |source| source.port()));
        let early = self.early.range((port, 0)..=(port, Handle::MAX));
        for (_, requester) in early.copied().collect::<Vec<_>>() {
            self.deliver_request(requester);
        }
        Ok(())
    }

    pub(super) fn send_request(&mut self, requester: Handle, port_space: u16, to: SocketAddr) {
        if let Err(Missed::Port) = self.ports.listener(port_space, to) {
            let port = (port_space, to.port());
            self.early.insert((port, requester));
            self.hold_request(requester, Wait::ForListener(port), GRACE);
        } else {
            self.deliver_request(requester);
        }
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

    pub(super) fn stop_waiting(&mut self, requester: Handle, wait: Wait) {
        match wait {
            Wait::ForListener(port) => drop(self.early.remove(&(port, requester))),
            Wait::ForRoom(listener) => {
                if let Some(listener) = self.listener(listener) {
                    listener.waiting.remove(&requester);
                }
            }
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
            self.hold_request(requester, Wait::ForRoom(handle), TIMEOUT);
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
