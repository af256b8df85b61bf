//! A sender's hold on its peer: finding it, and copying into and out of its process.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::arena::PeerArena;
use super::lane::{Contact, Lane};
use super::os::{self, Direction, Span};
use super::shared::board::Board;
use super::shared::front::{Front, Guard};
use super::shared::held::{Held, MOST_SGES, Receive};
use super::shared::keys::{Keys, Known};
use super::shared::record::{Description, Record};
use super::shared::seal::Secret;
use crate::error::{Errno, Error, Result};

/// Why a step was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It may be gone in a moment: no receive, no room in the inbox, another sender at work.
    Busy,
    /// The peer moved its guard during the turn.
    Revoked,
    /// The copy would land before payloads that are still in the inbox.
    Overtaking,
    /// The request is not certain to succeed.
    Uncertain,
    /// The peer's memory can no longer be reached.
    Forbidden,
}

pub type Step<T = ()> = std::result::Result<T, Obstacle>;

pub struct Link {
    pub peer: Contact,
    pub description: Description,
    pub secret: Secret,
    pub keys: Keys,
    pub held: Held,
    pub board: Board,
    /// Room to work in, so that no post has to set it up.
    pub receive: Receive,
    pub here: Spans,
    pub there: Spans,
    pub known_here: Known,
    pub known_there: Known,
    /// The guard that `there` starts with.
    guard: Option<Guard>,
}

/// One side of a copy. The first span is for the guard, and the last may be split in two.
pub struct Spans {
    list: [Span; MOST_SGES + 2],
    count: usize,
}

impl Spans {
    fn new() -> Self {
        Self {
            list: [Span::default(); _],
            count: 1,
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.count = 1;
    }

    #[inline]
    pub fn push(&mut self, span: Span) -> Step {
        *self.list.get_mut(self.count).ok_or(Obstacle::Uncertain)? = span;
        self.count += 1;
        Ok(())
    }

    #[inline]
    pub fn data(&self) -> &[Span] {
        &self.list[1..self.count]
    }

    /// Makes the last `length` bytes a span of their own.
    #[inline]
    pub fn split_end(&mut self, length: u64) -> Step {
        match self.data().last() {
            Some(&last) if last.length > length => {
                self.list[self.count - 1].length -= length;
                self.push(last.part(last.length - length, length))
            }
            _ => Ok(()),
        }
    }
}

/// Finds the peer's record and makes it the lane's contact.
pub fn contact(lane: &Lane, peer: u32) -> Result<(PeerArena, u64)> {
    let at = lane.qp.home.registry.find(peer)?;
    let arena = PeerArena::open(at.thread, at.descriptor)?;
    let (front, record) = (
        Front(arena.map(Front::PLACE)?),
        Record::new(arena.map(Record::place(at.record, 1))?, at.record),
    );
    let contact = Contact {
        thread: at.thread,
        front,
        record,
    };
    require!(
        contact.is_open(),
        ENOENT,
        "the peer has failed, or has left the direct path"
    );
    let _ = lane.peer.set(contact);
    Ok((arena, at.record))
}

impl Link {
    /// Becomes the sender of the lane's contact, if this process may reach its memory.
    pub fn new(lane: &Lane, peer: u32, arena: &PeerArena, record: u64) -> Result<Box<Self>> {
        let garbage = || error!(EPROTO, "the peer's state does not check out");
        let contact = lane.peer.get().ok_or_else(garbage)?;
        let secret = read_secret(contact)?;
        require!(
            contact.front.identity(secret) == Some(lane.qp.home.identity),
            EXDEV,
            "the peer is on another device or in another pid namespace"
        );
        let description = contact
            .record
            .description(secret)
            .filter(|it| it.qp_num == peer)
            .ok_or_else(garbage)?;
        let record = Record::new(arena.map(Record::place(record, description.inbox))?, record);
        let link = Box::new(Self {
            peer: Contact {
                thread: contact.thread,
                front: contact.front.clone(),
                record,
            },
            description,
            secret,
            keys: contact.front.keys(secret),
            held: Held::new(
                arena.map(description.receives)?,
                secret.within(description.receives.offset),
            ),
            board: Board(arena.map(Board::place(description.board))?),
            receive: Receive::default(),
            here: Spans::new(),
            there: Spans::new(),
            known_here: Known::default(),
            known_there: Known::default(),
            guard: None,
        });
        let claimed = contact
            .record
            .sender()
            .compare_exchange(0, lane.qp.qp_num, SeqCst, SeqCst);
        require!(
            claimed.is_ok(),
            EBUSY,
            "the peer has been connected before, and was not reset"
        );
        Ok(link)
    }

    /// Copies all of `here` to or from `there`, which are equally long. `guard` must have been
    /// read before the turn began, so that revoking the turn leaves it stale.
    #[inline]
    pub fn copy(&mut self, guard: Guard, direction: Direction) -> Step {
        let Self {
            here, there, peer, ..
        } = self;
        let byte = AtomicU8::new(0);
        here.list[0] = Span::of(&byte);
        if self.guard != Some(guard) {
            there.list[0] = guard.byte(self.secret).ok_or(Obstacle::Revoked)?;
            self.guard = Some(guard);
        }
        let (here, there) = (&here.list[..here.count], &there.list[..there.count]);
        match os::copy_across(peer.thread, direction, here, there) {
            Ok(copied) if copied == there.iter().map(|span| span.length).sum() => Ok(()),
            Err(Errno::EFAULT) if peer.front.guard() != guard => Err(Obstacle::Revoked),
            // Memory that is registered but no longer mapped, or a peer that has just ended.
            Ok(_) | Err(Errno::EFAULT | Errno::ESRCH | Errno::ENOMEM) => Err(Obstacle::Uncertain),
            Err(_) => Err(Obstacle::Forbidden),
        }
    }
}

/// Also proves that this process may read and write the peer's memory.
fn read_secret(peer: &Contact) -> Result<Secret> {
    let (secret, byte) = (<[AtomicU64; 2]>::default(), AtomicU8::new(0));
    let guard = peer.front.guard();
    os::copy_across(
        peer.thread,
        Direction::FromPeer,
        &[Span::of(&secret)],
        &[guard.secret()],
    )
    .map_err(forbidden)?;
    let secret = Secret(secret.map(AtomicU64::into_inner));
    let target = guard
        .byte(secret)
        .ok_or_else(|| error!(EPROTO, "the peer's guard does not check out"))?;
    os::copy_across(
        peer.thread,
        Direction::ToPeer,
        &[Span::of(&byte)],
        &[target],
    )
    .map_err(forbidden)?;
    Ok(secret)
}

fn forbidden(errno: Errno) -> Error {
    Error::new(errno, || {
        let scope =
            std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        match (errno, scope.trim()) {
            (Errno::EPERM, "1") => "Yama's ptrace_scope is 1, which forbids cross-memory copies; \
                 FERROCE_DIRECT_PTRACE=1 in the peer allows them"
                .into(),
            (Errno::EPERM, scope @ ("2" | "3")) => {
                format!("Yama's ptrace_scope is {scope}, which forbids cross-memory copies")
            }
            (Errno::EPERM | Errno::ENOSYS | Errno::EACCES, _) => {
                "seccomp or ptrace policy forbids cross-memory copies".into()
            }
            _ => format!("cannot reach the peer's memory: {errno}"),
        }
    })
}
