//! `IBV_EVENT_QP_LAST_WQE_REACHED`, once for each failure of a QP.
//!
//! rxe raises it again for each packet, post or modification that meets the failed QP, and UCX
//! aborts on the second.

use super::qp::Qp;
use crate::abi::sys::*;
use crate::driver::Driver;
use crate::ring::locked;

/// Whether the program has had the event.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LastWqe {
    #[default]
    Unreported,
    Reported,
    /// Repeats from that failure may still be waiting to be read.
    ReportedBeforeReset,
}

impl LastWqe {
    pub fn note_reset(&mut self) {
        if *self == Self::Reported {
            *self = Self::ReportedBeforeReset;
        }
    }
}

impl<D: Driver> Qp<D> {
    /// Notes that the event has come, and says whether the program has had it already.
    pub fn repeats_last_wqe(&self) -> bool {
        let destroyed = locked(&self.control);
        let mut last_wqe = locked(&self.last_wqe);
        let before = *last_wqe;
        if before == LastWqe::Reported {
            return true;
        }
        let is_failed = |(attr, _): (ibv_qp_attr, _)| attr.qp_state == IBV_QPS_ERR;
        if !*destroyed && self.query(IBV_QP_STATE).is_ok_and(is_failed) {
            *last_wqe = LastWqe::Reported;
            return false;
        }
        *last_wqe = LastWqe::ReportedBeforeReset;
        before == LastWqe::ReportedBeforeReset
    }
}
