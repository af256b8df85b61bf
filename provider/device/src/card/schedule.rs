//! When the device looks at each send queue.
//!
//! A QP is *active* while the device has requests of it, and *watched* while its poster means to
//! execute them: the device then takes over only if a whole tick brings no progress.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferroce_abi::sys::*;
use ferroce_engine::methods::{RING_CQ, RING_LATER, RING_NOW, RING_SRQ};
use ferroce_engine::sync::Attention;
use ferroce_engine::turn_slot::DEVICE;

use super::requester::Next;
use super::{Card, Context, Cq, Qp, Srq};

const TICK: Duration = Duration::from_micros(500);
/// Each tick takes the processor from a stream, so a long one gets fewer.
const LONGEST_TICK: Duration = Duration::from_millis(4);
/// How long an active QP with nothing to do stays so, to spare its next request a doorbell.
const LINGER: Duration = Duration::from_micros(20);
/// How often the device looks at a send queue whose holder seems to be stopped.
const STOPPED_TICK: Duration = Duration::from_millis(20);
const STEPS: usize = 64;

/// QPs, by number.
#[derive(Default)]
pub struct Schedule {
    active: VecDeque<u32>,
    watched: Vec<u32>,
    next_tick: Option<Instant>,
    /// When a QP was last added to `watched`.
    watched_since: Option<Instant>,
    retries: BTreeSet<(Instant, u32)>,
}

impl Qp {
    /// How long its send queue has stood where it is. Zero the first time.
    fn stood_still(&self, now: Instant) -> Duration {
        let position = (
            self.record.send.consumer.get(),
            self.record.send.progress.get(),
        );
        let same = self
            .scheduling
            .seen
            .get()
            .filter(|(seen, _)| *seen == position);
        let since = same.map_or(now, |(_, since)| since);
        self.scheduling.seen.set(Some((position, since)));
        now - since
    }

    fn has_work(&self) -> bool {
        let (state, has_receives) = (
            self.state(),
            self.srq.is_none() && self.receives.record.posted() != 0,
        );
        matches!(state, IBV_QPS_RTS | IBV_QPS_ERR) && self.record.send.waiting() != 0
            || state == IBV_QPS_ERR && has_receives
    }
}

impl Card {
    pub fn ring(&mut self, context: &Context, kind: u32, number: u32) {
        let own_qp = || {
            self.qps
                .get(&number)
                .filter(|qp| qp.context.id == context.id)
                .cloned()
        };
        match kind {
            RING_NOW => own_qp().into_iter().for_each(|qp| self.activate(&qp)),
            RING_LATER => own_qp().into_iter().for_each(|qp| self.watch(&qp)),
            RING_CQ => self
                .objects
                .find::<Cq>(number)
                .into_iter()
                .for_each(|cq| cq.deliver_events()),
            RING_SRQ => self
                .objects
                .find::<Srq>(number)
                .into_iter()
                .for_each(|srq| srq.report_limit()),
            _ => {}
        }
    }

    fn activate(&mut self, qp: &Qp) {
        if !qp.scheduling.active.replace(true) {
            qp.scheduling.seen.set(None);
            qp.record.send.attention.set(Attention::Now);
            self.schedule.active.push_back(qp.number);
        }
    }

    /// Takes all of its requests.
    pub(super) fn pick_up(&mut self, qp: &Qp) {
        qp.record.send.hand_over();
        self.activate(qp);
    }

    /// Executes what the poster has put off, before a verb that would overtake it. A card would
    /// have sent those requests by the time that the verb reached it.
    pub(super) fn catch_up(&mut self, qp: &Qp) {
        if qp.state() == IBV_QPS_RTS && qp.has_work() {
            self.pick_up(qp);
            self.serve(qp);
        }
    }

    /// The same for each QP whose sends complete on this CQ.
    pub fn catch_up_with_cq(&mut self, cq: &Rc<Cq>) {
        let scheduled = self.schedule.active.iter().chain(&self.schedule.watched);
        let qps = scheduled.filter_map(|number| self.qps.get(number));
        let senders: Vec<_> = qps
            .filter(|qp| Rc::ptr_eq(&qp.send_cq, cq))
            .cloned()
            .collect();
        senders.iter().for_each(|qp| self.catch_up(qp));
    }

    /// Also looks again at the next tick, for a receive that was posted just as the QP failed.
    pub(super) fn schedule_flush(&mut self, qp: &Qp) {
        self.pick_up(qp);
        self.watch(qp);
    }

    fn watch(&mut self, qp: &Qp) {
        if !qp.scheduling.active.get() {
            qp.record.send.attention.set(Attention::Later);
        }
        if !qp.scheduling.watched.replace(true) {
            self.schedule.watched.push(qp.number);
            let (schedule, now) = (&mut self.schedule, Instant::now());
            schedule.next_tick = schedule.next_tick.into_iter().chain([now + TICK]).min();
            schedule.watched_since = Some(now);
        }
    }

    fn retry_at(&mut self, qp: &Qp, time: Option<Instant>) {
        if let Some(old) = qp.scheduling.retry.replace(time) {
            self.schedule.retries.remove(&(old, qp.number));
        }
        self.schedule
            .retries
            .extend(time.map(|time| (time, qp.number)));
    }

    /// Sleeps on a request that cannot run yet. Its poster is free to try it too.
    fn put_off(&mut self, qp: &Qp, until: Instant) {
        let queue = &qp.record.send;
        queue.handed_over.set(queue.consumer.get());
        // The poster may get past it, and then counts on a tick for what follows.
        queue.attention.set(Attention::None);
        self.retry_at(qp, Some(until));
    }

