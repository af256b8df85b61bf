//! Posting receives, to a QP or to an SRQ.

use std::sync::atomic::Ordering::Relaxed;

use super::members::Side;
use super::qp::Qp;
use super::srq::Srq;
use crate::abi::sys::IBV_QPS_RESET;
use crate::abi::verbs::Sge;
use crate::driver::{Driver, ReceiveRing};
use crate::error::{Errno, Error, Result};
use crate::explain;
use crate::placement::keep_on_one_page;
use crate::request::{check_count, total_length};

/// A linked list of work requests, from the one at hand on.
pub trait Listed {
    fn next(&self) -> Option<&Self>;
    fn wr_id(&self) -> u64;
    fn num_sge(&self) -> i32;
    /// Some if the list is one request, which has one SGE.
    fn sole_sge(&self) -> Option<Sge>;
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

    /// Tells whether the ring was empty. The count of `sges` has been checked.
    #[inline(always)]
    fn push(&mut self, wr_id: u64, sges: &[Sge]) -> Result<bool> {
        let total = total_length(sges);
        require!(
            total <= u32::MAX.into(),
            EINVAL,
            "the SGEs add up to {total} bytes, which is 4 GiB or more"
        );
        // A buffer may be longer than any message, but the kernel counts in an `int`.
        let length = total.min(i32::MAX as u64) as u32;
        self.ring
            .as_mut()
            .ok_or(Errno::ENOMEM)?
            .push(wr_id, sges, length)
    }

    #[inline(always)]
    fn try_one(&mut self, wr_id: u64, sge: Sge) -> Option<bool> {
        if self.max_sge == 0 {
            return None;
        }
        self.push(wr_id, &[sge]).ok()
    }

    #[inline(always)]
    fn push_listed(&mut self, wr: &impl Listed, field: &'static str) -> Result<bool> {
        match wr.sges(check_count(wr.num_sge().into(), self.max_sge, field)?)? {
            // Compiled apart, with no loops.
            &[only] => self.push(wr.wr_id(), &[only]),
            sges => self.push(wr.wr_id(), sges),
        }
    }

    /// Sets `found_empty` if a request went into an empty ring.
    #[inline]
    fn post<'a, W: Listed>(
        &mut self,
        first: &'a W,
        field: &'static str,
        found_empty: &mut bool,
    ) -> Posted<'a, W> {
        keep_on_one_page::<11>();
        if let Some(ring) = &mut self.ring {
            ring.recover().map_err(|error| (first, error))?;
        }
        let mut wr = first;
        loop {
            if self.push_listed(wr, field).map_err(|error| (wr, error))? {
                *found_empty = true;
            }
            let Some(next) = wr.next() else { return Ok(()) };
            wr = next;
        }
    }
}

/// What receives are posted to.
pub trait Receiving {
    /// Posts one receive of one SGE, by far the commonest post, if nothing stands in the way. It
    /// makes no call and so needs no stack frame. The result says whether `follow_up` is due; with
    /// None nothing has changed, and `post` will find out why.
    fn try_post_one(&self, wr_id: u64, sge: Sge) -> Option<bool>;
    fn follow_up(&self);
    fn post<'a, W: Listed>(&self, first: &'a W) -> Posted<'a, W>;
}

impl<D: Driver> Qp<D> {
    #[inline(always)]
    fn can_receive(&self) -> bool {
        !D::PROGRAM_SETS_STATE || self.state.load(Relaxed) != IBV_QPS_RESET
    }
}

impl<D: Driver> Receiving for Qp<D> {
    #[inline(always)]
    fn try_post_one(&self, wr_id: u64, sge: Sge) -> Option<bool> {
        let found_empty = self
            .receiver
            .try_lock()
            .filter(|_| self.can_receive())?
            .try_one(wr_id, sge)?;
        Some(self.needs_flush_check(found_empty))
    }

    fn follow_up(&self) {
        self.schedule_flush_check(Side::Receive);
    }

    #[inline(always)]
    fn post<'a, W: Listed>(&self, first: &'a W) -> Posted<'a, W> {
        let mut receiver = self.receiver.lock();
        if !self.can_receive() {
            return Err((
                first,
                error!(
                    EINVAL,
                    "the QP is in RESET; move it to INIT before posting receives"
                ),
            ));
        }
        if self.srq.is_some() {
            return Err((
                first,
                error!(EINVAL, "the QP uses an SRQ; post with ibv_post_srq_recv"),
            ));
        }
        let mut found_empty = false;
        let result = receiver.post(first, "max_recv_sge", &mut found_empty);
        drop(receiver);
        if self.needs_flush_check(found_empty) {
            self.follow_up();
        }
        result.map_err(|(wr, error)| {
            (
                wr,
                explain::full_queue(error, "max_recv_wr", self.cap().max_recv_wr),
            )
        })
    }
}

impl<D: Driver> Receiving for Srq<D> {
    #[inline(always)]
    fn try_post_one(&self, wr_id: u64, sge: Sge) -> Option<bool> {
        self.receiver.try_lock()?.try_one(wr_id, sge).map(|_| false)
    }

    /// An SRQ does not fail with its QPs, so nothing is stranded in it.
    fn follow_up(&self) {}

    #[inline(always)]
    fn post<'a, W: Listed>(&self, first: &'a W) -> Posted<'a, W> {
        let result = self.receiver.lock().post(first, "max_sge", &mut false);
        result.map_err(|(wr, error)| {
            (
                wr,
                explain::full_queue(error, "max_wr", self.capacity.load(Relaxed)),
            )
        })
    }
}
