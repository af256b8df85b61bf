//! The `ibv_wr_*` calls, as a transaction. The send queue's lock is parked from start to end, so
//! calls from another thread, or outside a batch, find no batch and change nothing. Inside one the
//! first error sticks, and then none of its requests run.

use super::qp::Qp;
use super::send::{Draft, Sender};
use crate::driver::{Driver, SendRing};
use crate::error::{Error, Result};
use crate::request::{Operands, Request};

#[derive(Default)]
pub struct Batch {
    stage: Stage,
    draft: Draft,
    error: Option<Error>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Closed,
    Empty,
    /// `draft` is the last request, which setters may still add to.
    Drafting,
    Failed,
}

impl<D: Driver> Sender<D> {
    #[cold]
    #[inline(never)]
    fn fail_batch(&mut self, error: Error) {
        if self.batch.stage != Stage::Failed {
            (self.batch.stage, self.batch.error) = (Stage::Failed, Some(error));
        }
    }

    /// The QP was reset, which wiped whatever an open batch had written.
    pub(super) fn spoil_batch(&mut self) {
        if self.batch.stage != Stage::Closed {
            self.fail_batch(error!(EINVAL, "the QP was moved to RESET during the batch"));
        }
    }

    /// Returns the stage that the batch was at, with its last request finished.
    #[inline(always)]
    fn finish_draft(&mut self) -> Stage {
        if self.batch.stage == Stage::Drafting
            && let Err(error) = self.finish(self.batch.draft)
        {
            self.fail_batch(error);
        }
        self.batch.stage
    }

    #[inline(always)]
    fn abandon_batch(&mut self) -> Option<Error> {
        self.ring.discard();
        self.batch.stage = Stage::Closed;
        self.batch.error.take()
    }
}

impl<D: Driver> Qp<D> {
    #[inline(always)]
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

    /// Begins the batch's next request. `describe` gives its immediate or key, and its operands.
    #[inline(always)]
    pub fn add_request(&self, opcode: u32, describe: impl FnOnce() -> Result<(u32, Operands)>) {
        self.sender.while_parked(
            #[inline(always)]
            |sender| {
                if sender.finish_draft() == Stage::Failed {
                    return;
                }
                let (wr_id, flags) = self.public.next_request();
                let begun = match describe() {
                    Ok((word, operands)) => sender.begin(Request {
                        wr_id,
                        opcode,
                        flags,
                        word,
                        operands,
                    }),
                    Err(error) => Err(error),
                };
                match begun {
                    Ok(draft) => {
                        (sender.batch.stage, sender.batch.draft) = (Stage::Drafting, draft)
                    }
                    Err(error) => sender.fail_batch(error),
                }
            },
        );
    }

    /// Adds to the batch's last request.
    #[inline(always)]
    pub fn amend_request(&self, step: impl FnOnce(&mut Sender<D>, &mut Draft) -> Result<()>) {
        self.sender.while_parked(
            #[inline(always)]
            |sender| {
                let mut draft = sender.batch.draft;
                let result = match sender.batch.stage {
                    Stage::Drafting => step(sender, &mut draft),
                    _ => Err(error!(EINVAL, "a setter was called before any operation")),
                };
                match result {
                    Ok(()) => sender.batch.draft = draft,
                    Err(error) => sender.fail_batch(error),
                }
            },
        );
    }

    #[inline(always)]
    pub fn complete_batch(&self) -> Result<()> {
        let mut sender = (self.sender.resume())
            .ok_or_else(|| error!(EINVAL, "this thread has no batch open: call ibv_wr_start"))?;
        if sender.finish_draft() != Stage::Drafting {
            return sender.abandon_batch().map_or(Ok(()), Err);
        }
        self.check_can_send()
            .inspect_err(|_| drop(sender.abandon_batch()))?;
        sender.batch.stage = Stage::Closed;
        let published = sender.ring.publish();
        drop(sender);
        self.see_through(published?)
    }

    pub fn abort_batch(&self) {
        if let Some(mut sender) = self.sender.resume() {
            sender.abandon_batch();
        }
    }
}
