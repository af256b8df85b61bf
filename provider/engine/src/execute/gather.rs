//! The first half of a turn: checks requests, plans their copy, and stages their completions.

use ferroce_abi::sys::*;
use ferroce_abi::verbs::WR_ATOMIC_WRITE;

use super::receives::Receives;
use super::{Batch, End, Executor, Scope, Stop};
use crate::arena::{U64, address_of, prefetch, write_bytes};
use crate::cq;
use crate::plan::{Direction, NO_REGION, Piece};
use crate::qp::{Receive, ReceiveQueue};
use crate::requester::{HEADER_LENGTH, Request};
use crate::turn_slot::BATCH;

/// How many entries ahead a turn asks for the cache lines that the receiver has.
const AHEAD: u32 = 8;

impl<'a, E: Executor> Batch<'a, '_, E> {
    #[inline]
    pub(super) fn gather(&mut self) -> Stop {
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
        if let Some(subring) = self.job.send_subring.as_mut().filter(|_| request.signaled) {
            subring.reserve().map_err(Stop::SendCq)?;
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
            if let Some(subring) = self.job.send_subring.as_mut().filter(|_| request.signaled) {
                subring.stage(&request.completion(IBV_WC_SUCCESS));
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
                .receive_subring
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
            self.job.receive_subring.stage(&completion);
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

        if E::SENDS_INLINE && (1..=cq::MAX_INLINE - HEADER_LENGTH + shift).contains(&length) {
            let mut only = None;
            let scattered = (self.job.responder).scatter(receive, pd, length, |span, start| {
                only = (start == 0).then_some(span);
            });
            scattered.map_err(|nak| unless_failed(Stop::Refused(nak)))?;
            if let Some(span) = only {
                let (_, data) = self.job.receive_subring.next();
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
                (span.key).note_message_in(self.job.receive_subring.subring.cq_handle.get());
                (self.job.receive_subring).stage_inline(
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
                    .receive_subring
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
            self.job.receive_subring.stage(&completion);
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
        self.job
            .receive_subring
            .reserve()
            .map_err(Stop::ReceiveCq)?;
        if used + AHEAD < receives.posted {
            prefetch(receives.ring.at(first + used + AHEAD).0);
        }
        if used != 0 {
            self.job.receive_subring.prefetch(AHEAD);
        }
        Ok(receives.ring.at(first + used))
    }
}
