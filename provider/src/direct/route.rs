//! Chooses each request's path, and keeps the order of requests across the two.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::carry::Steps;
use super::cq::Cq;
use super::lane::Lane;
use super::link::{Link, Obstacle, Step};
use super::shared::front::LOOK_AT_QPS;
use super::shared::gate::{OPEN, RECEIVING};
use super::shared::record::{Connection, Record};
use super::staged::Staged;
use super::wait;
use crate::abi::rxe::Progress;
use crate::abi::rxe::send::PROGRESS;
use crate::abi::sys::*;
use crate::driver::{Published, SendRing};
use crate::error::Result;
use crate::request::Opcodes;
use crate::rxe::send::Sends;

/// A stream waits this long for a receive: missing one costs it the kernel's RNR timer, a jiffy or
/// more. A lone message hardly waits, since its own thread may be the one to post the receive.
const STREAM_WAIT: Duration = Duration::from_millis(2);
const LONE_WAIT: Duration = Duration::from_micros(20);
const STREAM: u32 = 16;

/// The kernel's work on a request, in the bytes that it could move instead.
const REQUEST_COST: u64 = 1024;
/// Once it has been given this much work that could have gone directly, a post waits for it to
/// finish. Otherwise a stream that keeps the queue full would never come back.
const WORTH_WAITING: u64 = 64 * REQUEST_COST;
/// Several times what the slowest, emulated, kernel takes.
const NANOS_PER_BYTE: u64 = 100;
const LONGEST_DRAIN: Duration = Duration::from_secs(4);

/// A connected QP's sending side.
pub struct Route {
    lane: Arc<Lane>,
    send_cq: Arc<Cq>,
    /// None if this process may not reach the peer's memory.
    link: Option<(Box<Link>, Record)>,
    /// What the peer has to publish for the kernel to take our packets.
    pub expected: Connection,
    agreed: Option<bool>,
    pub is_sending: bool,
    pub may_read: bool,
    /// The inbox may hold payloads that are not in their receives yet.
    has_carried: bool,
    direct_in_a_row: u32,
    kernel: KernelWork,
}

/// What the kernel has been given since it was last known to have finished.
#[derive(Default)]
struct KernelWork {
    any: bool,
    /// Counts for the whole connection, as `Lane::kernel_sent` does.
    signalled: u32,
    needless: u64,
    /// The consumer index at which a wait for it failed.
    stalled_at: Option<u32>,
}

impl Route {
    pub fn new(
        lane: Arc<Lane>,
        send_cq: Arc<Cq>,
        link: Option<Box<Link>>,
        expected: Connection,
    ) -> Self {
        Self {
            lane,
            send_cq,
            link: link.map(|link| {
                let record = link.peer.record.clone();
                (link, record)
            }),
            expected,
            agreed: None,
            is_sending: false,
            may_read: false,
            has_carried: false,
            direct_in_a_row: 0,
            kernel: KernelWork::default(),
        }
    }

    /// Carries the staged requests up to the first that needs the kernel, which gets the rest.
    #[inline]
    pub fn publish(&mut self, sends: &mut Sends) -> Result<Published> {
        let staged = sends.staged();
        let carried = staged
            .clone()
            .take_while(|&index| self.carry(&Staged::new(sends.queue().slot(index))))
            .count();
        sends.drop_oldest(carried as u32);
        if carried == staged.len() {
            Ok(Published::Running)
        } else {
            self.give_to_kernel(sends)
        }
    }

