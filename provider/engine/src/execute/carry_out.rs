//! The second half of a turn: copies, commits, and publishes.

use super::receives::Receives;
use super::{Batch, Executor, Mark, Outcome, Scope, Stop};
use crate::arena::prefetch_to_write;
use crate::sync::{Consumer, Phase};
use crate::turn_slot::Commit;

impl<'a, E: Executor> Batch<'a, '_, E> {
    /// Makes the copy. If it ends early, the turn is cut back to the requests that are whole.
    #[inline]
    fn copy(&mut self, stop: Stop) -> Stop {
        self.plan.local.close();
        self.plan.remote.close();
        self.executor.prepare(&self.plan);
        let Some(turn) = self
            .job
            .turn_slot
            .turn
            .advance(self.job.turn, Phase::Copying)
        else {
            self.cut_back(Mark::default());
            return Stop::Busy;
        };
        self.job.turn = turn;
        let copied = self.executor.copy(&self.plan);
        if copied == self.plan.length {
            return stop;
        }
        let marks = self
            .job
            .scratch
            .marks
            .iter()
            .take(self.mark.requests as usize);
        let whole = marks
            .map(Mark::load)
            .take_while(|mark| mark.bytes <= copied)
            .last();
        self.cut_back(whole.unwrap_or_default());
        if self.job.turn_slot.turn.get() == turn {
            Stop::Fault
        } else {
            Stop::Busy
        }
    }

    fn cut_back(&mut self, mark: Mark) {
        self.progress = if mark.requests == 0 {
            self.job.qp.send.progress.get()
        } else {
            0
        };
        (self.mark, self.plan.length, self.reserves_receive) = (mark, mark.bytes, false);
    }

    /// Consumes the receives, unless the turn was revoked.
    #[inline]
    fn commit(&mut self, receives: &Receives<'a>) -> bool {
        let job = &mut *self.job;
        job.receive_subring.take_tickets();
        job.turn_slot.record(Commit {
            context: job.responder_context,
            receives: self.mark.receives,
            tail: job.receive_subring.tail,
            queue: job.responder.qp.receives.get(),
            consumer: receives.held,
            subring: job.receive_subring_offset,
        });
        job.turn_slot
            .turn
            .advance(job.turn, Phase::Committed)
            .is_some()
    }

    #[inline]
    pub(super) fn carry_out(&mut self, mut stop: Stop) -> Outcome {
        // Before the copy, so that a completion precedes that of any reply to its request.
        if let Some(subring) = &mut self.job.send_subring {
            subring.take_tickets();
        }
        if self.plan.length != 0 {
            stop = self.copy(stop);
        } else if self.mark.receives == 0 && self.job.turn_slot.turn.get() != self.job.turn {
            self.cut_back(Mark::default());
            stop = Stop::Busy;
        }
        let (queue, receives) = (&self.job.qp.send, self.receives.take());
        if let Some(receives) = &receives {
            // The receiver spins on this line. Asked for now, it comes by the time it is needed.
            prefetch_to_write(&self.job.receive_subring.subring.tail);
            if self.mark.receives != 0 && !self.commit(receives) {
                queue.copied.set(queue.copied.get().max(self.mark.requests));
                self.cut_back(Mark::default());
                stop = Stop::Busy;
            }
            let reserved = Consumer::RESERVED | self.job.qp.qp_num.get();
            let holder = if self.reserves_receive {
                reserved
            } else {
                Consumer::NOBODY
            };
            receives.release(self.mark.receives, holder);
        }

        // The entries are free before their completions show, since a program may post at once.
        let (job, mark) = (&mut *self.job, self.mark);
        if job.scope != Scope::Replica {
            queue.consume(mark.requests, mark.packets, self.progress);
        }
        if let Some(subring) = &mut job.send_subring {
            subring.publish(mark.sends);
        }
        job.receive_subring.publish(mark.receives);

        let mut outcome = Outcome {
            stop,
            requests: mark.requests,
            bytes: self.plan.length,
            cq_events: [None; 2],
            srq_event: None,
        };
        if let Some(subring) = job.send_subring.as_ref().filter(|_| mark.sends != 0) {
            outcome.cq_events[0] = subring.notify(false);
        }
        if let Some(receives) = receives.filter(|_| mark.receives != 0) {
            outcome.cq_events[1] = job.receive_subring.notify(mark.solicited != 0);
            outcome.srq_event = receives.queue.cross_limit();
            job.receive_subring.prefetch(0);
        }
        outcome
    }
}
