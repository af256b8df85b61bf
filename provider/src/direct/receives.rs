//! The owner's side of a receive queue: a QP's own, or an SRQ.

use std::sync::{Arc, Mutex};

use super::arena::{Lease, Place};
use super::home::Home;
use super::shared::gate::MESSAGES;
use super::shared::held::{Cursor, Held, MOST_RECEIVES, MOST_SGES, NOBODY, Receive, SEIZED};
use super::shared::record::Record;
use super::wait;
use crate::abi::sys::{IBV_SRQ_LIMIT, IBV_SRQ_MAX_WR, ib_uverbs_modify_srq};
use crate::abi::verbs::Sge;
use crate::driver::ReceiveRing;
use crate::error::{Errno, Result};
use crate::kernel::Kernel;
use crate::ring::locked;
use crate::rxe::receive::{self, ReceiveQueue};

pub struct Receives(Mutex<State>);

struct State {
    kernel: receive::Receives,
    holding: Option<Holding>,
}

struct Holding {
    home: Arc<Home>,
    held: Held,
    lease: Lease,
    /// Senders write to this mapping, so it stays even if a resize replaces it.
    ring: ReceiveQueue,
    surrendered: bool,
    /// The QPs that receive through this queue.
    records: Vec<(u32, Record)>,
}

impl Receives {
    /// It gives its receives to the kernel, until told to hold them.
    pub fn new(kernel: receive::Receives) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            kernel,
            holding: None,
        })))
    }

    /// The kernel's ring must be empty, and no sender may be using what was held before.
    pub fn start_holding(&self, home: &Arc<Home>) -> Result<()> {
        let mut state = locked(&self.0);
        state.holding = None;
        let ring = state.kernel.queue()?.clone();
        require!(
            ring.capacity() < MOST_RECEIVES,
            EINVAL,
            "its receive queue is too deep"
        );
        let (slots, lease) = home
            .arena
            .lease(ring.capacity() + 1, ring.stride() as u32)?;
        let held = Held::new(slots, home.secret.within(lease.place.offset));
        held.start(ring.outgoing().0.get());
        state.holding = Some(Holding {
            home: home.clone(),
            held,
            lease,
            ring,
            surrendered: false,
            records: Vec::new(),
        });
        Ok(())
    }

    /// Adds a QP. Returns where its sender finds the held receives, and the kernel's ring.
    pub fn join(&self, qp_num: u32, record: &Record) -> Result<(Place, u64)> {
        let mut state = locked(&self.0);
        let holding = state
            .holding
            .as_mut()
            .ok_or_else(|| error!(EINVAL, "its SRQ is served by the kernel"))?;
        holding.records.try_reserve(1)?;
        holding.records.push((qp_num, record.clone()));
        Ok((holding.lease.place, holding.ring.address()))
    }

    /// Removes a QP whose gate is closed, and frees the cursor if its sender died holding it.
    pub fn leave(&self, qp_num: u32) {
        let mut state = locked(&self.0);
        if state
            .active()
            .is_some_and(|holding| holding.held.cursor().holder == qp_num)
        {
            state.give(false);
        }
        if let Some(holding) = &mut state.holding {
            holding.records.retain(|(number, _)| *number != qp_num);
        }
    }

    /// Gives the kernel what senders have asked for.
    pub fn serve(&self) {
        locked(&self.0).serve();
    }

    /// Gives the kernel every receive, now and from now on.
    pub fn surrender(&self) {
        locked(&self.0).give(true);
    }
}

impl State {
    #[inline]
    fn active(&self) -> Option<&Holding> {
        self.holding.as_ref().filter(|holding| !holding.surrendered)
    }

    #[inline]
    fn serve(&mut self) {
        // Twice: a sender that asked while we held the cursor has left the work to us. One that
        // asks later still sees the cursor free, or rings for the helper thread.
        for _ in 0..2 {
            if !self
                .active()
                .is_some_and(|holding| holding.held.is_due(holding.held.cursor()))
            {
                return;
            }
            self.give(false);
        }
    }

