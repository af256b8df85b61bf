//! Posting receives, to a QP or to an SRQ.

use std::sync::atomic::Ordering::Relaxed;

use super::poll::interrupted;
use super::qp::Qp;
use super::srq::Srq;
use super::stranded::Side;
use crate::abi::sys::IBV_QPS_RESET;
use crate::abi::verbs::Sge;
use crate::driver::{Driver, ReceiveRing};
use crate::error::{Error, Result};
use crate::request::{check_count, total_length};

/// A linked list of work requests, from the one at hand on.
pub trait Listed {
    fn next(&self) -> Option<&Self>;
    fn wr_id(&self) -> u64;
    fn num_sge(&self) -> i32;
    /// `count` is `num_sge`, once that has been checked.
    fn sges(&self, count: usize) -> Result<&[Sge]>;
}

/// The request that was refused, and why. Those before it run; it and the rest never do.
pub type Posted<'a, W> = std::result::Result<(), (&'a W, Error)>;

pub struct Receiver<D: Driver> {
    /// None for a QP that has no receive queue of its own.
    pub(super) ring: Option<D::Receives>,
    max_sge: u32,
}

impl<D: Driver> Receiver<D> {
    pub fn new(ring: Option<D::Receives>, max_sge: u32) -> Self {
        Self { ring, max_sge }
    }

    /// Sets `found_empty` if a request went into an empty ring.
    #[inline(always)]
    fn post<'a, W: Listed>(
        &mut self,
        first: &'a W,
        field: &'static str,
        found_empty: &mut bool,
    ) -> Posted<'a, W> {
        let Some(ring) = &mut self.ring else {
            return Err((
                first,
                error!(ENOMEM, "the QP was created with a max_recv_wr of 0"),
            ));
        };
        let mut push = |wr: &W| {
            let sges = wr.sges(check_count(wr.num_sge().into(), self.max_sge, field)?)?;
            // A buffer may be longer than any message, but the kernel counts in an `int`.
            ring.push(
                wr.wr_id(),
                sges,
                total_length(sges).min(i32::MAX as u64) as u32,
            )
        };
        let mut wr = first;
        loop {
            *found_empty |= push(wr).map_err(|error| (wr, error))?;
            let Some(next) = wr.next() else { return Ok(()) };
            wr = next;
        }
    }
}

impl<D: Driver> Qp<D> {
    #[inline(always)]
    pub fn post_recv<'a, W: Listed>(&self, first: &'a W) -> Posted<'a, W> {
        let mut receiver = self.receiver.lock().ok_or_else(|| (first, interrupted()))?;
        if D::PROGRAM_SETS_STATE && self.state.load(Relaxed) == IBV_QPS_RESET {
            return Err((
                first,
                error!(
                    EINVAL,
                    "the QP is in RESET; move it to INIT before posting receives"
                ),
            ));
        }
        if receiver.ring.is_none() && self.srq.is_some() {
            return Err((
                first,
                error!(EINVAL, "the QP uses an SRQ; post with ibv_post_srq_recv"),
            ));
        }
        let mut found_empty = false;
        let result = receiver.post(first, "max_recv_sge", &mut found_empty);
        drop(receiver);
        self.after_post(Side::Receive, found_empty);
        result
    }
}

impl<D: Driver> Srq<D> {
    #[inline(always)]
    pub fn post_recv<'a, W: Listed>(&self, first: &'a W) -> Posted<'a, W> {
        self.receiver
            .lock()
            .ok_or_else(|| (first, interrupted()))?
            .post(first, "max_sge", &mut false)
    }
}
