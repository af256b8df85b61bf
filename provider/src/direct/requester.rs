//! Executes a QP's requests in its own process, and hands the device those that cannot be.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use ferroce_engine::cq::{Full, Producer};
use ferroce_engine::execute::{self, Job, Outcome, Scope, Stop};
use ferroce_engine::methods::{RING_CQ, RING_LATER, RING_NOW, RING_SRQ};
use ferroce_engine::qp::{MULTICAST_QP, Qp};
use ferroce_engine::requester::Request;
use ferroce_engine::responder::Responder;
use ferroce_engine::sync::Attention;
use ferroce_engine::turn_slot::{self, TURN_SLOTS};
use ferroce_engine::{Record, atomics};
use triomphe::Arc;

use super::context::DirectContext;
use super::copier::Copier;
use super::routes::{Route, Routes};
use super::stream;
use crate::abi::sys::{IBV_QPS_RTS, IBV_QPT_UD};
use crate::ring::{Lock, Sharing};

/// The most bytes that one post or poll copies, which takes well under a millisecond.
pub const BUDGET: u32 = 2 << 20;
/// The most turns, for the same reason.
const TURNS: u32 = 64;
/// A route that keeps failing is asked for again this often, since policy and peers change.
const DECLINES_PER_ROUTE: u32 = 16;

pub struct Requester {
    pub context: Arc<DirectContext>,
    pub qp: Record<Qp>,
    /// Fixed at creation, and so not read from shared memory.
    pub qp_num: u32,
    turn_slot: usize,
    /// How many runs in a row left their first request to the device.
    declines: AtomicU32,
    last_run: AtomicU64,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    routes: Routes,
    /// The record may be another QP's by now. Only a post shows that it is not.
    destroying: bool,
}

/// Why requests are executed now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// The program posted them, and may do nothing but wait.
    Post,
    /// It posted them as part of a stream.
    Stream,
    /// It polls, and they were put off.
    Poll,
    /// It is about to sleep, and they were put off.
    Sleep,
}

/// Who is to execute the requests that a run has left.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rest {
    Nobody,
    /// A later post or poll, or failing that the device at its next tick.
    Poster,
    Device,
}

impl Requester {
    pub fn new(context: Arc<DirectContext>, qp: Record<Qp>, qp_num: u32) -> Self {
        Self {
            context,
            turn_slot: qp.turn_slot.get() as usize % TURN_SLOTS,
            qp,
            qp_num,
            declines: 0.into(),
            last_run: 0.into(),
            state: Lock::new(State::default(), Sharing::ANY_THREAD),
        }
    }

    pub fn declines(&self) -> u32 {
        self.declines.load(Relaxed)
    }

    /// When the last run ended.
    pub fn last_run(&self) -> u64 {
        self.last_run.load(Relaxed)
    }

    /// Makes sure that the device will look at the send queue, now or at its next tick.
    #[inline]
    pub fn ask_for(&self, attention: Attention) {
        if self.qp.send.attention.raise(attention) {
            let kind = if attention == Attention::Now {
                RING_NOW
            } else {
                RING_LATER
            };
            self.context.kernel.ring_direct_doorbell(kind, self.qp_num);
        }
    }

    pub fn hand_over(&self) {
        self.qp.send.hand_over();
        self.ask_for(Attention::Now);
    }

    /// Executes what it can. True if requests are left for a later call.
    #[inline]
    pub fn run(&self, space: u32, occasion: Occasion) -> bool {
        let is_post = matches!(occasion, Occasion::Post | Occasion::Stream);
        let Some(mut state) = self.state.try_lock() else {
            if is_post {
                self.ask_for(Attention::Later);
            }
            return true;
        };
        if state.destroying && !is_post {
            return false;
        }
        state.destroying = false;
        let rest = self.take_turns(&mut state.routes, space, occasion);
        self.last_run.store(stream::now(), Relaxed);
        match rest {
            Rest::Nobody => false,
            Rest::Poster if occasion != Occasion::Sleep => {
                self.ask_for(Attention::Later);
                true
            }
            Rest::Poster | Rest::Device => {
                self.hand_over();
                false
            }
        }
    }

    /// Afterwards no poll touches the QP's record.
    pub fn before_destroy(&self) {
        let mut state = self.state.lock();
        state.routes.clear();
        state.destroying = true;
    }

