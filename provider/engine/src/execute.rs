//! A turn: takes the oldest requests of one QP, checks each at both ends, makes one copy for them
//! all, and completes them. It only ever succeeds. At anything else it stops, and says why.

use ferroce_abi::sys::*;
use ferroce_abi::verbs::WR_ATOMIC_WRITE;

use crate::arena::{Arena, Ring, U32, U64, address_of, prefetch, prefetch_to_write, write_bytes};
use crate::cq::{self, Full, Producer};
use crate::key::Span;
use crate::plan::{Direction, List, NO_REGION, Piece, Plan};
use crate::qp::{Qp, Receive, ReceiveQueue};
use crate::requester::{HEADER_LENGTH, Request};
use crate::responder::{Nak, Responder};
use crate::seat::{BATCH, Commit, Scratch, Seat};
use crate::sync::{Consumer, Phase, Turn};
use crate::vitals::Vitals;

/// How many entries ahead a turn asks for the cache lines that the receiver has.
const AHEAD: u32 = 8;

/// Why a turn ended. Each but the first two is about the request that is now the oldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Empty,
    /// The turn is full, or the next request goes the other way or to another QP.
    More,
    /// Another executor has the receive queue, or the turn was revoked.
    Busy,
    NoReceive,
    SendCq(Full),
    ReceiveCq(Full),
    /// It would touch bytes for which a message still waits in a CQE.
    Overlap,
    /// It needs a turn of the kind in [`crate::atomics`].
    Atomic,
    /// It is no plain transfer, or this executor cannot reach its memory.
    Declined,
    /// The status with which it fails at the requester.
    Failed(u32),
    Refused(Nak),
    /// The copy ended within it.
    Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Requester,
    Responder,
}