    #[inline]
    fn steps(&mut self) -> Step<Steps<'_>> {
        let (link, record) = self
            .link
            .as_mut()
            .filter(|(link, _)| link.peer.is_alive())
            .ok_or(Obstacle::Uncertain)?;
        Ok(Steps { link, record })
    }

    #[inline]
    fn carry(&mut self, request: &Staged) -> bool {
        if !self.could_carry(request) || (self.kernel.any && !self.catch_up(request)) {
            return false;
        }
        let (patience, mut written) = (
            if self.direct_in_a_row >= STREAM {
                STREAM_WAIT
            } else {
                LONE_WAIT
            },
            false,
        );
        if self
            .persist(patience, |route| route.attempt(request, &mut written))
            .is_err()
        {
            return false;
        }
        self.direct_in_a_row = self.direct_in_a_row.saturating_add(1);
        if self.is_signalled(request) {
            self.send_cq
                .complete(request.completion(self.lane.qp.qp_num));
        }
        true
    }

    #[inline]
    fn is_signalled(&self, request: &Staged) -> bool {
        self.lane.qp.signal_all || request.flags & IBV_SEND_SIGNALED != 0
    }

    #[inline]
    fn could_carry(&mut self, request: &Staged) -> bool {
        let Some((link, record)) = &self.link else {
            return false;
        };
        let lane = &self.lane;
        let connected = self.is_sending
            && lane.is_open()
            && lane.qp.home.is_ours()
            && link.peer.is_alive()
            && record.gate().allows(OPEN | RECEIVING)
            && *self.agreed.get_or_insert_with(|| {
                let agreed = record.has_connection(link.secret, &self.expected);
                if !agreed {
                    info!(
                        "QP {}: kernel path: the peer expects another QP, PSN, MTU or GID",
                        lane.qp.qp_num
                    );
                }
                agreed
            });
        connected
            && request.is_in_scope()
            && (self.may_read || request.opcode != IBV_WR_RDMA_READ)
            && !(request.uses_a_receive() && link.held.cursor().is_surrendered())
    }

    #[inline]
    fn attempt(&mut self, request: &Staged, written: &mut bool) -> Step {
        if !Opcodes::SENDS.contains(request.opcode) {
            self.place_carried();
        }
        let Self {
            lane,
            link: Some((link, record)),
            has_carried,
            ..
        } = self
        else {
            return Err(Obstacle::Uncertain);
        };
        request.list_memory(
            &lane.qp.home.keys,
            &mut link.known_here,
            lane.qp.pd,
            &mut link.here,
        )?;
        let mut steps = Steps { link, record };
        if !request.uses_a_receive() {
            return steps.access(request);
        }
        match steps.deliver(request, written, *has_carried) {
            Ok(carried) => *has_carried |= carried,
            Err(Obstacle::Overtaking) => {
                self.place_carried();
                return self.attempt(request, written);
            }
            Err(obstacle) => return Err(obstacle),
        }
        Ok(())
    }

    /// Repeats a step while its obstacle is one that passes, and leaves a peer that is out of reach.
    #[inline]
    fn persist(&mut self, patience: Duration, mut step: impl FnMut(&mut Self) -> Step) -> Step {
        let mut result = Ok(());
        wait::until(patience, || {
            result = step(self);
            result != Err(Obstacle::Busy)
        });
        if result == Err(Obstacle::Revoked) {
            wait::until(wait::WHILE, || {
                result = step(self);
                !matches!(result, Err(Obstacle::Busy | Obstacle::Revoked))
            });
        }
        if matches!(result, Err(Obstacle::Revoked | Obstacle::Forbidden)) {
            self.leave_peer();
        }
        result
    }

    #[cold]
    fn leave_peer(&mut self) {
        if self.link.take().is_some() {
            info!(
                "QP {}: kernel path: the peer's memory can no longer be reached",
                self.lane.qp.qp_num
            );
            self.lane.refuse();
            self.lane.await_surrender();
        }
    }

    /// Puts earlier payloads in their receives, ahead of a request that may read or overwrite them.
    #[inline]
    fn place_carried(&mut self) {
        if std::mem::take(&mut self.has_carried) {
            // Whatever is left, the peer places when it polls.
            while self.steps().is_ok_and(|steps| !steps.is_placed()) {
                if self
                    .persist(wait::WHILE, |route| route.steps()?.place_some())
                    .is_err()
                {
                    break;
                }
            }
        }
    }

    /// True once everything that the kernel was given has succeeded and has been completed.
    #[cold]
    fn catch_up(&mut self, request: &Staged) -> bool {
        let lane = self.lane.clone();
        let (qp, kernel) = (&lane.qp, &mut self.kernel);
        kernel.needless += REQUEST_COST + u64::from(request.length);
        if !qp.sends.is_empty() && (kernel.needless < WORTH_WAITING || !self.await_kernel()) {
            return false;
        }
        // The kernel frees a slot, then completes its request, and only then fails the QP. If an
        // earlier request failed, the QP had failed by the time that the last one was flushed.
        let last: Progress = qp
            .sends
            .slot(qp.sends.outgoing().0.get().wrapping_sub(1))
            .read::<PROGRESS, _>();
        let succeeded = last.status == IBV_WC_SUCCESS
            && qp
                .home
                .kernel
                .qp_state(qp.handle)
                .is_ok_and(|state| state == IBV_QPS_RTS);
        let signalled = self.kernel.signalled;
        let completed = || {
            lane.kernel_sent.load(Relaxed) == signalled || {
                self.send_cq.gather_from(&lane);
                lane.kernel_sent.load(Relaxed) == signalled
            }
        };
        if !succeeded || !wait::until(wait::WHILE, completed) {
            // It has failed, or an overflow took a completion. Either way, not again.
            self.is_sending = false;
            return false;
        }
        self.kernel = KernelWork {
            signalled,
            ..Default::default()
        };
        lane.is_open()
    }

    fn await_kernel(&mut self) -> bool {
        let sends = &self.lane.qp.sends;
        let (producer, consumer) = sends.outgoing();
        let first = consumer.get();
        if self.kernel.stalled_at == Some(first) {
            return false;
        }
        let cost =
            |position| REQUEST_COST + u64::from(Staged::new(sends.slot(first + position)).length);
        let work: u64 = (0..sends.distance(first, producer.get())).map(cost).sum();
        let limit = (STREAM_WAIT + Duration::from_nanos(work.saturating_mul(NANOS_PER_BYTE)))
            .min(LONGEST_DRAIN);
        // A message that has no receive may be waiting for this very thread to post one.
        let start = Instant::now();
        let lacks_receives = || {
            self.link
                .as_ref()
                .is_some_and(|(link, _)| link.held.owed(link.held.cursor()) != 0)
        };
        wait::until(limit, || {
            sends.is_empty() || (lacks_receives() && start.elapsed() > STREAM_WAIT)
        });
        self.kernel.stalled_at = Some(consumer.get());
        sends.is_empty()
    }

    #[cold]
    fn give_to_kernel(&mut self, sends: &mut Sends) -> Result<Published> {
        let (mut messages, mut signalled) = (0, 0);
        for request in sends
            .staged()
            .map(|index| Staged::new(sends.queue().slot(index)))
        {
            messages += u32::from(request.uses_a_receive());
            signalled += u32::from(self.is_signalled(&request));
        }
        self.kernel.any = true;
        self.kernel.signalled = self.kernel.signalled.wrapping_add(signalled);
        self.direct_in_a_row = 0;
        // Messages that have come stay ahead of these completions.
        self.send_cq.gather_news();
        self.place_carried();
        if messages != 0 {
            self.provide_receives(messages);
        }

        // These may fail either QP, with no word to a process that is not polling.
        let (record, peer) = (
            &self.lane.record,
            self.lane.peer.get().filter(|peer| peer.is_open()),
        );
        record.kernel_posts().fetch_add(1, SeqCst);
        let ours = self
            .lane
            .is_open()
            .then_some((&self.lane.qp.home.front, record));
        for (front, record) in ours
            .into_iter()
            .chain(peer.map(|peer| (&peer.front, &peer.record)))
        {
            if record.watched().load(SeqCst) == 0 {
                front.ring(LOOK_AT_QPS);
            }
        }
        let published = sends.publish();
        record.kernel_posts().fetch_add(1, SeqCst);
        published
    }

    /// Sees to it that the kernel has the receives that it is owed, as far as they exist. The peer
    /// gives it the others as it posts them.
    fn provide_receives(&mut self, messages: u32) {
        let Ok(mut steps) = self.steps() else { return };
        if steps.ask(messages).is_err() {
            // The peer surrenders its receives as it closes its gate, unless garbage closed it.
            if steps.record.surrendered().load(SeqCst) == 0 {
                steps.link.peer.front.ring(LOOK_AT_QPS);
            }
            return;
        }
        let give = |route: &mut Self| {
            let mut steps = route.steps()?;
            while steps.link.held.is_due(steps.link.held.cursor()) {
                steps.give_one()?;
            }
            Ok(())
        };
        if self.persist(wait::MOMENT, give).is_err() {
            // Another sender may be stopped with the cursor. Only the owner can take it back.
            self.lane
                .peer
                .get()
                .inspect(|peer| peer.front.ring(LOOK_AT_QPS));
            let _ = self.persist(wait::WHILE, give);
        }
    }
}
