//! `ibv_poll_cq`, and what every way of polling does with an error completion.

use std::mem::MaybeUninit;

use super::cq::Cq;
use crate::abi::sys::IBV_WC_SUCCESS;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, CqWatch, Driver};
use crate::error::Result;
use crate::ring::Filling;

/// What a poll took. If there are errors among them, `Cq::note_failures` is due.
pub struct Taken<'a> {
    pub completions: &'a mut [Completion],
    pub has_failures: bool,
}

impl<D: Driver> Cq<D> {
    /// False if a poll has only the ring to see to.
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.members.needs_attention()
    }

    /// Takes no lock. It means nothing while the CQ needs attention.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.watch.is_empty()
    }

    /// Polls a CQ that needs no attention, with no call. None, and nothing done, if it is locked.
    #[inline(always)]
    pub fn try_poll<'a>(
        &self,
        out: &'a mut [MaybeUninit<Completion>],
    ) -> Option<Result<Taken<'a>>> {
        Some(take(&mut *self.ring.try_lock()?, out))
    }

    pub fn poll<'a>(&self, out: &'a mut [MaybeUninit<Completion>]) -> Result<Taken<'a>> {
        let taken = self.with_ring(|ring| ring.recover().and_then(|()| take(ring, out)))?;
        if taken.completions.is_empty() {
            self.members.after_empty_poll();
        }
        Ok(taken)
    }

    #[cold]
    #[inline(never)]
    pub fn note_failures(&self, completions: &mut [Completion]) {
        for failed in completions {
            if failed.status != IBV_WC_SUCCESS
                && let Some(qp) = self.members.find(failed.qp_num)
            {
                qp.diagnose(failed);
                qp.saw_failure();
            }
        }
    }
}

#[inline(always)]
fn take<'a>(
    ring: &mut impl CompletionRing,
    out: &'a mut [MaybeUninit<Completion>],
) -> Result<Taken<'a>> {
    let (limit, mut out, mut statuses) = (out.len(), Filling::new(out), 0);
    ring.take(
        limit,
        #[inline(always)]
        |_, completion| {
            statuses |= completion.status;
            out.push(completion);
        },
    )?;
    Ok(Taken {
        completions: out.filled(),
        has_failures: statuses != IBV_WC_SUCCESS,
    })
}
