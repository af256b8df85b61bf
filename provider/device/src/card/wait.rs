//! Why a QP's oldest request cannot go on yet.

use std::time::Instant;

use ferroce_engine::sync::Consumer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    NoAnswer,
    NoReceive,
    Held(Consumer),
    Poller,
}

/// Since when the request at `index` has waited.
#[derive(Clone, Copy)]
pub struct Wait {
    pub reason: Reason,
    pub index: u32,
    pub since: Instant,
}
