//! What a QP does with an error completion of its own, before the program sees it.

use super::cq::Cq;
use super::qp::Qp;
use crate::abi::verbs::Completion;
use crate::driver::Driver;
use crate::explain;

impl<D: Driver> Qp<D> {
    /// Logs the cause, and may correct `status`. It is called for each error completion as that is
    /// polled, with no queue of the QP locked.
    pub(super) fn diagnose(&self, failed: &mut Completion, _: &Cq<D>) {
        log!(
            Error,
            "QP {}: wr_id {} completed with {}",
            failed.qp_num,
            failed.wr_id,
            explain::status(&self.pd.context.device, failed.status)
        );
    }

    /// Called by polls, ten times a second at most, while the log is on.
    pub(super) fn report_stall(&self) {}
}
