//! The owner's side of a QP's record, from its creation or reset until it fails or is reset.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use super::arena::Lease;
use super::cq::Cq;
use super::home::Home;
use super::os;
use super::receives::Receives;
use super::registry::Whereabouts;
use super::shared::front::{Front, LOOK_AT_QPS};
use super::shared::gate::{MESSAGES, OPEN, RECEIVING};
use super::shared::keys::Known;
use super::shared::record::{self, Description, Message, Placer, REFUSED, Record};
use super::wait;
use crate::abi::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_QPS_ERR};
use crate::driver::QpWatch;
use crate::error::Result;
use crate::rxe::send::SendQueue;
use crate::rxe::watch::Watch;

/// What stays the same about a QP from one connection to the next.
pub struct Facts {
    pub home: Arc<Home>,
    pub qp_num: u32,
    pub handle: u32,
    pub pd: u32,
    pub signal_all: bool,
    pub inbox: u32,
    pub receives: Arc<Receives>,
    pub has_srq: bool,
    pub sends: SendQueue,
    pub watch: Arc<Watch>,
}

/// As much of the peer as can be used without its secret.
pub struct Contact {
    pub thread: u32,
    pub front: Front,
    pub record: Record,
}

impl Contact {
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.front.helper().load(Relaxed) == self.thread
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_alive() && self.record.gate().allows(OPEN)
    }
}

pub struct Lane {
    pub qp: Arc<Facts>,
    pub record: Record,
    /// Set at RTR, if the peer has a record.
    pub peer: OnceLock<Contact>,
    /// The successful completions that the kernel has given to this connection's CQs.
    pub kernel_sent: AtomicU32,
    pub kernel_received: AtomicU32,
    /// The next message to gather. Like the two above, it changes under a CQ's lock.
    gathered: AtomicU32,
    ended: AtomicBool,
    spoiled: AtomicBool,
    _lease: Lease,
}

