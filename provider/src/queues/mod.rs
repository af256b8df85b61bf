//! The data path: what posting and polling do, for every driver. A QP, an SRQ or a CQ owns these
//! queues, and they know nothing of it.
//!
//! A post is compiled as one function, by the `inline(always)` on its steps here and in the
//! drivers. Without them an rxe send takes half as many instructions again, and a receive three
//! quarters. Compiling the rare cases apart saves a fifth of each. Counted by callgrind, on x86-64.

mod batch;
mod current;
mod late_flush;
mod members;
mod poll;
mod receive;
mod send;

pub use self::current::DEVICE_CLOCK;
pub use self::members::{FlushState, Member, Members, Side};
pub use self::poll::{CompletionQueue, Polled};
pub use self::receive::ReceiveQueue;
pub use self::send::{Draft, SendQueue, Sender};
use crate::abi::verbs::Sge;
use crate::error::{Error, Result};

/// A linked list of work requests, from the one at hand on.
pub trait WorkRequest {
    fn next(&self) -> Option<&Self>;
    fn wr_id(&self) -> u64;
    /// `num_sge` is checked against the queue's `limit`, called `field`, before the list is read.
    fn sges(&self, limit: u32, field: &'static str) -> Result<&[Sge]>;
}

/// What became of a list.
pub struct Posted<'a, W> {
    /// The request that was refused, and why. Those before it run; it and the rest never do.
    pub refused: Option<(&'a W, Error)>,
    /// If the QP has failed, the requests will not complete until it is flushed again.
    pub may_need_flush: bool,
}

impl<'a, W> Posted<'a, W> {
    fn nothing(first: &'a W, error: Error) -> Self {
        Self {
            refused: Some((first, error)),
            may_need_flush: false,
        }
    }
}
