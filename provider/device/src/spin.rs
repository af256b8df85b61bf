//! Whether the device looks for the next message without sleeping. Commands and events come in
//! bursts, and waking an idle processor costs more than most of them.

use std::time::{Duration, Instant};

/// Messages that are further apart than this are no burst.
const BURST_GAP: Duration = Duration::from_micros(250);

#[derive(Default)]
pub struct Spin {
    last_message: Option<Instant>,
    in_burst: bool,
}

impl Spin {
    pub fn note_message(&mut self) {
        let now = Instant::now();
        self.in_burst = (self.last_message.replace(now)).is_some_and(|last| now - last < BURST_GAP);
    }

    /// If so, this first lets anything else run that wants the processor.
    pub fn goes_on(&mut self) -> bool {
        self.in_burst = self.in_burst
            && self
                .last_message
                .is_some_and(|last| last.elapsed() < BURST_GAP);
        if self.in_burst {
            std::thread::yield_now();
        }
        self.in_burst
    }
}
