//! The `ibv_wr_*` calls, as a transaction. The send queue's lock is parked from start to end, so
//! calls from another thread, or outside a batch, find no batch and change nothing. Inside one the
//! first error sticks, and then none of its requests run.

use super::send::{Draft, SendQueue, Sender, Stage, ring_doorbell_if_needed};
use crate::driver::{Driver, SendRing};
use crate::error::{Error, Result};
use crate::request::Request;

impl<D: Driver> Sender<D> {
    #[cold]
    #[inline(never)]
    fn fail_batch(&mut self, error: Error) {
        if self.batch.stage != Stage::Failed {
            (self.batch.stage, self.batch.error) = (Stage::Failed, Some(error));
        }
    }

    /// Returns the stage that the batch was at, with its last request finished.
    #[inline]
    fn finish_draft(&mut self) -> Stage {
        if self.batch.stage == Stage::Drafting
            && let Err(error) = self.finish(self.batch.draft)
        {
            self.fail_batch(error);
        }
        self.batch.stage
    }

    fn abandon_batch(&mut self) -> Option<Error> {
        self.ring.discard();
        self.batch.stage = Stage::Closed;
        self.batch.error.take()
    }
}

impl<D: Driver> SendQueue<D> {
    /// Runs `wipe` while no post is under way. An open batch loses what it has written, and fails.
    pub fn reset(&self, wipe: impl FnOnce() -> Result<()>) -> Result<()> {
        self.sender.lock_or_parked(|sender| {
            wipe()?;
            if sender.batch.stage != Stage::Closed {
                sender.fail_batch(error!(EINVAL, "the QP was moved to RESET during the batch"));
            }
            Ok(())
        })
    }

    pub fn start_batch(&self) {
        match self.sender.lock_unless_parked() {
            Some(mut sender) => {
                sender.batch.stage = Stage::Empty;
                sender.park();
            }
            None => self.refuse_in_batch(error!(EINVAL, "ibv_wr_start was called inside a batch")),
        }
    }

    /// Fails the open batch, if this thread has one.
    #[cold]
    pub fn refuse_in_batch(&self, error: Error) {
        self.sender.while_parked(|sender| sender.fail_batch(error));
    }

    /// Begins the batch's next request.
    #[inline]
    pub fn add_request(&self, describe: impl FnOnce() -> Result<Request>) {
        self.sender.while_parked(|sender| {
            if sender.finish_draft() == Stage::Failed {
                return;
            }
            match describe().and_then(|request| sender.begin(request)) {
                Ok(draft) => (sender.batch.stage, sender.batch.draft) = (Stage::Drafting, draft),
                Err(error) => sender.fail_batch(error),
            }
        });
    }

    /// Adds to the batch's last request.
    #[inline]
    pub fn amend_request(&self, step: impl FnOnce(&mut Sender<D>, &mut Draft) -> Result<()>) {
        self.sender.while_parked(|sender| {
            let mut draft = sender.batch.draft;
            let result = match sender.batch.stage {
                Stage::Drafting => step(sender, &mut draft),
                _ => Err(error!(EINVAL, "a setter was called before any operation")),
            };
            match result {
                Ok(()) => sender.batch.draft = draft,
                Err(error) => sender.fail_batch(error),
            }
        });
    }

    /// The result says whether the requests may need a flush.
    pub fn complete_batch(&self, driver: &D::Qp) -> Result<bool> {
        let mut sender = (self.sender.resume())
            .ok_or_else(|| error!(EINVAL, "this thread has no batch open: call ibv_wr_start"))?;
        if sender.finish_draft() != Stage::Drafting {
            return sender.abandon_batch().map_or(Ok(false), Err);
        }
        self.check_can_send()
            .inspect_err(|_| drop(sender.abandon_batch()))?;
        sender.batch.stage = Stage::Closed;
        let published = sender.ring.publish();
        drop(sender);
        ring_doorbell_if_needed(driver, published?)
    }

    pub fn abort_batch(&self) {
        if let Some(mut sender) = self.sender.resume() {
            sender.abandon_batch();
        }
    }
}
