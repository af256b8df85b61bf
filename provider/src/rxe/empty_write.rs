//! Gives up on a write of no bytes that the peer never answers, as a card does.
//!
//! Programs post one to learn whether a peer is still there; UCX does as it closes an endpoint.
//! With `retry_cnt` 7 rxe would resend it for ever. It is one packet and needs no receive, so
//! while it is the oldest request, nothing but the peer's silence can hold it up.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::wqe::{self, SendQueue, SendSlot};
use crate::abi::rxe::{STATE_PENDING, send::MASK};
use crate::abi::sys::*;
use crate::error::Result;
use crate::kernel;
use crate::ring::locked;

const FOR_EVER: u8 = 7;
/// Short timeouts are meant for cards. Here a live peer may be slow, or not yet in RTR.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct EmptyWrites {
    /// The ring may hold one.
    published: AtomicBool,
    /// The last one that was found at the head of the ring, and when it first was.
    oldest: Mutex<Option<(Identity, u64)>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Identity {
    position: u32,
    wr_id: u64,
    psn: u32,
}

pub fn is_empty_write(slot: SendSlot<'_>) -> bool {
    wqe::head(slot).opcode == IBV_WR_RDMA_WRITE && wqe::send_transfer(slot).length == 0
}

impl EmptyWrites {
    pub fn note_published(&self) {
        self.published.store(true, SeqCst);
    }

    pub fn may_remain(&self) -> bool {
        self.published.load(SeqCst)
    }

    /// Looks through the ring. The flag is cleared first, so that a post meanwhile sets it again.
    pub fn remain(&self, queue: &SendQueue) -> bool {
        let found = self.published.swap(false, SeqCst) && queue.outstanding().any(is_empty_write);
        if found {
            self.note_published();
        }
        found
    }

    pub fn reset(&self) {
        *locked(&self.oldest) = None;
    }

    /// The oldest WQE, if it is an empty write whose retries would have run out by now.
    pub fn overdue<'a>(
        &self,
        queue: &'a SendQueue,
        query: impl FnOnce(u32) -> Result<ib_uverbs_query_qp_resp>,
    ) -> Option<SendSlot<'a>> {
        let position = queue.outgoing().1.get();
        let slot = queue.outstanding().next()?;
        if !is_empty_write(slot) || wqe::progress(slot).state != STATE_PENDING {
            return None;
        }
        let [_, psn]: [u32; 2] = slot.read::<MASK, _>();
        let identity = Identity {
            position,
            wr_id: wqe::head(slot).wr_id,
            psn,
        };
        let (now, mut oldest) = (kernel::coarse_now(), locked(&self.oldest));
        oldest.take_if(|(known, _)| *known != identity);
        let waited =
            Duration::from_nanos(now.saturating_sub(oldest.get_or_insert((identity, now)).1));
        if waited < LEAST_PATIENCE {
            return None;
        }
        let qp = query(IBV_QP_STATE | IBV_QP_RETRY_CNT | IBV_QP_TIMEOUT).ok()?;
        let retries_for_ever =
            u32::from(qp.qp_state) == IBV_QPS_RTS && qp.retry_cnt == FOR_EVER && qp.timeout != 0;
        let each_try = Duration::from_nanos(4096 << qp.timeout.min(31));
        (retries_for_ever && waited >= each_try * (1 + u32::from(FOR_EVER))).then_some(slot)
    }
}
