//! A QP's send ring and watch: rxe's, with the direct path between staging and publishing.

use std::sync::Arc;

use super::helper::Helper;
use super::qp::Qp;
use crate::abi::sys::ib_uverbs_modify_qp;
use crate::abi::verbs::Sge;
use crate::driver::{Address, Published, QpWatch, SendRing};
use crate::error::Result;
use crate::request::Request;
use crate::ring::locked;
use crate::rxe;

pub struct Sends {
    kernel: rxe::send::Sends,
    /// None for a QP that never takes the direct path.
    qp: Option<Arc<Qp>>,
}

pub struct Watch {
    kernel: Arc<rxe::watch::Watch>,
    published: Option<(Arc<Helper>, Arc<Qp>)>,
}

pub fn wrap(
    sends: rxe::send::Sends,
    watch: Arc<rxe::watch::Watch>,
    published: Option<(Arc<Helper>, Arc<Qp>)>,
) -> (Sends, Watch) {
    (
        Sends {
            kernel: sends,
            qp: published.as_ref().map(|(_, qp)| qp.clone()),
        },
        Watch {
            kernel: watch,
            published,
        },
    )
}

impl SendRing for Sends {
    #[inline(always)]
    fn begin(&mut self, request: &Request) -> Result<()> {
        self.kernel.begin(request)
    }

    #[inline(always)]
    fn set_destination(&mut self, address: &Address, qp_num: u32, qkey: u32) {
        self.kernel.set_destination(address, qp_num, qkey);
    }

    #[inline(always)]
    fn set_sges(&mut self, sges: &[Sge], length: u32) -> Result<()> {
        self.kernel.set_sges(sges, length)
    }

    #[inline(always)]
    fn set_inline<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, length: u32) -> Result<()> {
        self.kernel.set_inline(parts, length)
    }

    #[inline(always)]
    fn finish(&mut self) {
        self.kernel.finish();
    }

    #[inline(always)]
    fn discard(&mut self) {
        self.kernel.discard();
    }

    fn publish(&mut self) -> Result<Published> {
        match self.qp.as_ref().map(|qp| locked(&qp.route)).as_deref_mut() {
            Some(Some(route)) => route.publish(&mut self.kernel),
            _ => self.kernel.publish(),
        }
    }
}

impl QpWatch for Watch {
    #[inline(always)]
    fn ring_doorbell(&self) -> Result<Published> {
        self.kernel.ring_doorbell()
    }

    fn flush(&self, failure_seen: bool) -> Result<bool> {
        self.kernel.flush(failure_seen)
    }

    fn modify(&self, change: &ib_uverbs_modify_qp) -> Result<()> {
        match &self.published {
            Some((_, qp)) => qp.modify(change),
            None => self.kernel.modify(change),
        }
    }

    fn before_reporting_failure(&self) {
        self.published.as_ref().inspect(|(_, qp)| qp.saw_failure());
    }

    fn before_destroying(&self) {
        self.published
            .as_ref()
            .inspect(|(helper, qp)| helper.remove(qp));
    }
}
