//! The data path: what posting and polling do, for every driver. A QP, an SRQ or a CQ owns these
//! queues, and they know nothing of it.
//!
//! A step, here or in a driver, has `inline(always)` only if that saves a tenth of its call's
//! instructions. The figure beside it is callgrind's, for rxe on x86-64, without that one attribute.
//! Compiling the rare cases apart saves a fifth of a post.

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
