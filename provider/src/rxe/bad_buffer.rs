//! Fails a read or an atomic whose local buffer is bad, before Linux 6.1.
//!
//! When the completer of Linux 5.10 cannot store a response, it fails the QP and leaves the WQE's
//! status at success. So a signalled request seems to have worked, and an unsignalled one has no CQE.

use triomphe::Arc;

use super::wqe::{self, SendSlot};
use crate::regions::Regions;

pub struct BufferCheck {
    pub regions: Arc<Regions>,
    pub pd: u32,
}

impl BufferCheck {
    /// `slot` has a finished WQE that is not yet published.
    pub fn apply(&self, slot: SendSlot<'_>) {
        let wqe = wqe::read_send(slot);
        if wqe.fills_its_buffers() && self.regions.of_pd(self.pd).first_fault(&wqe).is_some() {
            wqe::make_unsendable(slot);
        }
    }
}
