//! Posting sends. `ibv_post_send` takes each request through the steps of [`Sender`] at once;
//! the `ibv_wr_*` calls, in `batch`, take it through the same steps one call at a time.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use triomphe::Arc;

use super::Posted;
use crate::abi::names;
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE};
use crate::driver::{Address, Driver, DriverQp, Published, SendRing};
use crate::error::{Error, Result};
use crate::explain;
use crate::kernel;
use crate::regions::Regions;
use crate::request::{
    Limits, Opcodes, Request, check_message_length, check_operand_length, total_length,
};
use crate::ring::{Lock, Sharing};

pub struct SendQueue<D: Driver> {
    pub(super) sender: Lock<Sender<D>>,
    /// The state that the program last set. The QP may have failed since.
    state: AtomicU32,
}

/// Validates requests and has the driver write them.
pub struct Sender<D: Driver> {
    pub(super) ring: D::Sends,
    pub limits: Limits,
    pub(super) batch: Batch,
    /// For the value of an atomic write.
    regions: Arc<Regions>,
    pd: u32,
}

/// The state of the `ibv_wr_*` calls.
#[derive(Default)]
pub struct Batch {
    pub(super) stage: Stage,
    pub(super) draft: Draft,
    pub(super) error: Option<Error>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Closed,
    Empty,
    /// `draft` is the last request, which setters may still add to.
    Drafting,
    Failed,
}

/// A request that is begun and not yet finished.
#[derive(Clone, Copy, Default)]
pub struct Draft {
    opcode: u32,
    length: u32,
    fenced: bool,
    /// A buffer given now would be ignored: the operation has none, or has its data already.
    pub ignores_data: bool,
    pub lacks_destination: bool,
}

impl<D: Driver> Sender<D> {
    pub fn new(ring: D::Sends, limits: Limits, regions: Arc<Regions>, pd: u32) -> Self {
        Self {
            ring,
            limits,
            batch: Batch::default(),
            regions,
            pd,
        }
    }

    #[inline(always)] // or a send takes 22% more instructions
    pub fn begin(&mut self, request: Request) -> Result<Draft> {
        let request = self.limits.check_request(request)?;
        self.ring.begin(&request)?;
        Ok(Draft {
            opcode: request.opcode,
            length: 0,
            fenced: request.flags & IBV_SEND_FENCE != 0,
            ignores_data: Opcodes::BUFFERLESS.contains(request.opcode),
            lacks_destination: self.limits.qp_type == IBV_QPT_UD,
        })
    }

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
    #[inline]
    pub fn set_sges(&mut self, draft: &mut Draft, sges: &[Sge]) -> Result<()> {
        match sges {
            // Compiled apart, with no loops.
            [only] => self.write_sges(draft, std::slice::from_ref(only)),
            _ => self.write_sges(draft, sges),
        }
    }

    #[inline]
    fn write_sges(&mut self, draft: &mut Draft, sges: &[Sge]) -> Result<()> {
        draft.length = check_message_length(total_length(sges))?;
        if draft.opcode == WR_ATOMIC_WRITE {
            return self.set_atomic_write_value(sges, draft.length, draft.fenced);
        }
        self.ring.set_sges(sges, draft.length)
    }

    /// `length` is the sum of the parts, which are not read unless it fits.
    #[inline]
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
    fn set_atomic_write_value(&mut self, sges: &[Sge], length: u32, fenced: bool) -> Result<()> {
        check_operand_length(WR_ATOMIC_WRITE, length)?;
        require!(
            !fenced,
            EINVAL,
            "an atomic write's value is read when it is posted, so it cannot wait for a fence"
        );
        let mut value = [0; 8];
        let mut rest = &mut value[..];
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            let part = rest
                .split_off_mut(..sge.length as usize)
                .unwrap_or_default();
            let address = (self.regions.of_pd(self.pd).check(*sge, false))
                .map_err(|fault| error!(EINVAL, "{}", explain::key_fault(*sge, fault)))?;
            kernel::read_own_memory(address, part)?;
        }
        self.ring.set_inline(std::iter::once(&value[..]), length)
    }

    #[inline]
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

impl<D: Driver> SendQueue<D> {
    pub fn new(sender: Sender<D>, sharing: Sharing) -> Self {
        Self {
            sender: Lock::new(sender, sharing),
            state: AtomicU32::new(IBV_QPS_RESET),
        }
    }

    pub fn set_state(&self, state: ibv_qp_state) {
        self.state.store(state, Relaxed);
    }

    /// `write` takes one request through the steps of the `Sender`, and gives the next one.
    #[inline]
    pub fn post<'a, W>(
        &self,
        driver: &D::Qp,
        first: &'a W,
        write: impl Fn(&mut Sender<D>, &'a W) -> Result<Option<&'a W>>,
    ) -> Posted<'a, W> {
        let Some(mut sender) = self.sender.lock_unless_parked() else {
            return Posted::nothing(
                first,
                error!(
                    EINVAL,
                    "this thread has a batch open on the QP; end it with ibv_wr_complete first"
                ),
            );
        };
        if let Err(error) = self.check_can_send() {
            return Posted::nothing(first, error);
        }
        let mut wr = first;
        let refused = loop {
            match write(&mut sender, wr) {
                Ok(Some(next)) => wr = next,
                Ok(None) => break None,
                Err(error) if std::ptr::eq(wr, first) => return Posted::nothing(first, error),
                Err(error) => break Some((wr, error)),
            }
        };
        let published = sender.ring.publish();
        drop(sender);
        match published.and_then(|published| ring_doorbell_if_needed(driver, published)) {
            Ok(may_need_flush) => Posted {
                refused,
                may_need_flush,
            },
            Err(error) => Posted::nothing(first, error),
        }
    }

    pub(super) fn check_can_send(&self) -> Result<()> {
        let state = self.state.load(Relaxed);
        require!(
            D::IS_IWARP || state >= IBV_QPS_RTS,
            EINVAL,
            "the QP is in {}; move it to RTS before posting sends",
            names::state(state)
        );
        Ok(())
    }
}

/// Called once the queue is unlocked, so that other threads can post meanwhile. The result says
/// whether the requests may need a flush.
#[inline]
pub(super) fn ring_doorbell_if_needed(
    driver: &impl DriverQp,
    published: Published,
) -> Result<bool> {
    let published = match published {
        Published::NeedDoorbell => driver.ring_doorbell()?,
        other => other,
    };
    Ok(published == Published::MayNeedFlush)
}
