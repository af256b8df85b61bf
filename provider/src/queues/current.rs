//! The completion that `ibv_start_poll` or `ibv_next_poll` took last.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::time::ClockId;
use zerocopy::FromBytes;

use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::kernel;

/// The device's clock: nanoseconds that are never stepped.
pub const DEVICE_CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;

/// What the `ibv_wc_read_*` calls read. They take no lock; out of turn they get stale numbers and
/// nothing worse.
#[derive(Default)]
pub struct Current {
    words: [AtomicU64; 6],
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
    pub(super) fn set(&self, cqe: Completion) {
        let words: [u64; 6] = zerocopy::transmute!(cqe);
        (self.words.iter().zip(words)).for_each(|(place, word)| place.store(word, Relaxed));
    }

    pub(super) fn get(&self) -> Completion {
        zerocopy::transmute!(self.words.each_ref().map(|word| word.load(Relaxed)))
    }

    /// The field at `OFFSET` of a [`Completion`].
    #[inline]
    pub fn field<const OFFSET: usize, T: FromBytes + Default>(&self) -> T {
        let bytes = self.words[OFFSET / 8].load(Relaxed).to_ne_bytes();
        T::read_from_prefix(&bytes[OFFSET % 8..]).map_or_else(|_| T::default(), |(field, _)| field)
    }

    #[inline]
    pub(super) fn stamp(&self) {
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