    /// Frees a send queue whose holder has died. Nobody knows how far that one came, so the QP fails.
    pub(super) fn free_if_abandoned(&mut self, qp: &Qp) {
        let holder = qp.record.send.executor.holder();
        if holder != 0
            && (holder != qp.holder() || self.clear_if_dead(&qp.context, qp.turn_slot as usize))
        {
            qp.record.send.executor.release();
            qp.events.raise(IBV_EVENT_QP_FATAL);
            self.fail(qp);
        }
    }

    /// False once the QP is no longer active.
    fn serve(&mut self, qp: &Qp) -> bool {
        let queue = &qp.record.send;
        if !(qp.has_work() && (queue.is_handed_over() || qp.state() == IBV_QPS_ERR)) {
            return self.linger(qp);
        }
        if queue.executor.acquire(DEVICE).is_err() {
            return qp.stood_still(Instant::now()) < LINGER || {
                self.watch(qp);
                queue.attention.set(Attention::Later);
                false
            };
        }
        let mut next = Next::Step;
        for _ in 0..STEPS {
            next = self.step(qp);
            if !matches!(next, Next::Step) || !queue.is_handed_over() {
                break;
            }
        }
        queue.executor.release();
        qp.scheduling.seen.set(None);
        match next {
            Next::Retry(until) => self.put_off(qp, until),
            _ => self.retry_at(qp, None),
        }
        !matches!(next, Next::Retry(_))
    }

    /// For an active QP that has nothing for the device at the moment.
    fn linger(&mut self, qp: &Qp) -> bool {
        let (queue, looked) = (&qp.record.send, qp.scheduling.seen.get().is_some());
        let still = qp.stood_still(Instant::now());
        if still >= LINGER && qp.has_work() && queue.executor.holder() == 0 {
            queue.hand_over();
            return true;
        }
        let poster_is_at_it = looked && still.is_zero() || still >= LINGER && qp.has_work();
        if poster_is_at_it {
            self.watch(qp);
        } else if still < LINGER {
            return true;
        }
        queue.attention.set(if qp.scheduling.watched.get() {
            Attention::Later
        } else {
            Attention::None
        });
        let again = qp.has_work() && (queue.is_handed_over() || !qp.scheduling.watched.get());
        if again {
            queue.attention.set(Attention::Now);
        }
        again
    }

    /// False once the QP is no longer watched.
    fn tick(&mut self, qp: &Qp, now: Instant) -> bool {
        let queue = &qp.record.send;
        if qp.scheduling.active.get() {
            return true;
        }
        let still = qp.stood_still(now);
        if still.is_zero() {
            return true;
        }
        if !qp.has_work() {
            queue.attention.set(Attention::None);
            let was_posted = qp.has_work();
            if was_posted {
                queue.attention.set(Attention::Later);
            }
            return was_posted;
        }
        // Read once: a poster that keeps trying takes and frees the queue all the time.
        let is_held = queue.executor.holder() != 0;
        if !is_held {
            qp.record
                .picked_up
                .set(qp.record.picked_up.get().wrapping_add(1));
            self.pick_up(qp);
        } else if still >= STOPPED_TICK {
            self.free_if_abandoned(qp);
            self.retry_at(qp, Some(now + still.min(STOPPED_TICK * 5)));
            queue.attention.set(Attention::None);
        }
        is_held && still < STOPPED_TICK
    }

    /// Does one round of what is due.
    pub fn work(&mut self) {
        if self.schedule.next_tick.is_some() || !self.schedule.retries.is_empty() {
            self.expire(Instant::now());
        }
        for _ in 0..self.schedule.active.len().min(STEPS) {
            let Some(qp) = self
                .schedule
                .active
                .pop_front()
                .and_then(|number| self.qps.get(&number).cloned())
            else {
                continue;
            };
            if self.serve(&qp) {
                self.schedule.active.push_back(qp.number);
            } else {
                qp.scheduling.active.set(false);
            }
        }
    }

    fn expire(&mut self, now: Instant) {
        while let Some(&(time, number)) = self
            .schedule
            .retries
            .first()
            .filter(|(time, _)| *time <= now)
        {
            self.schedule.retries.remove(&(time, number));
            if let Some(qp) = self.qps.get(&number).cloned() {
                qp.scheduling.retry.set(None);
                if qp.record.send.executor.holder() == 0 {
                    self.pick_up(&qp)
                } else {
                    self.watch(&qp)
                }
            }
        }
        if self.schedule.next_tick.is_some_and(|tick| tick <= now) {
            for number in std::mem::take(&mut self.schedule.watched) {
                let Some(qp) = self.qps.get(&number).cloned() else {
                    continue;
                };
                qp.scheduling.watched.set(false);
                if self.tick(&qp, now) && !qp.scheduling.watched.replace(true) {
                    self.schedule.watched.push(number);
                }
            }
            let lasted = self
                .schedule
                .watched_since
                .map_or(TICK, |since| now.duration_since(since));
            let tick = (lasted / 4).clamp(TICK, LONGEST_TICK);
            self.schedule.next_tick = (!self.schedule.watched.is_empty()).then(|| now + tick);
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.schedule.active.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let retry = self.schedule.retries.first().map(|&(time, _)| time);
        retry.into_iter().chain(self.schedule.next_tick).min()
    }
}
