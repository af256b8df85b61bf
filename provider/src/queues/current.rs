//! The completion that `ibv_start_poll` or `ibv_next_poll` took last.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use nix::time::ClockId;

use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::kernel;

/// The device's clock: nanoseconds that are never stepped.
pub const DEVICE_CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;

/// What the `ibv_wc_read_*` calls read. They take no lock; out of turn they get stale numbers and
/// nothing worse.
#[derive(Default)]
pub struct Current {
    pub opcode: AtomicU32,
    pub vendor_err: AtomicU32,
    pub byte_len: AtomicU32,
    pub imm_data: AtomicU32,
    pub qp_num: AtomicU32,
    pub src_qp: AtomicU32,
    pub wc_flags: AtomicU32,
    pub sl: AtomicU32,
    pub device_time: AtomicU64,
    pub wall_time: AtomicU64,
    /// The bits of the CQ's `wc_flags` that say which clocks to read.
    wanted: u32,
}

impl Current {
    pub(super) fn new(wc_flags: u32) -> Self {
        Self {
            wanted: wc_flags
                & (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
                    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK),
            ..Default::default()
        }
    }

    #[inline]
    pub(super) fn set(&self, cqe: &Completion) {
        macro_rules! store {
            ($($field:ident),*) => { $(self.$field.store(cqe.$field.into(), Relaxed);)* };
        }
        store!(
            opcode, vendor_err, byte_len, imm_data, qp_num, src_qp, wc_flags, sl
        );
        if self.wanted != 0 {
            self.read_clocks();
        }
    }

    #[cold]
    fn read_clocks(&self) {
        if self.wanted & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0 {
            self.device_time.store(kernel::now(DEVICE_CLOCK), Relaxed);
        }
        if self.wanted & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK != 0 {
            let now = kernel::now(ClockId::CLOCK_REALTIME);
            self.wall_time.store(now, Relaxed);
        }
    }
}
