//! Posting receives, to a QP or to an SRQ.

use super::{Posted, WorkRequest};
use crate::abi::verbs::Sge;
use crate::driver::ReceiveRing;
use crate::error::{Errno, Result};
use crate::request::total_length;
use crate::ring::{Lock, Sharing};

pub struct ReceiveQueue<R>(Lock<Receiver<R>>);

struct Receiver<R> {
    /// None for a QP that has no receive queue of its own.
    ring: Option<R>,
    max_sge: u32,
    in_reset: bool,
}

impl<R: ReceiveRing> ReceiveQueue<R> {
    pub fn new(ring: Option<R>, max_sge: u32, in_reset: bool, sharing: Sharing) -> Self {
        let receiver = Receiver {
            ring,
            max_sge,
            in_reset,
        };
        Self(Lock::new(receiver, sharing))
    }

    /// `max_sge` is what the program knows the limit as.
    #[inline]
    pub fn post<'a, W: WorkRequest>(&self, first: &'a W, max_sge: &'static str) -> Posted<'a, W> {
        match first.next() {
            // Compiled apart, with no loop.
            None => self.post_each(first, |_| None, max_sge),
            Some(_) => self.post_list(first, max_sge),
        }
    }

    #[inline(never)]
    fn post_list<'a, W: WorkRequest>(&self, first: &'a W, max_sge: &'static str) -> Posted<'a, W> {
        self.post_each(first, W::next, max_sge)
    }

    #[inline(always)] // or a receive takes 16% more instructions
    fn post_each<'a, W: WorkRequest>(
        &self,
        first: &'a W,
        next: impl Fn(&'a W) -> Option<&'a W>,
        max_sge: &'static str,
    ) -> Posted<'a, W> {
        let mut receiver = self.0.lock();
        let (mut wr, mut may_need_flush) = (first, false);
        let refused = loop {
            match receiver.push(wr, max_sge) {
                Ok(was_empty) => may_need_flush |= was_empty,
                Err(error) => break Some((wr, error)),
            }
            let Some(next) = next(wr) else { break None };
            wr = next;
        };
        Posted {
            refused,
            may_need_flush,
        }
    }

    /// Runs `wipe` while no post is under way. If it succeeds, `refuses_posts` holds from then on.
    pub fn reset(&self, refuses_posts: bool, wipe: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut receiver = self.0.lock();
        wipe().map(|()| receiver.in_reset = refuses_posts)
    }

    pub fn leave_reset(&self) {
        self.0.lock().in_reset = false;
    }

    pub fn with_ring<T>(&self, work: impl FnOnce(&mut R) -> Result<T>) -> Result<T> {
        work(self.0.lock().ring.as_mut().ok_or(Errno::EINVAL)?)
    }
}

impl<R: ReceiveRing> Receiver<R> {
    /// Tells whether the ring was empty.
    #[inline(always)] // or a receive takes 19% more instructions
    fn push(&mut self, wr: &impl WorkRequest, max_sge: &'static str) -> Result<bool> {
        require!(
            !self.in_reset,
            EINVAL,
            "the QP is in RESET; move it to INIT before posting receives"
        );
        let ring = self.ring.as_mut().ok_or(Errno::ENOMEM)?;
        match wr.sges(self.max_sge, max_sge)? {
            // Compiled apart, with no loops.
            [only] => push_sges(ring, wr.wr_id(), std::slice::from_ref(only)),
            sges => push_many_sges(ring, wr.wr_id(), sges),
        }
    }
}

/// Its unrolled loops would treble the size of every post.
#[inline(never)]
fn push_many_sges(ring: &mut impl ReceiveRing, wr_id: u64, sges: &[Sge]) -> Result<bool> {
    push_sges(ring, wr_id, sges)
}

#[inline(always)] // or a receive takes 44% more instructions
fn push_sges(ring: &mut impl ReceiveRing, wr_id: u64, sges: &[Sge]) -> Result<bool> {
    let total = total_length(sges);
    require!(
        total <= u32::MAX.into(),
        EINVAL,
        "the SGEs add up to {total} bytes, which is 4 GiB or more"
    );
    // A buffer may be longer than any message, but the kernel counts in an `int`.
    ring.push(wr_id, sges, total.min(i32::MAX as u64) as u32)
}
