//! What a QP does with an error completion before the program sees it, and with a request that
//! makes no progress.

use super::cq::Cq;
use super::members::Side;
use super::qp::Qp;
use crate::abi::verbs::Completion;
use crate::driver::{Driver, DriverQp, Queues};
use crate::explain::Circumstances;
use crate::log::{self, Level};
use crate::ring::locked;

impl<D: Driver> Qp<D> {
    /// Gives the status that hardware would, and logs the cause. It is called for each error
    /// completion as that is polled from `cq`.
    pub(super) fn diagnose(&self, failed: &mut Completion, cq: &Cq<D>) {
        let queues = Queues {
            send: std::ptr::eq(cq, self.cq(Side::Send)),
            receive: std::ptr::eq(cq, self.cq(Side::Receive)),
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

    /// Names the oldest send once it has stood still for a while. Posts and polls call this while
    /// the log is on.
    pub(super) fn report_stall(&self) {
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
                self.circumstances().stall(&oldest.wqe)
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
