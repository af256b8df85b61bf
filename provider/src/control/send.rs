//! Posting sends. `ibv_post_send` takes each request through the steps of [`Sender`] at once;
//! the `ibv_wr_*` calls, in `batch`, take it through the same steps one call at a time.

use std::sync::atomic::Ordering::Relaxed;

use triomphe::Arc;

use super::batch::Batch;
use super::members::Side;
use super::pd::Pd;
use super::qp::Qp;
use super::receive::Posted;
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE};
use crate::driver::{Address, Driver, Published, QpWatch, SendRing};
use crate::error::{Error, Result};
use crate::explain::names;
use crate::request::{
    Limits, Opcodes, Request, check_message_length, check_operand_length, total_length,
};

pub struct Sender<D: Driver> {
    pub(super) ring: D::Sends,
    pub limits: Limits,
    pub(super) batch: Batch,
    pd: Arc<Pd<D>>,
}

/// A request that is begun and not yet finished.
#[derive(Clone, Copy, Default)]
pub struct Draft {
    opcode: u32,
    length: u32,
    fenced: bool,
    /// A buffer given now would be ignored: the operation has none, or has its data already.
    pub sealed: bool,
    pub lacks_destination: bool,
}

impl<D: Driver> Sender<D> {
    pub fn new(ring: D::Sends, limits: Limits, pd: Arc<Pd<D>>) -> Self {
        Self {
            ring,
            limits,
            batch: Batch::default(),
            pd,
        }
    }

    #[inline(always)]
    pub fn begin(&mut self, request: Request) -> Result<Draft> {
        let request = self.limits.check_request(request)?;
        self.ring.begin(&request)?;
        Ok(Draft {
            opcode: request.opcode,
            length: 0,
            fenced: request.flags & IBV_SEND_FENCE != 0,
            sealed: Opcodes::BUFFERLESS.contains(request.opcode),
            lacks_destination: self.limits.qp_type == IBV_QPT_UD,
        })
    }

    #[inline(always)]
    pub fn set_destination(
        &mut self,
        draft: &mut Draft,
        address: &Address,
        qp_num: u32,
        qkey: u32,
    ) -> Result<()> {
        require!(
            self.limits.qp_type == IBV_QPT_UD,
            EINVAL,
            "only a UD QP takes an address handle"
        );
        self.ring.set_destination(address, qp_num, qkey);
        draft.lacks_destination = false;
        Ok(())
    }

    /// The count of `sges` has been checked.
    #[inline(always)]
    pub fn set_sges(&mut self, draft: &mut Draft, sges: &[Sge]) -> Result<()> {
        draft.length = check_message_length(total_length(sges))?;
        if draft.opcode == WR_ATOMIC_WRITE {
            return self.set_atomic_write_value(*draft, sges);
        }
        self.ring.set_sges(sges, draft.length)
    }

    /// `length` is the sum of the parts, which are not read unless it fits.
    #[inline(always)]
    pub fn set_inline<'a>(
        &mut self,
        draft: &mut Draft,
        length: u64,
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Result<()> {
        draft.length = self.limits.check_inline(draft.opcode, length)?;
        self.ring.set_inline(parts, draft.length)
    }

    /// The kernel takes an atomic write's value from the entry, never from an SGE.
    #[cold]
    #[inline(never)]
    fn set_atomic_write_value(&mut self, draft: Draft, sges: &[Sge]) -> Result<()> {
        check_operand_length(draft.opcode, draft.length)?;
        require!(
            !draft.fenced,
            EINVAL,
            "an atomic write's value is read when it is posted, so it cannot wait for a fence"
        );
        let mut value = [0; 8];
        let mut rest = &mut value[..];
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            let part = rest
                .split_off_mut(..sge.length as usize)
                .unwrap_or_default();
            self.pd
                .context
                .read_registered(self.pd.handle(), *sge, part)?;
        }
        self.ring
            .set_inline(std::iter::once(&value[..]), draft.length)
    }

    #[inline(always)]
    pub fn finish(&mut self, draft: Draft) -> Result<()> {
        require!(
            !draft.lacks_destination,
            EINVAL,
            "a UD send needs ibv_wr_set_ud_addr"
        );
        check_operand_length(draft.opcode, draft.length)?;
        self.ring.finish();
        Ok(())
    }
}

impl<D: Driver> Qp<D> {
    /// `stage` takes one request through the steps, and gives the next one.
    #[inline(always)]
    pub fn post_send<'a, W>(
        &self,
        first: &'a W,
        stage: impl Fn(&mut Sender<D>, &'a W) -> Result<Option<&'a W>>,
    ) -> Posted<'a, W> {
        let at_first = |error| (first, error);
        let mut sender = self
            .sender
            .lock_unless_parked()
            .ok_or_else(inside_own_batch)
            .map_err(at_first)?;
        self.check_can_send().map_err(at_first)?;
        let mut wr = first;
        let result = loop {
            match stage(&mut sender, wr) {
                Ok(Some(next)) => wr = next,
                Ok(None) => break Ok(()),
                Err(error) if std::ptr::eq(wr, first) => return Err((wr, error)),
                Err(error) => break Err((wr, error)),
            }
        };
        let published = sender.ring.publish();
        drop(sender);
        published
            .and_then(|published| self.see_through(published))
            .map_err(at_first)?;
        result
    }

    #[inline(always)]
    pub(super) fn check_can_send(&self) -> Result<()> {
        let state = self.state.load(Relaxed);
        require!(
            !D::PROGRAM_SETS_STATE || state >= IBV_QPS_RTS,
            EINVAL,
            "the QP is in {}; move it to RTS before posting sends",
            names::state(state)
        );
        Ok(())
    }

    /// Does what is left once the queue is unlocked, so that other threads can post meanwhile.
    #[inline(always)]
    pub(super) fn see_through(&self, mut published: Published) -> Result<()> {
        if published == Published::NeedDoorbell {
            published = self.ring_doorbell()?;
        }
        if self.needs_flush_check(published == Published::MaybeStranded) {
            self.schedule_flush_check(Side::Send);
        }
        Ok(())
    }

    #[inline(never)]
    fn ring_doorbell(&self) -> Result<Published> {
        self.watch.ring_doorbell()
    }
}

fn inside_own_batch() -> Error {
    error!(
        EINVAL,
        "this thread has a batch open on the QP; end it with ibv_wr_complete first"
    )
}
