//! Hands each event to the checks that read it.

use super::{
    connections::Connections,
    finding::{Finding, Kind},
    memory::Memory,
    objects::Objects,
    queues::Queues,
    report::Report,
    waits::Waits,
};
use crate::observe::{
    Observer,
    job::{End, Job, Moment, Retired},
};
use ferroce_abi::sys::{IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR};
use ferroce_events::{Event, Request};

const BETWEEN_TICKS: u64 = 250_000_000;
/// A post that has not refused a request after this long has taken it.
const LONGEST_POST: u64 = 1_000_000_000;

pub struct Checker {
    pub report: Report,
    queues: Queues,
    memory: Memory,
    connections: Connections,
    waits: Waits,
    objects: Objects,
    held: Vec<Held>,
    next_tick: u64,
}

/// What is wrong with a request whose post may not have returned. If the post refuses it, the program
/// has been told.
struct Held {
    finding: Finding,
    at: Moment,
    later_requests: u32,
}

impl Held {
    fn is_from(&self, at: Moment) -> bool {
        (self.at.process, self.at.stamp.thread) == (at.process, at.stamp.thread)
    }
}

impl Checker {
    pub fn new(report: Report) -> Self {
        Self {
            report,
            queues: Queues::default(),
            memory: Memory::default(),
            connections: Connections::default(),
            waits: Waits::default(),
            objects: Objects::default(),
            held: Vec::new(),
            next_tick: 0,
        }
    }

    fn release(&mut self, job: &Job, is_taken: impl Fn(&Held) -> bool) {
        for held in self.held.extract_if(.., |held| is_taken(held)) {
            self.report.add(job, held.finding);
        }
    }

    fn posting(&mut self, job: &Job, at: Moment, request: &Request) -> Option<()> {
        let earlier = self.held.iter_mut().filter(|held| held.is_from(at));
        earlier.for_each(|held| held.later_requests += 1);
        let mut hold = |finding: Option<Finding>| {
            if let Some(finding) = finding {
                self.held.push(Held {
                    finding,
                    at,
                    later_requests: 0,
                });
            }
        };
        let (queue, own) = (
            job.live(at.process, request.queue)?,
            (at.process, request.queue),
        );
        hold(self.queues.check_room(at, queue, request));
        // A failed QP flushes a request without looking at it.
        if self.connections.has_failed(own) {
            return None;
        }
        hold(self.memory.check_local(job, at, queue, request));
        request.opcode?;
        hold(self.connections.check(job, at, request));
        let peer = self.connections.peer(own)?;
        if request.needs_receive() {
            self.connections.note_message_to(peer);
            hold(self.memory.check_next_receive(job, peer, &self.connections));
        }
        request.remote?;
        hold(self.memory.check_remote(job, at, request, peer));
        if !request.fills_buffers() {
            self.connections.note_write_to(peer, at.time());
        }
        Some(())
    }
}

impl Observer for Checker {
    fn event(&mut self, job: &Job, at: Moment, event: &Event) {
        if !self.held.is_empty() {
            match *event {
                Event::Refused { count, .. } => {
                    (self.held).retain(|held| !held.is_from(at) || held.later_requests >= count);
                }
                // Not in this thread's order.
                Event::Stack { .. } => {}
                _ => self.release(job, |held| held.is_from(at) && held.at != at),
            }
        }
        match *event {
            Event::Posting(ref request) => _ = self.posting(job, at, request),
            Event::Completed(ref completed) => {
                self.memory.completed(at, completed);
                self.connections.completed(at, completed);
                self.waits.completed(at, completed);
            }
            _ => {
                self.connections.event(job, at, event);
                self.waits.event(job, at, event);
                let found = [
                    self.queues.event(job, at, event),
                    self.memory.event(job, at, event, &self.connections),
                    self.objects.event(job, at, event),
                ];
                (found.into_iter().flatten()).for_each(|finding| self.report.add(job, finding));
            }
        }
    }

    fn retired(&mut self, job: &Job, at: Moment, retired: &Retired) {
        let (posted, own) = (&retired.posted, (at.process, retired.posted.request.queue));
        let finding = match retired.end {
            End::Refused | End::Abandoned => None,
            End::Completed(completed) if completed.status == IBV_WC_WR_FLUSH_ERR => None,
            End::Completed(completed) if completed.status == IBV_WC_REM_ACCESS_ERR => {
                let peer = self.connections.last_peer(own);
                peer.and_then(|peer| self.memory.explain_refusal(job, posted, peer))
            }
            _ => self.memory.check_kept(job, posted, &self.connections),
        };
        if let Some(finding) = finding {
            self.report.add(job, finding);
        }
    }

    fn tick(&mut self, job: &Job, now: u64) {
        if now >= self.next_tick {
            self.next_tick = now + BETWEEN_TICKS;
            self.release(job, |held| now > held.at.time() + LONGEST_POST);
            for finding in self.waits.check(job, now, &self.connections) {
                self.report.add(job, finding);
            }
        }
    }

    fn ended(&mut self, job: &Job, process: usize) {
        self.release(job, |held| held.at.process == process);
        // Polling a message into memory that is gone may be what has ended it.
        for qp in self.connections.with_unpolled_messages(process) {
            let finding = self.memory.check_next_receive(job, qp, &self.connections);
            if let Some(finding) = finding.filter(|it| it.kind == Kind::MemoryUnmapped) {
                self.report.add(job, finding);
            }
        }
        self.memory.forget(process);
        self.connections.forget(|(owner, _)| owner == process);
        self.waits.forget(process);
    }
}
