//! InfiniBand's CM protocol between two ids: request, reply, ready, reject and disconnect.
//!
//! A UD id only asks for its peer's QP number: a request and a reply, and no connection remains.

use std::mem;
use std::time::Duration;

use ferroce_abi::cm::{self as abi, event, reject, sidr};
use ferroce_abi::sys;
use nix::errno::Errno;
use zerocopy::FromZeros;

use super::connection::{Connection, MASK_24, Phase, Wait};
use super::events::Event;
use super::id::{State, owned};
use super::{Cm, FileId, Handle};
use Phase::*;

/// The room for private data in each message. The receiver gets all of it, padded with zeros.
const REQUEST_DATA: u8 = 56;
const REPLY_DATA: u8 = 196;
const REJECT_DATA: u8 = 148;
const DATAGRAM_REQUEST_DATA: u8 = 180;
const DATAGRAM_REPLY_DATA: u8 = 136;

/// How long Linux waits for an answer: 16 tries.
pub const TIMEOUT: Duration = Duration::from_millis(16 * 4608);
/// The same, once the other end's kernel has said that its program has the message.
pub const PROGRAM_TIMEOUT: Duration = Duration::from_millis(15 * 65536);

fn padded(data: &[u8], room: u8) -> abi::ConnParam {
    let mut param = abi::ConnParam::new_zeroed();
    param.private_data[..data.len()].copy_from_slice(data);
    param.private_data_len = room;
    param
}

/// A request's or a reply's parameters, as the other end sees them.
fn as_received(sent: &abi::ConnParam, room: u8) -> nix::Result<abi::ConnParam> {
    if sent.private_data_len > room {
        return Err(Errno::EINVAL);
    }
    Ok(abi::ConnParam {
        qp_num: sent.qp_num & MASK_24,
        srq: sent.srq.min(1),
        responder_resources: sent.initiator_depth,
        initiator_depth: sent.responder_resources,
        flow_control: sent.flow_control & 1,
        rnr_retry_count: sent.rnr_retry_count.min(7),
        ..padded(&sent.private_data[..sent.private_data_len.into()], room)
    })
}

pub fn datagram_param(param: &abi::ConnParam) -> abi::UdParam {
    abi::UdParam {
        private_data: param.private_data,
        private_data_len: param.private_data_len,
        ..FromZeros::new_zeroed()
    }
}

/// The commands.
impl Cm {
    pub(super) fn connect(&mut self, file: FileId, c: abi::Connect) -> nix::Result<()> {
        let id = owned(&mut self.ids, file, c.id)?;
        let (State::RouteResolved, Some(destination), 1..) =
            (&id.state, id.destination, c.conn_param.valid)
        else {
            return Err(Errno::EINVAL);
        };
        let mut request = match id.qp_type {
            sys::IBV_QPT_RC | sys::IBV_QPT_UC => as_received(&c.conn_param, REQUEST_DATA)?,
            sys::IBV_QPT_UD => as_received(&c.conn_param, DATAGRAM_REQUEST_DATA)?,
            _ => return Err(Errno::EINVAL),
        };
        request.retry_count = c.conn_param.retry_count.min(7);
        let mut connection = Connection::new(c.id, RequestSent, (request, c.ece));
        connection.qp.responder_resources = c.conn_param.responder_resources;
        id.state = State::Connection(Box::new(connection));
        let port_space = id.port_space;
        self.send_request(c.id, port_space, destination);
        Ok(())
    }

    /// With parameters it answers a request, and without them a reply.
    pub(super) fn accept(&mut self, file: FileId, c: abi::Accept) -> nix::Result<()> {
        let (phase, datagram) = self.phase_of(file, c.id)?;
        let result = match (phase, c.conn_param.valid != 0) {
            (RequestReceived, true) if datagram => self.send_datagram_reply(&c),
            (RequestReceived, true) => self.send_reply(file, &c),
            (ReplyReceived, false) => {
                self.enter(c.id, Established);
                match self.peer(c.id) {
                    Some((peer, ReplySent)) => self.establish(peer),
                    Some((_, DisconnectSent)) => self.disconnected(c.id, DisconnectReceived, 0),
                    _ => {}
                }
                Ok(())
            }
            _ => Err(Errno::EINVAL),
        };
        if result.is_err() {
            self.send_rejection(c.id, reject::CONSUMER_DEFINED, &[]);
        }
        result
    }

