//! What the log remembers of a QP since its last reset.

use std::time::{Duration, Instant};

use super::Device;
use crate::abi::sys::*;

const STALL: Duration = Duration::from_secs(3);
/// A retry goes back by less than this many bytes, so a step of this size is progress.
const PROGRESS_STEP: u32 = 1 << 20;

#[derive(Clone, Copy, Default)]
pub struct History {
    /// The program has moved the QP to ERR.
    pub(super) was_stopped: bool,
    /// The `wr_id` of the first completion with an error other than a flush.
    pub(super) first_failure: Option<u64>,
    /// The device's count of RNR NAKs when the QP reached RTS.
    pub(super) rnr_naks_before: Option<u64>,
    oldest_send: Option<LastProgress>,
}

#[derive(Clone, Copy)]
struct LastProgress {
    position: u32,
    steps: u32,
    since: Instant,
    is_reported: bool,
}

impl History {
    pub fn note_state(&mut self, state: ibv_qp_state, device: &Device) {
        match state {
            IBV_QPS_RESET => *self = Self::default(),
            IBV_QPS_RTS => self.rnr_naks_before = device.rnr_naks(),
            IBV_QPS_ERR => self.was_stopped = true,
            _ => {}
        }
    }

    pub fn note_failure(&mut self, wr_id: u64, status: ibv_wc_status) {
        if status != IBV_WC_WR_FLUSH_ERR {
            self.first_failure.get_or_insert(wr_id);
        }
    }

    /// Takes the oldest send's position in its ring and the bytes that it has moved. Once those
    /// have stood still for a while, it says for how long, one time.
    pub fn note_oldest_send(&mut self, oldest: Option<(u32, u32)>) -> Option<Duration> {
        let before = self.oldest_send.take();
        let (position, steps) = oldest.map(|(at, bytes)| (at, bytes / PROGRESS_STEP))?;
        let unmoved = before.filter(|seen| seen.position == position && seen.steps >= steps);
        let seen = self
            .oldest_send
            .insert(unmoved.unwrap_or_else(|| LastProgress {
                position,
                steps,
                since: Instant::now(),
                is_reported: false,
            }));
        let waited = seen.since.elapsed();
        (waited >= STALL && !std::mem::replace(&mut seen.is_reported, true)).then_some(waited)
    }
}