    /// Moves receives to the kernel: those that it is owed, or all for good.
    #[cold]
    fn give(&mut self, mut all: bool) {
        let Some(holding) = self.holding.as_mut().filter(|holding| !holding.surrendered) else {
            return;
        };
        let (held, mut cursor) = holding.take_cursor();
        let (mut receive, mut sges) = (Receive::default(), [Sge::default(); MOST_SGES]);
        for _ in 0..holding.held.count(cursor).min(holding.ring.capacity()) {
            if !all && holding.held.owed(cursor) == 0 {
                break;
            }
            let pushed = holding.held.read(cursor, &mut receive).and_then(|()| {
                let count = sges
                    .iter_mut()
                    .zip(receive.sges())
                    .map(|(to, sge)| *to = sge)
                    .count();
                self.kernel
                    .push(receive.wr_id(), &sges[..count], receive.length())
                    .ok()
            });
            // Garbage. Save what is left.
            all |= pushed.is_none();
            cursor = cursor.after_giving();
        }
        holding.surrendered = all;
        if all {
            holding.held.surrender(cursor)
        } else {
            holding.held.release(held, cursor)
        }
    }
}

impl Holding {
    /// Takes the cursor, if need be from a sender that is stopped or dead. Returns it as it is
    /// held, and as it should be given what that sender had done.
    fn take_cursor(&self) -> (Cursor, Cursor) {
        wait::until(wait::MOMENT, || self.held.cursor().holder == NOBODY);
        let cursor = self.held.seize();
        let Some((_, record)) = self
            .records
            .iter()
            .find(|(number, _)| number | SEIZED == cursor.holder)
        else {
            return (cursor, cursor);
        };
        self.home.await_turn(record);
        let last = record.read(
            self.home.secret,
            record.gate().delivered().wrapping_sub(1) % MESSAGES,
        );
        let moved = if last.is_some_and(|message| message.receive == self.held.oldest(cursor)) {
            cursor.after_taking()
        } else if self.ring.outgoing().0.get() != self.ring.wrap(cursor.given) {
            cursor.after_giving()
        } else {
            cursor
        };
        (cursor, moved)
    }

    /// May count twice, never not at all, a receive that a sender is moving.
    #[inline]
    fn seems_full(&self) -> bool {
        let held = self.held.count(self.held.cursor());
        let (producer, consumer) = self.ring.outgoing();
        held + self.ring.distance(consumer.get(), producer.get()) >= self.ring.capacity()
    }
}

impl ReceiveRing for Arc<Receives> {
    #[inline]
    fn push(&mut self, wr_id: u64, sges: &[Sge], length: u32) -> Result<bool> {
        let mut state = locked(&self.0);
        match state.active() {
            // Messages for a child's buffers would be copied into its parent.
            Some(holding) if !holding.home.is_ours() => state.give(true),
            Some(holding) if holding.seems_full() => state.give(false),
            _ => {}
        }
        let Some(holding) = state.active() else {
            state.kernel.recover()?;
            return state.kernel.push(wr_id, sges, length);
        };
        if holding.seems_full() {
            return Err(Errno::ENOMEM.into());
        }
        holding.held.post(wr_id, sges, length);
        state.serve();
        // A QP that fails surrenders its receives and has them flushed, so none is stranded.
        Ok(false)
    }

    fn modify_srq(&mut self, kernel: Kernel, change: ib_uverbs_modify_srq) -> Result<u32> {
        let mut state = locked(&self.0);
        let arms = change.attr_mask & IBV_SRQ_LIMIT != 0 && change.srq_limit != 0;
        if state.active().is_some() && (arms || change.attr_mask & IBV_SRQ_MAX_WR != 0) {
            info!(
                "SRQ {}: sends to it take the kernel path: it has a limit or a new size",
                change.srq_handle
            );
            state.give(true);
        }
        state.kernel.modify_srq(kernel, change)
    }
}
