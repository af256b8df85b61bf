//! `IBV_EVENT_QP_LAST_WQE_REACHED`, once for each failure of a QP.
//!
//! rxe raises it again for each packet, post or modification that meets the failed QP, and UCX
//! aborts on the second.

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

    /// Notes that the event has come, and says whether the program has had it already.
    pub fn note_event(&mut self, qp_is_failed: impl FnOnce() -> bool) -> bool {
        let before = *self;
        if before == Self::Reported {
            return true;
        }
        if qp_is_failed() {
            *self = Self::Reported;
            return false;
        }
        *self = Self::ReportedBeforeReset;
        before == Self::ReportedBeforeReset
    }
}