/// What differs between the program and the device's process.
pub trait Executor {
    /// Whether a short message for these bytes of the responder's is to travel in its CQE.
    fn sends_inline(&self, span: &Span<'_>) -> bool;
    /// Whether this executor is to make a copy that has these bytes at one end.
    fn reaches(&mut self, end: End, span: &Span<'_>) -> bool;
    /// Reads a piece of the requester's memory to byte `at` of `to`. False if it does not reach it.
    fn read_inline(&mut self, piece: Piece, span: Option<Span<'_>>, to: &[U64], at: usize) -> bool;
    /// Called before the turn enters [`Phase::Copying`].
    fn prepare(&mut self, plan: &Plan<'_>);
    /// Returns how many bytes it copied.
    fn copy(&mut self, plan: &Plan<'_>) -> u32;
}

/// What a turn works on. The caller has begun `turn`, holds the send queue, and has seen since
/// then that the two QPs are connected and ready.
pub struct Job<'a> {
    pub vitals: &'a Vitals,
    pub seat: &'a Seat,
    pub scratch: &'a Scratch,
    pub turn: Turn,
    pub holder: u32,
    pub arena: &'a Arena,
    pub qp: &'a Qp,
    /// None drops the requester's completions.
    pub send_lane: Option<Producer<'a>>,
    pub responder: Responder<'a>,
    pub responder_context: u32,
    pub receive_lane: Producer<'a>,
    pub receive_lane_offset: u64,
    /// The most bytes to copy.
    pub budget: u32,
    pub scope: Scope,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// As many plain transfers as fit.
    Batch,
    /// The oldest request, which is a send whose key the caller will invalidate or has.
    Invalidating,
    /// The oldest request, which stays in the queue: one copy of a multicast datagram.
    Replica,
}

pub struct Outcome {
    pub stop: Stop,
    pub requests: u32,
    pub bytes: u32,
    /// The handles of the CQs that raised an event, and of an SRQ that crossed its limit.
    pub cq_events: [Option<u32>; 2],
    pub srq_event: Option<u32>,
}

impl Outcome {
    /// Of a turn that could not begin.
    pub const BUSY: Self = Self {
        stop: Stop::Busy,
        requests: 0,
        bytes: 0,
        cq_events: [None; 2],
        srq_event: None,
    };
}

/// How far a turn has come.
#[derive(Clone, Copy, Default)]
struct Mark {
    bytes: u32,
    packets: u32,
    requests: u32,
    sends: u32,
    receives: u32,
    solicited: u32,
}

impl Mark {
    #[inline]
    fn store(&self, words: &[U32; 6]) {
        let values = [
            self.bytes,
            self.packets,
            self.requests,
            self.sends,
            self.receives,
            self.solicited,
        ];
        (words.iter().zip(values)).for_each(|(word, value)| word.set(value));
    }

    fn load(words: &[U32; 6]) -> Self {
        let [bytes, packets, requests, sends, receives, solicited] = words.each_ref().map(U32::get);
        Self {
            bytes,
            packets,
            requests,
            sends,
            receives,
            solicited,
        }
    }
}

/// The responder's receive queue, while the turn holds it.
struct Receives<'a> {
    queue: &'a ReceiveQueue,
    ring: Ring<'a, Receive>,
    held: Consumer,
    posted: u32,
    /// The oldest receive has the first part of this QP's oldest message.
    resumed: bool,
}

struct Batch<'a, 'j, E> {
    job: &'j mut Job<'a>,
    executor: &'j mut E,
    plan: Plan<'a>,
    receives: Option<Receives<'a>>,
    mark: Mark,
    /// The bytes of the next request that are copied, before this turn or by it.
    progress: u32,
    /// The next request is a send that is only partly copied.
    reserves_receive: bool,
}

/// The caller ends the turn and releases the send queue afterwards.
#[inline]
pub fn execute<E: Executor>(job: &mut Job<'_>, executor: &mut E) -> Outcome {
    job.receive_lane.prefetch(0);
    let mut batch = Batch {
        plan: Plan {
            direction: Direction::ToResponder,
            local: List::new(&job.scratch.local),
            remote: List::new(&job.scratch.remote),
            length: 0,
        },
        receives: None,
        mark: Mark::default(),
        progress: job.qp.send.progress.get(),
        reserves_receive: false,
        job,
        executor,
    };
    let stop = batch.gather();
    batch.carry_out(stop)
}

impl<'a, E: Executor> Batch<'a, '_, E> {
    #[inline]
    fn gather(&mut self) -> Stop {
        let (arena, qp) = (self.job.arena, self.job.qp);
        let Some(ring) = arena.ring(&qp.wqes) else {
            return Stop::Declined;
        };
        let (first, waiting) = (
            qp.send.consumer.get(),
            qp.send.waiting().min(ring.capacity()),
        );
        let most = if self.job.scope == Scope::Batch {
            BATCH as u32
        } else {
            1
        };
        for (position, mark) in (0..waiting.min(most)).zip(&self.job.scratch.marks) {
            let request = Request::new(arena, qp, ring.at(first.wrapping_add(position)));
            let before = (self.plan.local, self.plan.remote);
            match self.add(&request) {
                Ok(true) => self.mark.store(mark),
                Ok(false) => return Stop::More,
                Err(stop) => {
                    (self.plan.local, self.plan.remote) = before;
                    return stop;
                }
            }
        }
        if waiting > most {
            Stop::More
        } else {
            Stop::Empty
        }
    }

    /// True if the request is whole. After an error only the lists have changed.
    #[inline]
    fn add(&mut self, request: &Request<'a>) -> Result<bool, Stop> {
        let (message, first) = (&request.message, self.mark.requests == 0);
        let direction = match message.opcode {
            IBV_WR_RDMA_READ => Direction::FromResponder,
            _ => Direction::ToResponder,
        };
        let datagram = self.job.qp.qp_type.get() == IBV_QPT_UD;
        let elsewhere = datagram
            && self.job.scope != Scope::Replica
            && request.remote_qp() != self.job.responder.qp.qp_num.get();
        let fits = self.plan.local.has_room() && self.plan.remote.has_room();
        if elsewhere || !first && (direction != self.plan.direction || !fits) {
            return Err(Stop::More);
        }
        self.plan.direction = direction;
        if let Some(lane) = self.job.send_lane.as_mut().filter(|_| request.signaled) {
            lane.reserve().map_err(Stop::SendCq)?;
        }
        let reliable = self.job.qp.qp_type.get() == IBV_QPT_RC;
        let whole = match message.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => self.add_send(request, datagram)?,
            IBV_WR_SEND_WITH_INV if self.job.scope == Scope::Invalidating => {
                self.add_send(request, false)?
            }
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM if !datagram => {
                self.add_access(request, IBV_ACCESS_REMOTE_WRITE)?
            }
            WR_ATOMIC_WRITE if reliable && message.remote_address.is_multiple_of(8) => {
                self.add_access(request, IBV_ACCESS_REMOTE_WRITE)?
            }
            IBV_WR_RDMA_READ if reliable => self.add_access(request, IBV_ACCESS_REMOTE_READ)?,
            _ if message.is_atomic() => return Err(Stop::Atomic),
            _ => return Err(Stop::Declined),
        };
        if whole {
            if let Some(lane) = self.job.send_lane.as_mut().filter(|_| request.signaled) {
                lane.stage(&request.completion(IBV_WC_SUCCESS));
                self.mark.sends += 1;
            }
            self.mark.bytes = self.plan.length;
            self.mark.packets = self.mark.packets.wrapping_add(message.packets());
            self.mark.requests += 1;
            self.progress = 0;
        }
        Ok(whole)
    }

    /// The bytes of a message of `length` that this turn can copy.
    #[inline]
    fn share(&self, length: u32) -> Result<std::ops::Range<u32>, Stop> {
        let (start, room) = (
            self.progress.min(length),
            self.job.budget - self.plan.length,
        );
        // Only a request that is too long for any turn is cut, and never within its last word.
        match length - start {
            rest if rest <= room => Ok(start..length),
            rest if self.mark.requests == 0 => Ok(start..start + room.min(rest - 8)),
            _ => Err(Stop::More),
        }
    }

    /// Adds the `wanted` bytes of the message, in which the request's buffer starts at `shift`.
    #[inline]
    fn add_local(
        &mut self,
        request: &Request<'a>,
        shift: u32,
        wanted: &std::ops::Range<u32>,
    ) -> Result<bool, Stop> {
        let (writing, mut reached) = (self.plan.direction == Direction::FromResponder, true);
        let added = request.buffer(writing, |piece, span, start| {
            if let Some(part) = piece.within(start + u64::from(shift), wanted) {
                reached &= span.is_none_or(|span| self.executor.reaches(End::Requester, &span));
                self.plan.local.push(part);
            }
        });
        added.map(|()| reached).map_err(Stop::Failed)
    }

    /// A write or a read.
    #[inline]
    fn add_access(&mut self, request: &Request<'a>, right: u32) -> Result<bool, Stop> {
        let message = &request.message;
        let made =
            right == IBV_ACCESS_REMOTE_WRITE && self.mark.requests < self.job.qp.send.copied.get();
        let wanted = if made {
            message.length..message.length
        } else {
            self.share(message.length)?
        };
        let reached = self.add_local(request, 0, &wanted)?;
        let responder = &self.job.responder;
        let span = (responder.admit(message))
            .and_then(|()| responder.access(message, message.length, right))
            .map_err(Stop::Refused)?;
        let whole = wanted.end == message.length;
        if let Some(span) = span
            && let Some(part) = Piece::from(span).within(0, &wanted)
        {
            if !(reached && self.executor.reaches(End::Responder, &span)) {
                return Err(Stop::Declined);
            }
            if self
                .job
                .receive_lane
                .has_message_for(part.address, part.length)
            {
                return Err(Stop::Overlap);
            }
            self.plan.remote.push_or_join(part);
            if whole && right == IBV_ACCESS_REMOTE_WRITE {
                // Programs poll the last byte, and one copy may store its bytes in any order.
                let end = part.address.wrapping_add(part.length.into());
                self.plan
                    .local
                    .split_off((end.wrapping_sub(1) % 8 + 1) as u32);
            }
        }
        if whole && message.has_immediate() {
            let (receive, _) = self.next_receive()?;
            let completion =
                (self.job.responder).completion(message, receive.wr_id.get(), message.length, 0);
            self.job.receive_lane.stage(&completion);
            self.count_receive(message.solicited);
        }
        self.plan.length += wanted.end - wanted.start;
        self.progress = wanted.end;
        Ok(whole)
    }

    #[inline]
    fn add_send(&mut self, request: &Request<'a>, datagram: bool) -> Result<bool, Stop> {
        let message = &request.message;
        if datagram && message.packets() > 1 {
            return Err(Stop::Failed(IBV_WC_LOC_LEN_ERR));
        }
        // A fault at the requester comes first, since then nothing is sent.
        let unless_failed = |stop| {
            request
                .buffer(false, |_, _, _| ())
                .err()
                .map_or(stop, Stop::Failed)
        };
        let admitted = self.job.responder.admit(message).map_err(Stop::Refused);
        let receive = admitted
            .and_then(|()| self.next_receive())
            .map_err(unless_failed)?;
        let (pd, resumed) =
            (self.receives.as_ref()).map_or((0, false), |it| (it.queue.pd.get(), it.resumed));
        if !resumed {
            self.progress = 0;
        }
        let header = datagram.then(|| request.routing_header(self.job.vitals));
        let (shift, packet_type) =
            header.map_or((0, 0), |(_, packet_type)| (HEADER_LENGTH, packet_type));
        let length = message.length + shift;
        let completion =
            (self.job.responder).completion(message, receive.0.wr_id.get(), length, packet_type);

        if (1..=cq::MAX_INLINE - HEADER_LENGTH + shift).contains(&length) {
            let mut only = None;
            let scattered = (self.job.responder).scatter(receive, pd, length, |span, start| {
                only = (start == 0).then_some(span);
            });
            scattered.map_err(|nak| unless_failed(Stop::Refused(nak)))?;
            if let Some(span) = only.filter(|span| self.executor.sends_inline(span)) {
                let (_, data) = self.job.receive_lane.next();
                if let Some((header, _)) = &header {
                    write_bytes(data, 0, header);
                }
                let mut reached = true;
                let read = request.buffer(false, |piece, span, start| {
                    reached &= (self.executor).read_inline(
                        piece,
                        span,
                        data,
                        start as usize + shift as usize,
                    );
                });
                read.map_err(Stop::Failed)?;
                if !reached {
                    return Err(Stop::Declined);
                }
                (span.key).note_message_in(self.job.receive_lane.lane.cq_handle.get());
                (self.job.receive_lane).stage_inline(
                    &completion,
                    span.key.region.get(),
                    span.address,
                );
                self.count_receive(message.solicited);
                return Ok(true);
            }
        }

        let wanted = self.share(length)?;
        if let (Some((header, _)), Some(place)) = (
            &header,
            self.job.scratch.headers.get(self.mark.requests as usize),
        ) {
            write_bytes(place, 0, header);
            self.plan.local.push(Piece {
                address: address_of(place),
                length: shift,
                region: NO_REGION,
            });
        }
        let (mut reached, mut overlaps) = (self.add_local(request, shift, &wanted)?, false);
        let scattered = (self.job.responder).scatter(receive, pd, length, |span, start| {
            if let Some(part) = Piece::from(span).within(start, &wanted) {
                reached &= self.executor.reaches(End::Responder, &span);
                overlaps |= self
                    .job
                    .receive_lane
                    .has_message_for(part.address, part.length);
                self.plan.remote.push_or_join(part);
            }
        });
        scattered.map_err(Stop::Refused)?;
        if !reached || overlaps {
            return Err(if reached {
                Stop::Overlap
            } else {
                Stop::Declined
            });
        }
        self.plan.length += wanted.end - wanted.start;
        (self.progress, self.reserves_receive) = (wanted.end, wanted.end < length);
        if !self.reserves_receive {
            self.job.receive_lane.stage(&completion);
            self.count_receive(message.solicited);
        }
        Ok(!self.reserves_receive)
    }

    #[inline]
    fn count_receive(&mut self, solicited: bool) {
        self.mark.receives += 1;
        self.mark.solicited += u32::from(solicited);
    }

    /// The receive that the next message would use, with room for its CQE.
    #[inline]
    fn next_receive(&mut self) -> Result<(&'a Receive, &'a [U64]), Stop> {
        let receives = match &mut self.receives {
            Some(receives) => receives,
            none => none.insert(Receives::hold(self.job)?),
        };
        let (first, used) = (receives.held.index(), self.mark.receives);
        if used >= receives.posted {
            let producer = receives.queue.producer.get();
            receives.posted = ReceiveQueue::distance(first, producer).min(receives.ring.capacity());
            if used >= receives.posted {
                return Err(Stop::NoReceive);
            }
        }
        self.job.receive_lane.reserve().map_err(Stop::ReceiveCq)?;
        if used + AHEAD < receives.posted {
            prefetch(receives.ring.at(first + used + AHEAD).0);
        }
        if used != 0 {
            self.job.receive_lane.prefetch(AHEAD);
        }
        Ok(receives.ring.at(first + used))
    }

    /// Makes the copy. If it ends early, the turn is cut back to the requests that are whole.
    #[inline]
    fn copy(&mut self, stop: Stop) -> Stop {
        self.plan.local.close();
        self.plan.remote.close();
        self.executor.prepare(&self.plan);
        let Some(turn) = self.job.seat.turn.advance(self.job.turn, Phase::Copying) else {
            self.cut_back(Mark::default());
            return Stop::Busy;
        };
        self.job.turn = turn;
        let copied = self.executor.copy(&self.plan);
        if copied == self.plan.length {
            return stop;
        }
        let marks = self
            .job
            .scratch
            .marks
            .iter()
            .take(self.mark.requests as usize);
        let whole = marks
            .map(Mark::load)
            .take_while(|mark| mark.bytes <= copied)
            .last();
        self.cut_back(whole.unwrap_or_default());
        if self.job.seat.turn.get() == turn {
            Stop::Fault
        } else {
            Stop::Busy
        }
    }

    fn cut_back(&mut self, mark: Mark) {
        self.progress = if mark.requests == 0 {
            self.job.qp.send.progress.get()
        } else {
            0
        };
        (self.mark, self.plan.length, self.reserves_receive) = (mark, mark.bytes, false);
    }

    /// Consumes the receives, unless the turn was revoked.
    #[inline]
    fn commit(&mut self, receives: &Receives<'a>) -> bool {
        let job = &mut *self.job;
        job.receive_lane.take_tickets();
        job.seat.record(Commit {
            context: job.responder_context,
            receives: self.mark.receives,
            tail: job.receive_lane.tail,
            queue: job.responder.qp.receives.get(),
            consumer: receives.held,
            lane: job.receive_lane_offset,
        });
        job.seat.turn.advance(job.turn, Phase::Committed).is_some()
    }

    #[inline]
    fn carry_out(&mut self, mut stop: Stop) -> Outcome {
        // Before the copy, so that a completion precedes that of any reply to its request.
        if let Some(lane) = &mut self.job.send_lane {
            lane.take_tickets();
        }
        if self.plan.length != 0 {
            stop = self.copy(stop);
        } else if self.mark.receives == 0 && self.job.seat.turn.get() != self.job.turn {
            self.cut_back(Mark::default());
            stop = Stop::Busy;
        }
        let (queue, receives) = (&self.job.qp.send, self.receives.take());
        if let Some(receives) = &receives {
            // The receiver spins on this line. Asked for now, it comes by the time it is needed.
            prefetch_to_write(&self.job.receive_lane.lane.tail);
            if self.mark.receives != 0 && !self.commit(receives) {
                queue.copied.set(queue.copied.get().max(self.mark.requests));
                self.cut_back(Mark::default());
                stop = Stop::Busy;
            }
            let reserved = Consumer::RESERVED | self.job.qp.qp_num.get();
            let holder = if self.reserves_receive {
                reserved
            } else {
                Consumer::NOBODY
            };
            receives.release(self.mark.receives, holder);
        }

        // The entries are free before their completions show, since a program may post at once.
        let (job, mark) = (&mut *self.job, self.mark);
        if job.scope != Scope::Replica {
            queue.consume(mark.requests, mark.packets, self.progress);
        }
        if let Some(lane) = &mut job.send_lane {
            lane.publish(mark.sends);
        }
        job.receive_lane.publish(mark.receives);

        let mut outcome = Outcome {
            stop,
            requests: mark.requests,
            bytes: self.plan.length,
            cq_events: [None; 2],
            srq_event: None,
        };
        if let Some(lane) = job.send_lane.as_ref().filter(|_| mark.sends != 0) {
            outcome.cq_events[0] = lane.notify(false);
        }
        if let Some(receives) = receives.filter(|_| mark.receives != 0) {
            outcome.cq_events[1] = job.receive_lane.notify(mark.solicited != 0);
            outcome.srq_event = receives.queue.cross_limit();
            job.receive_lane.prefetch(0);
        }
        outcome
    }
}

impl<'a> Receives<'a> {
    #[inline]
    fn hold(job: &Job<'a>) -> Result<Self, Stop> {
        let arena = job.responder.arena;
        let queue: &ReceiveQueue = arena
            .get(job.responder.qp.receives.get())
            .ok_or(Stop::Declined)?;
        let found = queue.consumer.word.get();
        let resumed = found.holder() == Consumer::RESERVED | job.qp.qp_num.get();
        let held = Consumer::new(found.index(), job.holder, job.turn.number());
        if !(resumed || found.holder() == Consumer::NOBODY)
            || !queue.consumer.word.replace(found, held)
        {
            return Err(Stop::Busy);
        }
        // Only now, since a resize replaces the ring while it holds the queue.
        let Some(ring) = arena.ring::<Receive>(&queue.receives) else {
            queue.consumer.word.replace(held, found);
            return Err(Stop::Declined);
        };
        // A copy that has fallen behind the consumer looks like more than the ring holds.
        let known = ReceiveQueue::distance(held.index(), queue.consumer.known.get());
        let posted = if known > ring.capacity() { 0 } else { known };
        Ok(Self {
            queue,
            ring,
            held,
            posted,
            resumed,
        })
    }

    #[inline]
    fn release(&self, count: u32, holder: u32) {
        let consumer = &self.queue.consumer;
        consumer.known.set(self.held.index() + self.posted);
        consumer
            .word
            .replace(self.held, self.held.advanced(count, holder));
    }
}

impl ReceiveQueue {
    /// Called after consuming. Gives the SRQ's handle if that took it below its limit.
    #[inline]
    pub fn cross_limit(&self) -> Option<u32> {
        let limit = self.limit.get();
        (limit != 0 && self.posted() < limit && self.limit.replace(limit, 0))
            .then(|| self.handle.get())
    }
}