    pub(super) fn reject(&mut self, file: FileId, c: abi::Reject) -> nix::Result<()> {
        let reason = match c.reason {
            0 => reject::CONSUMER_DEFINED,
            reject::CONSUMER_DEFINED | reject::VENDOR_OPTION_NOT_SUPPORTED => c.reason,
            _ => return Err(Errno::EINVAL),
        };
        let room = match self.phase_of(file, c.id)? {
            (RequestReceived, true) => DATAGRAM_REPLY_DATA,
            (RequestSent | RequestReceived | ReplySent | ReplyReceived, false) => REJECT_DATA,
            _ => return Err(Errno::EINVAL),
        };
        if c.private_data_len > room {
            return Err(Errno::EINVAL);
        }
        let data = &c.private_data[..c.private_data_len.into()];
        self.send_rejection(c.id, reason, data);
        Ok(())
    }

    /// Data has arrived before the peer said that it is ready.
    pub(super) fn notify(&mut self, file: FileId, c: abi::Notify) -> nix::Result<()> {
        match (c.event, self.phase_of(file, c.id)?.0) {
            (sys::IBV_EVENT_COMM_EST, ReplySent) => self.establish(c.id),
            (sys::IBV_EVENT_COMM_EST, Established) => return Err(Errno::EISCONN),
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    pub(super) fn disconnect(&mut self, file: FileId, c: abi::Disconnect) -> nix::Result<()> {
        self.phase_of(file, c.id)?;
        self.send_disconnect(c.id);
        Ok(())
    }

    /// Also tells whether it is a UD id.
    fn phase_of(&mut self, file: FileId, handle: Handle) -> nix::Result<(Phase, bool)> {
        let id = owned(&mut self.ids, file, handle)?;
        let phase = id.connection().ok_or(Errno::EINVAL)?.phase;
        Ok((phase, id.is_datagram()))
    }
}

/// The messages.
impl Cm {
    fn send_reply(&mut self, file: FileId, c: &abi::Accept) -> nix::Result<()> {
        let reply = as_received(&c.conn_param, REPLY_DATA)?;
        let id = owned(&mut self.ids, file, c.id)?;
        id.uid = c.uid;
        let qp = &mut id.connection().ok_or(Errno::EINVAL)?.qp;
        qp.responder_resources = c.conn_param.responder_resources;
        qp.initiator_depth = c.conn_param.initiator_depth;
        let psn = qp.rq_psn;
        self.enter(c.id, ReplySent);
        if let Some((peer, RequestSent)) = self.peer(c.id)
            && let Some(active) = self.connection(peer)
        {
            active.qp.learn(&reply, psn);
            self.enter(peer, ReplyReceived);
            let mut event = Event::new(peer, event::CONNECT_RESPONSE, 0).with(reply);
            event.body.ece = c.ece;
            self.report(event);
        }
        Ok(())
    }

    fn send_datagram_reply(&mut self, c: &abi::Accept) -> nix::Result<()> {
        let reply = as_received(&c.conn_param, DATAGRAM_REPLY_DATA)?;
        self.enter(c.id, Closed);
        if let Some((peer, RequestSent)) = self.peer(c.id)
            && let Some(path) = self.ids.get(&peer).and_then(|id| id.path)
        {
            self.enter(peer, Closed);
            self.report(Event::new(peer, event::ESTABLISHED, 0).with(abi::UdParam {
                qp_num: reply.qp_num,
                qkey: abi::UDP_QKEY,
                ah_attr: path.ah_attr(),
                ..datagram_param(&reply)
            }));
        }
        Ok(())
    }

    fn establish(&mut self, handle: Handle) {
        self.enter(handle, Established);
        self.report(Event::new(handle, event::ESTABLISHED, 0));
    }

    /// Does nothing unless the connection is still being made.
    fn send_rejection(&mut self, handle: Handle, reason: u8, data: &[u8]) {
        let Some(RequestSent | RequestReceived | ReplySent | ReplyReceived) = self.phase(handle)
        else {
            return;
        };
        self.enter(handle, Closed);
        if let Some((peer, _)) = self.peer(handle) {
            self.receive_rejection(peer, reason, data);
        }
    }

    pub(super) fn receive_rejection(&mut self, handle: Handle, reason: u8, data: &[u8]) {
        let datagram = self.ids.get(&handle).is_some_and(|id| id.is_datagram());
        let event = match self.phase(handle) {
            Some(RequestSent) if datagram => {
                let status = match reason {
                    reject::INVALID_SERVICE_ID => sidr::UNSUPPORTED,
                    _ => sidr::REJECT,
                };
                let param = datagram_param(&padded(data, DATAGRAM_REPLY_DATA));
                Event::new(handle, event::UNREACHABLE, status.into()).with(param)
            }
            None | Some(DisconnectReceived | TimeWait | Closed) => return,
            // No message withdraws a UD request.
            Some(_) if datagram => return,
            Some(_) => {
                Event::new(handle, event::REJECTED, reason.into()).with(padded(data, REJECT_DATA))
            }
        };
        self.enter(handle, Closed);
        self.report(event);
    }

    /// Asks to disconnect, or answers the peer that asked. The one who asks is told when the
    /// other's program has disconnected too, or has destroyed its id.
    fn send_disconnect(&mut self, handle: Handle) {
        match (self.phase(handle), self.peer(handle)) {
            (Some(Established), Some((peer, ReplySent | Established))) => {
                self.enter(handle, DisconnectSent);
                self.disconnected(peer, DisconnectReceived, 0);
            }
            (Some(Established), Some((_, ReplyReceived))) => self.enter(handle, DisconnectSent),
            (Some(Established), _) => self.disconnected(handle, TimeWait, 0),
            (Some(DisconnectReceived), peer) => {
                self.enter(handle, TimeWait);
                if let Some((peer, DisconnectSent)) = peer {
                    self.disconnected(peer, TimeWait, 0);
                }
            }
            _ => {}
        }
    }

    fn disconnected(&mut self, handle: Handle, phase: Phase, status: i32) {
        self.enter(handle, phase);
        self.report(Event::new(handle, event::DISCONNECTED, status));
    }

    /// Tells the peer of an id that is about to be destroyed.
    pub(super) fn abandon_connection(&mut self, handle: Handle) {
        let reason = match self.phase(handle) {
            Some(RequestSent) => reject::TIMEOUT,
            _ => reject::CONSUMER_DEFINED,
        };
        self.send_rejection(handle, reason, &[]);
        self.send_disconnect(handle);
        self.enter(handle, Closed);
        let Some((peer, phase)) = self.peer(handle) else {
            return;
        };
        if let Some(connection) = self.connection(peer) {
            connection.peer = None;
        }
        // Its next try would be answered for the id that is gone.
        if phase == DisconnectSent {
            self.disconnected(peer, TimeWait, 0);
        }
    }

    pub(super) fn time_out(&mut self, handle: Handle) {
        if let Some(Wait::ForListener(_)) = self.connection(handle).and_then(|c| c.wait) {
            return self.deliver_request(handle);
        }
        let event = match self.phase(handle) {
            Some(DisconnectSent) => return self.disconnected(handle, TimeWait, -libc::ETIMEDOUT),
            Some(TimeWait) => Event::new(handle, event::TIMEWAIT_EXIT, 0),
            _ => Event::new(handle, event::UNREACHABLE, -libc::ETIMEDOUT),
        };
        self.enter(handle, Closed);
        self.report(event);
    }

    /// Sets the phase, and the timer that goes with it.
    pub(super) fn enter(&mut self, handle: Handle, phase: Phase) {
        let peer_listens = matches!(self.peer(handle), Some((_, RequestSent | RequestReceived)));
        let Some(id) = self.ids.get_mut(&handle) else {
            return;
        };
        let timeout = match phase {
            RequestSent | ReplySent if peer_listens && !id.is_datagram() => Some(PROGRAM_TIMEOUT),
            RequestSent | ReplySent | DisconnectSent => Some(TIMEOUT),
            TimeWait => id.path.map(|path| path.timewait()),
            _ => None,
        };
        self.update(handle, phase, None, timeout);
    }

    pub(super) fn hold_request(&mut self, handle: Handle, wait: Wait, timeout: Duration) {
        self.update(handle, RequestSent, Some(wait), Some(timeout));
    }

    fn update(
        &mut self,
        handle: Handle,
        phase: Phase,
        wait: Option<Wait>,
        timeout: Option<Duration>,
    ) {
        let deadline = timeout.map(|timeout| self.now + timeout);
        let Some(connection) = self.connection(handle) else {
            return;
        };
        connection.phase = phase;
        let old_wait = mem::replace(&mut connection.wait, wait);
        if let Some(old_deadline) = mem::replace(&mut connection.deadline, deadline) {
            self.timers.remove(&(old_deadline, handle));
        }
        self.timers.extend(deadline.map(|at| (at, handle)));
        if let Some(old_wait) = old_wait {
            self.stop_waiting(handle, old_wait);
        }
    }

    pub(super) fn connection(&mut self, handle: Handle) -> Option<&mut Connection> {
        self.ids.get_mut(&handle)?.connection()
    }

    fn phase(&mut self, handle: Handle) -> Option<Phase> {
        Some(self.connection(handle)?.phase)
    }

    fn peer(&mut self, handle: Handle) -> Option<(Handle, Phase)> {
        let peer = self.connection(handle)?.peer?;
        Some((peer, self.phase(peer)?))
    }
}