    #[inline]
    fn take_turns(&self, routes: &mut Routes, space: u32, occasion: Occasion) -> Rest {
        let (qp, mut budget) = (&*self.qp, BUDGET);
        for _ in 0..TURNS {
            if qp.send.waiting() == 0 {
                return Rest::Nobody;
            } else if qp.send.is_handed_over() {
                return if qp.send.is_all_handed_over() {
                    Rest::Nobody
                } else {
                    Rest::Poster
                };
            }
            let remote_qp = match qp.qp_type.get() {
                IBV_QPT_UD => {
                    Request::oldest(&self.context.arena, qp).map_or(0, |it| it.remote_qp())
                }
                _ => 0,
            };
            let routable = qp.state.get() == IBV_QPS_RTS && remote_qp != MULTICAST_QP;
            let Some(place) = routable
                .then(|| routes.find(&self.context, self.qp_num, remote_qp))
                .flatten()
            else {
                return self.decline();
            };
            let Some(route) = place else {
                return self.decline();
            };
            let Some(outcome) = self.take_turn(route, space, budget, occasion) else {
                *place = None;
                continue;
            };
            if outcome.requests != 0 {
                self.declines.store(0, Relaxed);
            }
            budget = budget.saturating_sub(outcome.bytes);
            match outcome.stop {
                Stop::Empty | Stop::Atomic | Stop::SendCq(Full::Subring) => {}
                Stop::More if budget >= BUDGET / 8 => {}
                Stop::Busy if occasion == Occasion::Post => std::hint::spin_loop(),
                Stop::More | Stop::Busy | Stop::NoReceive | Stop::ReceiveCq(Full::Subring) => {
                    return Rest::Poster;
                }
                _ => {
                    if (self.declines() + 1).is_multiple_of(DECLINES_PER_ROUTE) {
                        *place = None;
                    }
                    return self.decline();
                }
            }
        }
        // A program that only waits is better served by the device than by its tick.
        if occasion == Occasion::Post {
            Rest::Device
        } else {
            Rest::Poster
        }
    }

    fn decline(&self) -> Rest {
        self.declines
            .store(self.declines().wrapping_add(1) % (1 << 30), Relaxed);
        Rest::Device
    }

    /// None if the route has ended.
    #[inline]
    fn take_turn(
        &self,
        route: &mut Route,
        space: u32,
        budget: u32,
        occasion: Occasion,
    ) -> Option<Outcome> {
        let (context, qp) = (&*self.context, &*self.qp);
        let (turn_slots, holder) = (
            context.arena.turn_slots(),
            turn_slot::holder(context.id, self.turn_slot as u32),
        );
        let (turn_slot, scratch) = (
            turn_slots.slots.get(self.turn_slot)?,
            turn_slots.scratch.get(self.turn_slot)?,
        );
        let Some(turn) = turn_slot.begin(space) else {
            return Some(Outcome::BUSY);
        };
        if qp.send.executor.acquire(holder).is_err() {
            turn_slot.turn.end(turn);
            return Some(Outcome::BUSY);
        }
        let peer = &**route.responder.arena();
        let subrings = route.is_current(qp).then(|| {
            Producer::new(&context.arena, &route.send_subring)
                .zip(Producer::new(peer, &route.receive_subring))
        });
        let outcome = subrings.flatten().map(|(send_subring, receive_subring)| {
            let mut job = Job {
                vitals: &context.vitals,
                turn_slot,
                scratch,
                turn,
                holder,
                arena: &context.arena,
                qp,
                send_subring: Some(send_subring),
                responder: Responder {
                    arena: peer,
                    qp: &route.responder,
                },
                responder_context: route.granted.responder_context,
                receive_subring,
                receive_subring_offset: route.granted.receive_subring,
                budget,
                scope: Scope::Batch,
            };
            let streaming = occasion != Occasion::Post;
            let mut copier = Copier {
                route: &mut route.granted,
                turn_slot,
                scratch,
                space,
                streaming,
                suits_device: false,
            };
            let mut outcome = execute::execute(&mut job, &mut copier);
            if (outcome.stop, outcome.requests) == (Stop::Atomic, 0) {
                outcome = atomics::execute(&mut job, &mut copier);
            }
            if outcome.stop == Stop::SendCq(Full::Subring) {
                route.send_subring.producer.outgrown.set(1);
            }
            outcome
        });
        qp.send.executor.release();
        turn_slot.turn.end(turn);
        outcome.inspect(|outcome| self.raise_events(outcome))
    }

    #[inline]
    fn raise_events(&self, outcome: &Outcome) {
        let [sent, received] = outcome.cq_events;
        // The receiver's first: it may be asleep.
        for (kind, handle) in [
            (RING_CQ, received),
            (RING_CQ, sent),
            (RING_SRQ, outcome.srq_event),
        ] {
            if let Some(handle) = handle {
                self.context.kernel.ring_direct_doorbell(kind, handle);
            }
        }
    }
}
