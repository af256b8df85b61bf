//! A turn: takes the oldest requests of one QP, checks each at both ends, makes one copy for them
//! all, and completes them. It only ever succeeds. At anything else it stops, and says why.

mod carry_out;
mod gather;
mod receives;

use self::receives::Receives;
use crate::arena::{Arena, U32, U64};
use crate::cq::{Full, Producer};
use crate::key::Span;
use crate::plan::{Direction, List, Piece, Plan};
use crate::qp::Qp;
use crate::responder::{Nak, Responder};
use crate::sync::Turn;
use crate::turn_slot::{Scratch, TurnSlot};
use crate::vitals::Vitals;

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
    /// Whether a short message travels in its CQE.
    const SENDS_INLINE: bool;

    /// Whether this executor is to make a copy that has these bytes at one end.
    fn reaches(&mut self, end: End, span: &Span<'_>) -> bool;
    /// Reads a piece of the requester's memory to byte `at` of `to`. False if it does not reach it.
    fn read_inline(&mut self, piece: Piece, span: Option<Span<'_>>, to: &[U64], at: usize) -> bool;
    /// Called before the turn enters [`crate::sync::Phase::Copying`].
    fn prepare(&mut self, plan: &Plan<'_>);
    /// Returns how many bytes it copied.
    fn copy(&mut self, plan: &Plan<'_>) -> u32;
}

/// What a turn works on. The caller has begun `turn`, holds the send queue, and has seen since
/// then that the two QPs are connected and ready.
pub struct Job<'a> {
    pub vitals: &'a Vitals,
    pub turn_slot: &'a TurnSlot,
    pub scratch: &'a Scratch,
    pub turn: Turn,
    pub holder: u32,
    pub arena: &'a Arena,
    pub qp: &'a Qp,
    /// None drops the requester's completions.
    pub send_subring: Option<Producer<'a>>,
    pub responder: Responder<'a>,
    pub responder_context: u32,
    pub receive_subring: Producer<'a>,
    pub receive_subring_offset: u64,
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
    job.receive_subring.prefetch(0);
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
