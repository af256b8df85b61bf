//! Finds a request's responder, and gives programs leave to reach it themselves.

use std::rc::Rc;

use ferroce_abi::sys::*;
use ferroce_engine::methods::Route;
use nix::errno::Errno;

use super::cq::{Queue, Subring};
use super::qp::PSN_MASK;
use super::{Card, Context, Cq, Qp};
use crate::os::space::Space;
use crate::{Result, require};

impl Card {
    /// The subring that the turn slot of `qp` fills.
    fn subring_for(&self, cq: &Cq, queue: Queue, qp: &Qp) -> Result<Rc<Subring>> {
        qp.context.produces_for.borrow_mut().insert(cq.handle);
        cq.subring(qp.holder(), queue)
    }

    /// The QP that would take this one's next packet. `remote_qp` is a datagram's destination.
    pub(super) fn responder(&self, qp: &Qp, remote_qp: u32) -> Option<Rc<Qp>> {
        let datagram = qp.qp_type == IBV_QPT_UD;
        let number = if datagram {
            remote_qp
        } else {
            qp.attributes.borrow().dest_qp_num
        };
        let responder = self
            .qps
            .get(&number)
            .filter(|it| it.qp_type == qp.qp_type && it.can_receive())?;
        if datagram || qp.responder.get() == Some(number) {
            return Some(responder.clone());
        }
        let expects = *responder.attributes.borrow();
        // An unreliable responder takes up whatever packet number starts a message.
        let in_sequence =
            qp.qp_type == IBV_QPT_UC || expects.rq_psn == qp.record.send.psn.get() & PSN_MASK;
        if expects.dest_qp_num != qp.number || !in_sequence {
            return None;
        }
        qp.responder.set(Some(number));
        responder.requester.set(Some(qp.number));
        if responder.state() == IBV_QPS_RTR {
            responder.events.raise(IBV_EVENT_COMM_EST);
        }
        Some(responder.clone())
    }

    /// `caller` is the process that will use the route.
    pub fn route(
        &mut self,
        context: &Rc<Context>,
        caller: &Space,
        qp_num: u32,
        remote_qp: u32,
    ) -> Result<Route> {
        let qp = self
            .qps
            .get(&qp_num)
            .filter(|qp| Rc::ptr_eq(&qp.context, context))
            .ok_or(Errno::ENOENT)?;
        require(qp.state() == IBV_QPS_RTS, Errno::ENOTCONN)?;
        let responder = self.responder(qp, remote_qp).ok_or(Errno::ENOTCONN)?;
        let (host, space) = (&responder.context, &responder.space);
        let send_subring = self.subring_for(&qp.send_cq, Queue::Send, qp)?;
        let receive_subring = self.subring_for(&responder.recv_cq, Queue::Receive, qp)?;
        context
            .turn_slots_in_use
            .set(context.turn_slots_in_use.get() | 1 << qp.turn_slot);
        context.hosts.borrow_mut().insert(host.serial, host.id);
        host.visitors.borrow_mut().insert(context.id);
        qp.routed.set(true);
        responder.routed.set(true);
        Ok(Route {
            requester_version: qp.version.get(),
            send_subring: send_subring.record.offset(),
            segments: context.arena().segments() as u64,
            responder_version: responder.version.get(),
            responder_arena: host.serial,
            responder_segments: host.arena().segments() as u64,
            responder_qp: responder.record.offset(),
            receive_subring: receive_subring.record.offset(),
            guard: space.guard,
            space: space.id,
            pid: if caller.shares_pids && space.is_alive() {
                space.thread() as u32
            } else {
                0
            },
            responder_context: host.id,
            reserved: 0,
        })
    }
}
