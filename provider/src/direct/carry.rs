//! The sender's steps. Each takes one turn at the peer's gate, and never waits during it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::link::{Link, Obstacle, Step};
use super::os::{self, Direction, Span};
use super::shared::front::{Guard, LOOK_AT_CQS};
use super::shared::gate::{MAY_READ, MAY_WRITE, OPEN, RECEIVING, Turn};
use super::shared::held::{Cursor, MOST_SGES, NOBODY};
use super::shared::record::{self, MOST_CARRIED, Message, Placer, Record};
use super::staged::Staged;
use super::wait;
use crate::abi::rxe::queue::{DATA, PRODUCER};
use crate::abi::sys::*;
use crate::abi::verbs::Sge;

/// A sender's means, and its peer's record, borrowed apart.
pub struct Steps<'a> {
    pub link: &'a mut Link,
    pub record: &'a Record,
}

impl<'a> Steps<'a> {
    #[inline]
    fn enter(&self, flags: u64) -> Step<(Guard, Turn<'a>)> {
        let (guard, gate) = (self.link.peer.front.guard(), self.record.gate());
        Ok((guard, gate.enter(OPEN | flags).ok_or(Obstacle::Uncertain)?))
    }

    /// A write or a read, of the memory in `link.here`.
    #[inline]
    pub fn access(&mut self, request: &Staged) -> Step {
        let right = if request.opcode == IBV_WR_RDMA_READ {
            MAY_READ
        } else {
            MAY_WRITE
        };
        let (guard, _turn) = self.enter(RECEIVING | right)?;
        self.copy_remote(guard, request)
    }

    #[inline]
    fn copy_remote(&mut self, guard: Guard, request: &Staged) -> Step {
        // The kernel does not look at the key either.
        if request.length == 0 {
            return Ok(());
        }
        let link = &mut *self.link;
        let (right, direction) = match request.opcode {
            IBV_WR_RDMA_READ => (IBV_ACCESS_REMOTE_READ, Direction::FromPeer),
            _ => (IBV_ACCESS_REMOTE_WRITE, Direction::ToPeer),
        };
        let target = link
            .keys
            .resolve(
                &mut link.known_there,
                link.description.pd,
                right,
                request.remote(),
            )
            .ok_or(Obstacle::Uncertain)?;
        link.there.clear();
        link.there.push(target)?;
        if direction == Direction::ToPeer {
            // One copy may store its bytes in any order, so the last word gets a copy of its own.
            // On x86 a later copy's stores come later. Elsewhere it takes the barriers that come
            // with pinning a page anew.
            let last_word = target.start.wrapping_add(target.length - 1) % 8 + 1;
            link.here.split_end(last_word)?;
            if cfg!(not(target_arch = "x86_64")) {
                link.there.split_end(last_word)?;
            }
        }
        link.copy(guard, direction)
    }

    /// Whether a message could be delivered now.
    #[inline]
    fn free_cursor(&self) -> Step<Cursor> {
        let (held, cursor) = (&self.link.held, self.link.held.cursor());
        if cursor.is_surrendered() {
            return Err(Obstacle::Uncertain);
        }
        let free = cursor.holder == NOBODY && held.count(cursor) != 0 && held.owed(cursor) == 0;
        (free && self.record.has_room_for(self.record.gate().delivered()))
            .then_some(cursor)
            .ok_or(Obstacle::Busy)
    }

    /// A request that uses a receive. `written` keeps a write from landing twice if its turn is
    /// revoked after the copy. `has_carried` forbids a copy. Returns whether the inbox carries the
    /// payload.
    #[inline]
    pub fn deliver(
        &mut self,
        request: &Staged,
        written: &mut bool,
        has_carried: bool,
    ) -> Step<bool> {
        let cursor = self.free_cursor()?;
        let is_write = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        let (guard, turn) = self.enter(RECEIVING | if is_write { MAY_WRITE } else { 0 })?;
        let qp_num = self.link.description.qp_num;
        let held = self.link.held.hold(cursor, qp_num).ok_or(Obstacle::Busy)?;
        let number = turn.message();
        let filled = self
            .link
            .held
            .read(held, &mut self.link.receive)
            .ok_or(Obstacle::Uncertain)
            .and_then(|()| {
                if !is_write {
                    return self.fill_receive((!has_carried).then_some(guard), request, number);
                }
                if !*written {
                    self.copy_remote(guard, request)?;
                    *written = true;
                }
                Ok(None)
            });
        let link = &*self.link;
        let delivered = filled.and_then(|target| {
            let message = Message {
                wr_id: link.receive.wr_id(),
                receive: link.receive.number,
                ticket: link.board.draw_ticket(),
                kernel_messages: self.record.kernel_messages().load(Relaxed),
                opcode: request.opcode as u8,
                solicited: request.flags & IBV_SEND_SOLICITED != 0,
                immediate: if request.opcode == IBV_WR_SEND {
                    0
                } else {
                    request.immediate
                },
                length: request.length,
                target,
            };
            self.record.write(link.secret, number, &message);
            turn.deliver().then_some(message).ok_or(Obstacle::Revoked)
        });
        link.held.release(
            held,
            if delivered.is_ok() {
                held.after_taking()
            } else {
                held
            },
        );
        let message = delivered?;
        let armed = link.board.announce(qp_num, message.solicited);
        if link.board.lacks_room_for(message.ticket) {
            self.await_verdict(number)?;
        } else if armed {
            link.peer.front.ring(LOOK_AT_CQS);
        }
        Ok(message.target.is_some())
    }