impl Lane {
    /// Publishes a QP that is in RESET.
    pub fn new(qp: &Arc<Facts>, recv_cq: &Arc<Cq>) -> Result<Arc<Self>> {
        let Facts {
            ref home,
            qp_num,
            pd,
            inbox,
            ref receives,
            ..
        } = **qp;
        // Peers could not open our state, and so could not say that they will use the kernel.
        require!(
            nix::sys::prctl::get_dumpable()?,
            EPERM,
            "the process is not dumpable, as after a change of user"
        );
        let board = recv_cq.board(home)?;
        if !qp.has_srq {
            receives.start_holding(home)?;
        }
        let (slots, lease) = home.arena.lease(inbox, record::MESSAGE as u32)?;
        let record = Record::new(slots, lease.place.offset);
        let (place, kernel_ring) = receives.join(qp_num, &record)?;
        record.describe(
            home.secret,
            &Description {
                qp_num,
                pd,
                inbox,
                board,
                receives: place,
                kernel_ring,
            },
        );
        record.gate().set(OPEN);
        let (thread, descriptor) = (home.helper_thread.load(Relaxed), home.arena.descriptor);
        let at = Whereabouts {
            thread,
            descriptor,
            record: lease.place.offset,
        };
        home.registry
            .list(qp_num, at)
            .inspect_err(|_| receives.leave(qp_num))?;
        Ok(Arc::new(Self {
            qp: qp.clone(),
            record,
            peer: OnceLock::new(),
            kernel_sent: 0.into(),
            kernel_received: 0.into(),
            gathered: 0.into(),
            ended: false.into(),
            spoiled: false.into(),
            _lease: lease,
        }))
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        !self.ended.load(Relaxed) && self.record.gate().allows(OPEN)
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Relaxed)
    }

    pub fn has_messages(&self) -> bool {
        self.gathered.load(Relaxed) != self.record.gate().delivered()
    }

    /// Shuts the peer out for good, for a QP that will receive nothing more or whose receives
    /// have been surrendered. The inbox keeps what was delivered.
    pub fn end(&self) {
        let qp = &self.qp;
        self.record.gate().clear(OPEN);
        qp.home.await_turn(&self.record);
        if self.ended.swap(true, SeqCst) {
            return;
        }
        // A receive that the kernel was given and did not use must not be overtaken in an SRQ.
        if !qp.has_srq
            || self.record.kernel_messages().load(SeqCst) != self.kernel_received.load(Relaxed)
        {
            self.surrender();
        }
        qp.receives.leave(qp.qp_num);
        // If this fails the device is gone, and nothing is left to complete.
        let _ = qp.watch.flush(false);
        self.peer.get().inspect(|peer| peer.front.ring(LOOK_AT_QPS));
    }

    pub fn surrender(&self) {
        self.qp.receives.surrender();
        self.record.surrendered().store(1, SeqCst);
    }

    /// Tells the peer that this QP will send through the kernel without asking for receives.
    pub fn refuse(&self) {
        let Some(peer) = self.peer.get() else { return };
        let ours = |sender| (sender == 0 || sender == self.qp.qp_num).then_some(REFUSED);
        if peer
            .record
            .sender()
            .fetch_update(SeqCst, SeqCst, ours)
            .is_ok()
        {
            peer.front.ring(LOOK_AT_QPS);
        }
    }

    /// Gives a peer that was refused the time to surrender. One that has not reached RTR does so then.
    pub fn await_surrender(&self) {
        let Some(peer) = self.peer.get() else { return };
        let holds = || {
            peer.record.gate().allows(OPEN | RECEIVING)
                && peer.record.surrendered().load(SeqCst) == 0
        };
        wait::until(wait::WHILE, || !(peer.is_alive() && holds()));
    }

    /// Fails the QP, because a message to it is lost.
    #[cold]
    pub fn fail(&self, why: &str) {
        if !self.spoiled.swap(true, Relaxed) {
            log!(Error, "QP {}: moved to ERR: {why}", self.qp.qp_num);
            let _ = self.qp.home.kernel.move_qp(self.qp.handle, IBV_QPS_ERR);
            self.end();
        }
    }

    /// Puts messages in their receives and passes them on, oldest first, while `wanted` holds.
    /// True if some are left. It runs under the lock of the receive CQ.
    #[inline]
    pub fn gather(
        &self,
        wanted: impl Fn(&Message) -> bool,
        mut sink: impl FnMut(&Message),
    ) -> bool {
        let (record, home) = (&self.record, &self.qp.home);
        let (mut number, end) = (self.gathered.load(Relaxed), record.gate().delivered());
        if number == end || self.spoiled.load(Relaxed) {
            return false;
        }
        let first = record
            .placing()
            .begin(Placer::Owner)
            .unwrap_or_else(|| self.seize_placing());
        let is_unplaced = |number| record::distance(first, number) < MESSAGES / 2;
        let (mut sound, mut known) = (record.spans(number, end), Known::default());
        while sound && number != end {
            let message = record.read(home.secret, number);
            if message.as_ref().is_some_and(|message| !wanted(message)) {
                break;
            }
            sound = (message
                .filter(|message| !is_unplaced(number) || self.place(&mut known, number, message)))
            .inspect(&mut sink)
            .is_some();
            number = record::next(number);
        }
        record.placing().end(
            Placer::Owner,
            first,
            if is_unplaced(number) { number } else { first },
        );
        self.gathered.store(number, Relaxed);
        record.gathered().store(number, SeqCst);
        if !sound {
            self.fail("its shared state holds garbage");
        }
        sound && number != end
    }

    #[inline]
    fn place(&self, known: &mut Known, number: u32, message: &Message) -> bool {
        message.carried().is_none_or(|target| {
            let target = self.qp.home.keys.resolve_accepted(
                known,
                self.qp.pd,
                IBV_ACCESS_LOCAL_WRITE,
                target,
            );
            target
                .inspect(|&target| os::copy_here(target, self.record.payload(number)))
                .is_some()
        })
    }

    #[cold]
    fn seize_placing(&self) -> u32 {
        let mut first = None;
        wait::until(wait::MOMENT, || {
            first = self.record.placing().begin(Placer::Owner);
            first.is_some()
        });
        first.unwrap_or_else(|| {
            let first = self.record.placing().seize();
            self.qp.home.await_turn(&self.record);
            first
        })
    }
}
