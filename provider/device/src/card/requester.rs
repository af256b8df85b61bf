//! Executes the requests that programs leave to the device: it takes turns as they do, and sees to
//! whatever stops one.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ferroce_abi::sys::*;
use ferroce_abi::verbs::WR_FLUSH;
use ferroce_engine::execute::{self, End, Job, Outcome, Scope, Stop};
use ferroce_engine::qp::Path;
use ferroce_engine::requester::Request;
use ferroce_engine::responder::{Nak, Responder};
use ferroce_engine::turn_slot::DEVICE;

use super::ah::is_multicast;
use super::copy::{BUDGET, Copier, Fault};
use super::cq::Queue;
use super::wait::{Reason, Wait};
use super::{Card, Cq, Qp};

/// Cards round short timeouts up too. A peer on a busy host needs this long to reach RTR.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(8);
/// How long a turn may hold a receive queue that another needs.
const LONGEST_HOLD: Duration = Duration::from_millis(5);
/// `min_rnr_timer`, in units of 10 us.
const RNR_TIMERS: [u32; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536,
    2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];

/// What is due for a QP after a step.
pub enum Next {
    Step,
    /// Its turn was a full one, so others come first.
    Yield,
    /// It has no request that can run.
    Idle,
    Retry(Instant),
}

impl Qp {
    /// Completes the oldest request. The caller holds the send queue.
    pub(super) fn finish(&self, request: &Request<'_>, status: u32) {
        let completion = request.completion(status);
        let local = matches!(request.message.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV);
        let packets = if local || status != IBV_WC_SUCCESS {
            0
        } else {
            request.message.packets()
        };
        self.record.send.consume(1, packets, 0);
        if request.signaled || status != IBV_WC_SUCCESS {
            self.send_cq.complete(Queue::Send, &completion);
        }
    }

    /// None once the oldest request has waited for `patience`. Nothing tells the device of a new
    /// receive, so it looks again at intervals that grow with the wait.
    fn wait(&self, reason: Reason, patience: Option<Duration>) -> Option<Next> {
        let (now, index) = (Instant::now(), self.record.send.consumer.get());
        let same = self
            .wait
            .get()
            .filter(|it| (it.reason, it.index) == (reason, index));
        let since = same.map_or(now, |it| it.since);
        self.wait.set(Some(Wait {
            reason,
            index,
            since,
        }));
        (self.record.awaits_receive).set((reason == Reason::NoReceive).into());
        let deadline = patience.map(|patience| since + patience);
        let interval = match reason {
            // A change of the peer's state brings a retry at once.
            Reason::NoAnswer => Duration::from_secs(3600),
            _ => ((now - since) / 4).clamp(Duration::from_micros(50), Duration::from_millis(50)),
        };
        let next = deadline.map_or(now + interval, |deadline| deadline.min(now + interval));
        (next > now).then_some(Next::Retry(next))
    }

    pub(super) fn responder_half(&self) -> Responder<'_> {
        Responder {
            arena: self.context.arena(),
            qp: &self.record,
        }
    }
}