    /// A message that overflows the peer's CQ fails its QP, and is never acknowledged. The kernel
    /// then gives the sender the same error as for any peer in ERR.
    #[cold]
    fn await_verdict(&self, number: u32) -> Step {
        let Self { link, record } = self;
        link.peer.front.ring(LOOK_AT_CQS);
        let is_gathered = || record.gathered().load(SeqCst) == record::next(number);
        wait::until(wait::WHILE, || is_gathered() || !link.peer.is_open());
        // The gate closes once the kernel's QP has failed, and so cannot take the message again.
        let is_lost = record.overflowed().load(SeqCst) != 0
            && wait::until(wait::LONG, || !link.peer.is_open());
        (!is_lost).then_some(()).ok_or(Obstacle::Uncertain)
    }

    /// Returns the payload's target if the inbox carries it.
    #[inline]
    fn fill_receive(
        &mut self,
        guard: Option<Guard>,
        request: &Staged,
        number: u32,
    ) -> Step<Option<(u64, u32)>> {
        let link = &mut *self.link;
        let (mut left, mut last) = (request.length, Sge::default());
        link.there.clear();
        for sge in link.receive.sges().filter(|sge| sge.length != 0) {
            if left == 0 {
                break;
            }
            last = Sge {
                length: sge.length.min(left),
                ..sge
            };
            let target = link.keys.resolve(
                &mut link.known_there,
                link.description.pd,
                IBV_ACCESS_LOCAL_WRITE,
                last,
            );
            link.there.push(target.ok_or(Obstacle::Uncertain)?)?;
            left -= last.length;
        }
        match (left, link.there.data().len()) {
            (1.., _) => Err(Obstacle::Uncertain),
            (_, 0) => Ok(None),
            (_, 1) if request.length <= MOST_CARRIED => {
                let mut room = self.record.payload(number);
                for &source in link.here.data() {
                    os::copy_here(room, source);
                    room = room.part(source.length, u64::MAX);
                }
                Ok(Some((last.addr, last.lkey)))
            }
            _ => link
                .copy(guard.ok_or(Obstacle::Overtaking)?, Direction::ToPeer)
                .map(|()| None),
        }
    }

    /// Whether every payload that was delivered is in its receive.
    #[inline]
    pub fn is_placed(&self) -> bool {
        record::distance(
            self.record.placing().first(),
            self.record.gate().delivered(),
        ) == 0
    }

    /// Moves some of the payloads that the inbox carries to their receives. It uses `link.here`.
    pub fn place_some(&mut self) -> Step {
        let (guard, turn) = self.enter(0)?;
        let (record, link) = (self.record, &mut *self.link);
        let first = record
            .placing()
            .begin(Placer::Sender)
            .ok_or(Obstacle::Busy)?;
        let mut number = first;
        link.here.clear();
        link.there.clear();
        let mut list_next = || {
            let message = record
                .read(link.secret, number)
                .ok_or(Obstacle::Uncertain)?;
            if let Some(target) = message.carried() {
                let target = link.keys.resolve_accepted(
                    &mut link.known_there,
                    link.description.pd,
                    IBV_ACCESS_LOCAL_WRITE,
                    target,
                );
                let target = target.ok_or(Obstacle::Uncertain)?;
                link.there.push(target)?;
                link.here
                    .push(record.payload(number).part(0, target.length))?;
            }
            number = record::next(number);
            Ok(())
        };
        let count = (record::distance(first, turn.message()) as usize).min(MOST_SGES);
        let placed =
            (0..count)
                .try_for_each(|_| list_next())
                .and_then(|()| match link.there.data() {
                    [] => Ok(()),
                    _ => link.copy(guard, Direction::ToPeer),
                });
        record.placing().end(
            Placer::Sender,
            first,
            if placed.is_ok() { number } else { first },
        );
        placed
    }

    /// Says that `count` messages are about to go through the kernel.
    pub fn ask(&mut self, count: u32) -> Step {
        let _turn = self.enter(0)?;
        self.record.kernel_messages().fetch_add(count, SeqCst);
        self.link.held.ask(count);
        Ok(())
    }

    /// Writes the oldest held receive into the kernel's ring in the peer's process, as the peer
    /// would have. So the peer need not be running.
    pub fn give_one(&mut self) -> Step {
        let (guard, _turn) = self.enter(0)?;
        let link = &mut *self.link;
        let cursor = Some(link.held.cursor())
            .filter(|&cursor| cursor.holder == NOBODY && link.held.is_due(cursor));
        let held = cursor
            .and_then(|cursor| link.held.hold(cursor, link.description.qp_num))
            .ok_or(Obstacle::Busy)?;
        let (offset, producer) = link.held.kernel_slot(held.given);
        let (producer, ring) = (AtomicU32::new(producer), link.description.kernel_ring);
        let given = link
            .held
            .read(held, &mut link.receive)
            .ok_or(Obstacle::Forbidden)
            .and_then(|()| {
                link.here.clear();
                link.there.clear();
                for (source, offset) in [
                    (Span::of(link.receive.entry()), DATA as u64 + offset),
                    (Span::of(&producer), PRODUCER as u64),
                ] {
                    link.here.push(source)?;
                    link.there.push(Span {
                        start: ring.wrapping_add(offset),
                        ..source
                    })?;
                }
                link.copy(guard, Direction::ToPeer)
            });
        link.held.release(
            held,
            if given.is_ok() {
                held.after_giving()
            } else {
                held
            },
        );
        given
    }
}
