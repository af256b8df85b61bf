//! Rings the doorbell, and says when a send needs it: it costs some thirty times the rest of a post.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::wqe::{self, STATE_POSTED, SendQueue};
use crate::abi::rxe::{STATE_PENDING, send::PROGRESS};
use crate::abi::sys::{IBV_QPT_RC, ibv_qp_type};
use crate::driver::Published;
use crate::error::{Errno, Error, Result};
use crate::kernel::Kernel;
use crate::ring::from_word;
use crate::ring::order::{Ownership, after_publishing};

pub struct Doorbell {
    kernel: Kernel,
    qp_handle: u32,
    requester: Requester,
    /// The last one failed.
    is_owed: AtomicBool,
}

impl Doorbell {
    pub fn new(kernel: Kernel, qp_handle: u32, requester: Requester) -> Self {
        Self {
            kernel,
            qp_handle,
            requester,
            is_owed: false.into(),
        }
    }

    pub fn ring(&self, queue: &SendQueue) -> Result<Published> {
        match self.kernel.ring_doorbell(self.qp_handle) {
            Ok(()) if self.was_ignored(queue) => Ok(Published::MayNeedFlush),
            Ok(()) => Ok(Published::Running),
            Err(error) => self.owe(error),
        }
    }

    pub fn ring_if_owed(&self) -> Result<()> {
        if !self.is_owed.swap(false, Relaxed) {
            return Ok(());
        }
        (self.kernel.ring_doorbell(self.qp_handle))
            .inspect_err(|_| self.is_owed.store(true, Relaxed))
    }

    /// Such a kernel starts on the oldest WQE inside the doorbell, unless the QP has failed.
    fn was_ignored(&self, queue: &SendQueue) -> bool {
        self.requester == Requester::IgnoresFailedQps
            && (queue.outstanding().next())
                .is_some_and(|oldest| wqe::progress(oldest).state == STATE_POSTED)
    }

    /// A published WQE cannot be taken back, so the post stands unless the device is gone.
    #[cold]
    fn owe(&self, error: Error) -> Result<Published> {
        if error.errno == Errno::EIO {
            return Err(error);
        }
        info!(
            "the doorbell failed and will be rung again: {}",
            error.cause()
        );
        self.is_owed.store(true, Relaxed);
        Ok(Published::MayNeedFlush)
    }
}

/// How the kernel's requester, which works through the send queue, behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requester {
    /// Before Linux 6.1: as `Unproven`, and it leaves a failed QP's new entries where they are.
    IgnoresFailedQps,
    /// The argument in [`Requester::will_reach`] does not hold, or was not checked.
    Unproven,
    /// From Linux 6.12 on: one work item, which the doorbell only schedules.
    Worker,
}

/// The releases of Linux whose sources [`Requester::will_reach`] is argued from. A later one might
/// break the argument and hang sends for good, so it gets every doorbell until it has been read.
const PROVEN: RangeInclusive<(u32, u32)> = (6, 12)..=(7, 2);

impl Requester {
    /// `has_atomic_write` is asked only of an old release. That operation came in Linux 6.2, so
    /// it shows a driver that was backported, as RHEL's is.
    pub fn of(release: (u32, u32), has_atomic_write: impl FnOnce() -> bool) -> Self {
        let unlock_then_lock_is_a_fence =
            cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
        if PROVEN.contains(&release) && unlock_then_lock_is_a_fence {
            Self::Worker
        } else if release >= (6, 1) || has_atomic_write() {
            Self::Unproven
        } else {
            Self::IgnoresFailedQps
        }
    }

    /// Only RC may go without. A requester with too many packets in flight sets `need_req_skb`
    /// with no lock held, and if all were freed just before, no destructor sees the flag. On RC an
    /// acknowledgement or the retry timer runs it again; on UC and UD only the next doorbell does.
    pub fn may_skip_doorbells(self, qp_type: ibv_qp_type) -> bool {
        self == Self::Worker && qp_type == IBV_QPT_RC
    }

    /// Whether the kernel is bound to reach the entries just published, `first` up to `end`,
    /// without a doorbell. A `Worker` is, if it has yet to finish with the entry before them.
    ///
    /// The argument is for `rxe_req.c`, `rxe_comp.c` and `rxe_task.c` of Linux 6.12 and 7.2, which
    /// agree on all of it. Call the earlier entry P. Either P's poster rings, now or once it has
    /// released the lock, or it found the same of the entry before P; so a run of `rxe_sender` is
    /// owed to P. We store the producer index, fence, and load P's state and the consumer index.
    ///
    /// - **Running.** When the requester finishes with P it stores a state of `pending` or later
    ///   and returns 0, so `do_task` calls it again. That call takes `state_lock` before
    ///   `__req_next_wqe` loads the producer index, and an unlock followed by a lock is a full
    ///   barrier on x86-64 and aarch64. If we did not see its store, it sees ours.
    /// - **Waiting at P** for a fence, a read or atomic credit, the PSN window or socket buffers.
    ///   A doorbell would only run into the same wait. What ends it (`do_complete`, `complete_ack`,
    ///   an acknowledgement) runs the requester again: the first case.
    /// - **Retries and RNR waits.** `req_retry` sets entries back to `posted`, from inside the
    ///   requester, which then sends them again: the first case. During an RNR wait the requester
    ///   goes on with new entries, so P is `pending` and we ring; the timer schedules the retry.
    /// - **A drained send queue.** In SQD the requester stops, and going back to RTS does not
    ///   restart it. So `RxeQp::modify` rings after every move to RTS with entries waiting.
    /// - **The move to ERR** schedules the worker. `flush_send_queue` leaves states as they are
    ///   and advances the consumer index, which is why we also require P to be in the ring. It may
    ///   miss our store. But the requester, which runs first in each pass, fails any entry it
    ///   finds and calls `rxe_qp_error`, which arms the task for one more pass under its lock; and
    ///   an entry that it did not find has a doorbell owed to it. That later pass sees our store.
    /// - **RESET** empties the ring, so P is not in it and we ring.
    ///
    /// Linux 5.10 and 6.1 run the requester inside the doorbell and the completer apart from it,
    /// with no lock around the wait flags that they share, and roll an entry's state back when
    /// sending fails. There a later doorbell may be all that restarts the queue: always ring.
    pub fn will_reach(queue: &SendQueue, first: u32, end: u32) -> bool {
        after_publishing(|| {
            let previous = queue.slot(first.wrapping_sub(1));
            let [_, state] = from_word::<[u32; 2]>(Ownership(previous.word::<PROGRESS>()).get());
            let waiting = queue.distance(queue.outgoing().1.get(), end);
            state < STATE_PENDING && waiting > queue.distance(first, end)
        })
    }
}