impl Card {
    /// Takes the QP's oldest requests one step on. The caller holds the send queue.
    pub(super) fn step(&mut self, qp: &Qp) -> Next {
        if qp.state() == IBV_QPS_ERR {
            self.flush(qp);
        }
        let Some(request) = qp.oldest_request().filter(|_| qp.state() == IBV_QPS_RTS) else {
            return Next::Idle;
        };
        let (message, reliable) = (request.message, qp.qp_type == IBV_QPT_RC);
        let datagram = qp.qp_type == IBV_QPT_UD;
        let fetches = message.opcode == IBV_WR_RDMA_READ || message.is_atomic();
        let checked = match message.opcode {
            IBV_WR_BIND_MW if !datagram => {
                let bound = self.bind(qp, &request);
                return self.conclude(
                    qp,
                    &request,
                    bound.map_or(IBV_WC_MW_BIND_ERR, |()| IBV_WC_SUCCESS),
                );
            }
            IBV_WR_LOCAL_INV if !datagram => {
                let unbound =
                    (qp.window_to_invalidate(message.immediate)).map(|window| self.unbind(&window));
                return self.conclude(
                    qp,
                    &request,
                    unbound.map_or(IBV_WC_MW_BIND_ERR, |()| IBV_WC_SUCCESS),
                );
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if datagram && message.packets() > 1 => {
                Err(IBV_WC_LOC_LEN_ERR)
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => request.buffer(false, |_, _, _| ()),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM if !datagram => {
                request.buffer(false, |_, _, _| ())
            }
            _ if reliable => request.buffer(fetches, |_, _, _| ()),
            _ => Err(IBV_WC_LOC_QP_OP_ERR),
        };
        if let Err(status) = checked {
            return self.conclude(qp, &request, status);
        }
        let group = Path::load(&request.wqe.operands).dgid;
        if datagram && is_multicast(group) {
            return self.multicast(qp, &request, group);
        }
        let Some(responder) = self.responder(qp, request.remote_qp()) else {
            return self.no_answer(qp, &request);
        };
        match message.opcode {
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                self.atomic(qp, &request, &responder)
            }
            WR_FLUSH => self.flush_remote(qp, &request, &responder),
            IBV_WR_SEND_WITH_INV => self.send_with_invalidate(qp, &request, &responder),
            _ => self.transfer(qp, &responder, Scope::Batch),
        }
    }

    /// Completes the oldest request, and fails the QP if that is with an error.
    pub(super) fn conclude(&mut self, qp: &Qp, request: &Request<'_>, status: u32) -> Next {
        // The state first: a program that has polled the error may post at once.
        if status != IBV_WC_SUCCESS {
            qp.record.state.set(IBV_QPS_ERR);
        }
        qp.finish(request, status);
        if status != IBV_WC_SUCCESS {
            self.fail(qp);
            self.flush(qp);
        }
        Next::Step
    }

    fn no_answer(&mut self, qp: &Qp, request: &Request<'_>) -> Next {
        if qp.qp_type != IBV_QPT_RC {
            return self.conclude(qp, request, IBV_WC_SUCCESS);
        }
        let it = *qp.attributes.borrow();
        let timeout = Duration::from_nanos(4096 << it.timeout).max(SHORTEST_TIMEOUT);
        let patience = (it.timeout != 0).then(|| timeout * (u32::from(it.retry_cnt & 7) + 1));
        (qp.wait(Reason::NoAnswer, patience))
            .unwrap_or_else(|| self.conclude(qp, request, IBV_WC_RETRY_EXC_ERR))
    }

    fn no_receive(&mut self, qp: &Qp, request: &Request<'_>, responder: &Qp) -> Next {
        if qp.qp_type != IBV_QPT_RC {
            return self.conclude(qp, request, IBV_WC_SUCCESS);
        }
        let timer = RNR_TIMERS[usize::from(responder.attributes.borrow().min_rnr_timer & 31)];
        let retries = u32::from(qp.attributes.borrow().rnr_retry & 7);
        let patience = (retries != 7).then(|| Duration::from_micros(10) * timer * retries);
        (qp.wait(Reason::NoReceive, patience))
            .unwrap_or_else(|| self.conclude(qp, request, IBV_WC_RNR_RETRY_EXC_ERR))
    }

    /// Does to the responder what its refusal implies, and returns the requester's status.
    pub(super) fn refuse(&mut self, responder: &Qp, nak: Nak) -> u32 {
        let reliable = responder.qp_type == IBV_QPT_RC;
        let (status, event) = match nak {
            Nak::Receive(IBV_WC_LOC_LEN_ERR) => (IBV_WC_REM_INV_REQ_ERR, None),
            Nak::Receive(_) => (IBV_WC_REM_OP_ERR, None),
            Nak::InvalidRequest if reliable => (IBV_WC_REM_INV_REQ_ERR, Some(IBV_EVENT_QP_REQ_ERR)),
            Nak::Access if reliable => (IBV_WC_REM_ACCESS_ERR, Some(IBV_EVENT_QP_ACCESS_ERR)),
            _ => return IBV_WC_SUCCESS,
        };
        if let Nak::Receive(status) = nak {
            self.fail_receives(responder, 1, status);
        }
        event.inspect(|&event| responder.events.raise(event));
        self.fail(responder);
        if reliable { status } else { IBV_WC_SUCCESS }
    }

    /// Refuses the key of a request that has taken a receive, which completes with `status`.
    fn refuse_with_receive(&mut self, responder: &Qp, status: u32) -> u32 {
        if responder.qp_type == IBV_QPT_RC {
            self.fail_receives(responder, 1, status);
        }
        self.refuse(responder, Nak::Access)
    }

    pub(super) fn copier<'a>(&'a mut self, qp: &'a Qp, responder: &'a Qp) -> Copier<'a> {
        let (cq, mut awaited) = (&responder.recv_cq, Vec::new());
        if let Some(subring) = cq.existing_subring(qp.holder(), Queue::Receive) {
            let range = |address: u64, length: u32| address..address.saturating_add(length.into());
            awaited.extend(
                cq.waiting_messages(&subring)
                    .map(|(cqe, _)| range(cqe.address.get(), cqe.inline_length.get())),
            );
        }
        Copier {
            requester: &qp.context,
            responder: &responder.context,
            own_space: &self.own_space,
            bounce: &mut self.bounce,
            awaited,
            fault: None,
        }
    }

    /// None if a subring cannot be had.
    fn turn(
        &mut self,
        qp: &Qp,
        responder: &Qp,
        scope: Scope,
        completes: bool,
    ) -> Option<(Outcome, Option<Fault>)> {
        let (own_arena, vitals) = (self.own_arena.clone(), self.vitals);
        let (turn_slot, scratch) = (
            &own_arena.turn_slots().slots[0],
            &own_arena.turn_slots().scratch[0],
        );
        let (send_subring, receive_subring) = (
            qp.send_cq.subring(DEVICE, Queue::Send).ok()?,
            responder.recv_cq.subring(DEVICE, Queue::Receive).ok()?,
        );
        let mut job = Job {
            vitals,
            turn_slot,
            scratch,
            holder: DEVICE,
            arena: qp.context.arena(),
            qp: &qp.record,
            send_subring: qp.send_cq.producer(&send_subring).filter(|_| completes),
            responder: responder.responder_half(),
            responder_context: responder.context.id,
            receive_subring: responder.recv_cq.producer(&receive_subring)?,
            receive_subring_offset: receive_subring.record.offset(),
            budget: BUDGET,
            scope,
            turn: turn_slot.turn.begin()?,
        };
        let mut copier = self.copier(qp, responder);
        let outcome = execute::execute(&mut job, &mut copier);
        turn_slot.turn.end(job.turn);
        for (cq, _) in [&qp.send_cq, &responder.recv_cq]
            .into_iter()
            .zip(outcome.cq_events)
            .filter(|(_, event)| event.is_some())
        {
            cq.deliver_events();
        }
        responder.srq.as_ref().inspect(|srq| srq.report_limit());
        Some((outcome, copier.fault))
    }

    /// Puts the requester's earlier messages into their buffers, before a request for the same bytes.
    pub(super) fn place_earlier(&self, qp: &Qp, cq: &Cq) -> Option<Next> {
        let subring = cq
            .existing_subring(qp.holder(), Queue::Receive)
            .filter(|subring| cq.waiting_messages(subring).next().is_some())?;
        if cq.place_messages(&subring, None) {
            Some(Next::Step)
        } else {
            qp.wait(Reason::Poller, None)
        }
    }

    /// Takes the receive queue from a holder that has kept it for long.
    fn wait_for_receives(&mut self, qp: &Qp, responder: &Qp) -> Next {
        let held = Reason::Held(responder.receives.record.consumer.word.get());
        qp.wait(held, Some(LONGEST_HOLD)).unwrap_or_else(|| {
            self.with_receives(&responder.receives, |_, _| 0);
            Next::Step
        })
    }

    fn transfer(&mut self, qp: &Qp, responder: &Qp, scope: Scope) -> Next {
        let mut turn = self.turn(qp, responder, scope, true);
        if let Some((
            Outcome {
                stop: Stop::SendCq(full),
                requests: 0,
                ..
            },
            _,
        )) = turn
        {
            if qp.send_cq.make_room(Queue::Send, full) {
                return Next::Step;
            }
            // As on rxe, the request runs and its completion is lost.
            turn = self.turn(qp, responder, scope, false);
        }
        let Some(request) = qp.oldest_request() else {
            return Next::Step;
        };
        let Some((outcome, fault)) = turn else {
            return self.conclude(qp, &request, IBV_WC_GENERAL_ERR);
        };
        // Whatever stopped the turn is met again, by a step that starts with that request.
        if outcome.requests != 0 || outcome.bytes != 0 {
            return if outcome.bytes >= BUDGET / 2 {
                Next::Yield
            } else {
                Next::Step
            };
        }
        let status = match outcome.stop {
            Stop::Empty | Stop::More | Stop::SendCq(_) => return Next::Yield,
            Stop::Busy => return self.wait_for_receives(qp, responder),
            Stop::NoReceive => return self.no_receive(qp, &request, responder),
            Stop::ReceiveCq(full) if responder.recv_cq.make_room(Queue::Receive, full) => {
                return Next::Step;
            }
            Stop::ReceiveCq(_) => {
                responder.events.raise(IBV_EVENT_QP_FATAL);
                self.fail(responder);
                if qp.qp_type == IBV_QPT_RC {
                    IBV_WC_REM_OP_ERR
                } else {
                    IBV_WC_SUCCESS
                }
            }
            Stop::Atomic | Stop::Declined | Stop::Overlap => match request.message.opcode {
                ferroce_abi::verbs::WR_ATOMIC_WRITE if request.message.remote_address % 8 != 0 => {
                    self.refuse(responder, Nak::InvalidRequest)
                }
                opcode
                    if opcode <= IBV_WR_RDMA_READ
                        || opcode == IBV_WR_SEND_WITH_INV
                        || opcode == ferroce_abi::verbs::WR_ATOMIC_WRITE =>
                {
                    let placed = self.place_earlier(qp, &responder.recv_cq);
                    return placed
                        .or_else(|| qp.wait(Reason::Poller, None))
                        .unwrap_or(Next::Step);
                }
                _ => IBV_WC_LOC_QP_OP_ERR,
            },
            Stop::Failed(status) => status,
            Stop::Refused(Nak::Access) if request.message.has_immediate() => {
                self.refuse_with_receive(responder, IBV_WC_LOC_ACCESS_ERR)
            }
            Stop::Refused(nak) => self.refuse(responder, nak),
            Stop::Fault => return self.after_fault(qp, &request, responder, fault),
        };
        self.conclude(qp, &request, status)
    }

    pub(super) fn after_fault(
        &mut self,
        qp: &Qp,
        request: &Request<'_>,
        responder: &Qp,
        fault: Option<Fault>,
    ) -> Next {
        let uses_receive = matches!(
            request.message.opcode,
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV
        );
        let status = match fault {
            Some(Fault::Moved) => return Next::Step,
            Some(Fault::Gone(End::Responder)) => return self.no_answer(qp, request),
            Some(Fault::Memory(End::Responder)) if uses_receive => {
                self.refuse(responder, Nak::Receive(IBV_WC_LOC_PROT_ERR))
            }
            Some(Fault::Memory(End::Responder)) => self.refuse(responder, Nak::Access),
            _ => IBV_WC_LOC_PROT_ERR,
        };
        self.conclude(qp, request, status)
    }

    fn send_with_invalidate(&mut self, qp: &Qp, request: &Request<'_>, responder: &Qp) -> Next {
        let Some(window) = responder.window_to_invalidate(request.message.immediate) else {
            let status = self.refuse_with_receive(responder, IBV_WC_MW_BIND_ERR);
            return self.conclude(qp, request, status);
        };
        if responder.receives.record.posted() == 0 {
            return self.no_receive(qp, request, responder);
        }
        // First, since the completion tells the responder's program that the key is dead.
        self.unbind(&window);
        self.transfer(qp, responder, Scope::Invalidating)
    }

    /// A member that cannot take the datagram goes without.
    fn multicast(&mut self, qp: &Qp, request: &Request<'_>, group: [u8; 16]) -> Next {
        let members = self.groups.get(&group).into_iter().flatten();
        let members: Vec<Rc<Qp>> = members
            .filter_map(|&number| self.responder(qp, number))
            .collect();
        for member in members {
            for _ in 0..4 {
                let Some((outcome, fault)) = self.turn(qp, &member, Scope::Replica, false) else {
                    break;
                };
                match (outcome.stop, fault) {
                    _ if outcome.requests != 0 => break,
                    (Stop::Busy, _) => self.with_receives(&member.receives, |_, _| 0),
                    (Stop::ReceiveCq(full), _)
                        if member.recv_cq.make_room(Queue::Receive, full) => {}
                    (Stop::Declined, _) => drop(self.place_earlier(qp, &member.recv_cq)),
                    (_, Some(Fault::Moved)) => {}
                    (_, Some(Fault::Memory(End::Requester))) => {
                        return self.conclude(qp, request, IBV_WC_LOC_PROT_ERR);
                    }
                    (Stop::Refused(nak), _) => {
                        self.refuse(&member, nak);
                        break;
                    }
                    _ => break,
                }
            }
        }
        // A member may be the sender itself, and may have failed.
        if qp.state() == IBV_QPS_RTS {
            self.conclude(qp, request, IBV_WC_SUCCESS)
        } else {
            Next::Step
        }
    }

    /// Every write before it has landed, and there is nothing more to make persistent.
    fn flush_remote(&mut self, qp: &Qp, request: &Request<'_>, responder: &Qp) -> Next {
        const FIRST_FLUSH_RIGHT: u32 = 8;
        let [length, placement, level] = request
            .wqe
            .operands
            .each_ref()
            .map(|word| word.get() as u32);
        let (message, rights) = (&request.message, (placement & 3) << FIRST_FLUSH_RIGHT);
        let (arena, pd) = (responder.context.arena(), responder.pd.handle);
        let whole = || Some((arena.key_entry(message.rkey)?.iova.get(), 0));
        let range = if level == 0 {
            Some((message.remote_address, length))
        } else {
            whole()
        };
        let status = match range
            .and_then(|(iova, length)| arena.translate(message.rkey, pd, rights, iova, length))
        {
            _ if responder.attributes.borrow().qp_access_flags & rights != rights => {
                self.refuse(responder, Nak::InvalidRequest)
            }
            Some(_) => IBV_WC_SUCCESS,
            None => self.refuse(responder, Nak::Access),
        };
        self.conclude(qp, request, status)
    }
}
