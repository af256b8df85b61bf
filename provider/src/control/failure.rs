//! What a QP does when something goes wrong: with an error completion before the program sees it,
//! with requests that were posted after it failed, and with a request that makes no progress.

use super::qp::Qp;
use crate::abi::verbs::Completion;
use crate::driver::{Driver, DriverQp, Queues};
use crate::explain::Circumstances;
use crate::log::{self, Level};
use crate::queues::{FlushState, Member, Members, Side};
use crate::ring::locked;
use crate::ring::order::after_publishing;

impl<D: Driver> Member for Qp<D> {
    fn flush_state(&self) -> &FlushState {
        &self.flush_state
    }

    #[cold]
    fn flush_if_failed(&self, side: Side) {
        let destroyed = locked(&self.control);
        if *destroyed {
            return;
        }
        let seen = self.flush_state.failure_seen();
        match self.driver.flush_if_failed(seen) {
            Ok(failed) if failed != seen => _ = self.flush_state.set_failure_seen(failed),
            Ok(false) if self.driver.needs_recheck() => self.list_for_late_flush(Side::Send),
            Ok(_) => {}
            Err(error) => {
                info!("{self}: cannot check for a late flush: {}", error.cause());
                self.list_for_late_flush(side);
            }
        }
    }

    fn saw_error(&self, cqe: &mut Completion, cq: &Members) {
        self.diagnose(cqe, cq);
        self.saw_failure();
    }

    fn report_stall(&self) {
        let mut history = locked(&self.history);
        let oldest = self.driver.oldest_send();
        let stall =
            history.note_oldest_send(oldest.as_ref().map(|it| (it.position, it.bytes_done)));
        drop(history);
        if let Some((oldest, waited)) = oldest.zip(stall) {
            log!(
                Error,
                "QP {}: wr_id {} has made no progress for {} s {}",
                self.qp_num,
                oldest.wqe.wr_id,
                waited.as_secs(),
                self.circumstances()
                    .stall(&oldest.wqe, oldest.awaits_receive)
            );
        }
    }
}

impl<D: Driver> Qp<D> {
    /// Called after each post, with no queue locked.
    pub fn after_post(&self, side: Side, may_need_flush: bool) {
        if may_need_flush | self.flush_state.needs_follow_up() {
            self.follow_up(side, may_need_flush);
        }
    }

    #[inline(never)]
    fn follow_up(&self, side: Side, may_need_flush: bool) {
        if log::enabled(Level::Error) {
            self.report_stall();
        }
        if !may_need_flush && !self.flush_state.failure_seen() {
            return;
        }
        let late_flushes = &self.cq(side).completions.late_flushes;
        let urgent = || self.flush_state.failure_seen() || late_flushes.was_armed();
        if !urgent() && !after_publishing(|| self.flush_state.is_listed(side)) {
            self.list_for_late_flush(side);
        }
        // Asked again, since the CQ may have been armed just before the QP was listed.
        if after_publishing(urgent) {
            self.flush_if_failed(side);
        }
    }

    fn list_for_late_flush(&self, side: Side) {
        let cq = &self.cq(side).completions;
        if let Some(this) = cq.members.find(self.qp_num) {
            cq.late_flushes.add(this, side);
        }
    }

    /// An error completion or a fatal event has come. Both queues are flushed at once, since the
    /// program may be waiting on the QP's other CQ.
    pub fn saw_failure(&self) {
        if !self.flush_state.set_failure_seen(true) {
            self.flush_if_failed(Side::Receive);
        }
    }

    /// Gives the status that hardware would, and logs the cause.
    fn diagnose(&self, failed: &mut Completion, cq: &Members) {
        let completes_here = |side| std::ptr::eq(cq, &self.cq(side).completions.members);
        let queues = Queues {
            send: completes_here(Side::Send),
            receive: completes_here(Side::Receive),
        };
        let destroyed = locked(&self.control);
        if *destroyed {
            return;
        }
        let diagnosis = self.driver.diagnose(failed, queues, self.pd.local_keys());
        drop(destroyed);
        failed.status = diagnosis.status;
        if log::enabled(Level::Error) {
            locked(&self.history).note_failure(failed.wr_id, failed.status);
            log!(
                Error,
                "QP {}: wr_id {} completed with {}",
                failed.qp_num,
                failed.wr_id,
                (self.circumstances()).failure(failed.status, diagnosis.wqe.as_ref())
            );
        }
    }

    fn circumstances(&self) -> Circumstances<'_> {
        let context = &self.pd.context;
        Circumstances {
            device: &context.device,
            kernel: context.kernel,
            keys: self.pd.local_keys(),
            handle: self.public.handle(),
            qp_type: self.qp_type,
            is_iwarp: D::IS_IWARP,
            history: *locked(&self.history),
        }
    }
}
