//! Shared receive queues.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use triomphe::Arc;

use super::context::EventFd;
use super::object::{Public, build};
use super::pd::Pd;
use super::receive::Receiver;
use crate::abi::libibverbs;
use crate::abi::sys::*;
use crate::driver::{Driver, ReceiveRing};
use crate::error::{Errno, Result};
use crate::explain;
use crate::flags::check_known;
use crate::kernel::{Object, SrqSpec};
use crate::ring::Lock;

#[repr(C)]
pub struct Srq<D: Driver> {
    pub public: Public<libibverbs::Srq>,
    pub(super) receiver: Lock<Receiver<D>>,
    pub(super) capacity: AtomicU32,
    pub(super) watch: D::SrqWatch,
    pd: Arc<Pd<D>>,
}

impl<D: Driver> Srq<D> {
    /// Writes the real sizes back into `attr`.
    pub fn create(
        pd: &Arc<Pd<D>>,
        attr: &mut ibv_srq_attr,
        srq_context: *mut std::ffi::c_void,
        event_fd: EventFd,
    ) -> Result<Arc<Self>> {
        let context = &pd.context;
        build(|user_handle| {
            let new = (context.driver.create_srq(&SrqSpec {
                pd: pd.handle(),
                attr: *attr,
                user_handle,
                event_fd,
            }))
            .map_err(|error| {
                error.explain(|errno| explain::srq(context.kernel, attr, !0, errno))
            })?;
            (attr.max_wr, attr.max_sge) = (new.capacity, new.max_sge);
            let srq = ibv_srq {
                context: context.public(),
                srq_context,
                pd: pd.public.pointer(),
                handle: new.handle,
                mutex: libc::PTHREAD_MUTEX_INITIALIZER,
                cond: libc::PTHREAD_COND_INITIALIZER,
                events_completed: 0,
            };
            Ok(Self {
                public: Public::new(libibverbs::Srq {
                    srq,
                    ..Default::default()
                }),
                receiver: Lock::new(Receiver::new(Some(new.ring), new.max_sge), pd.sharing()),
                capacity: new.capacity.into(),
                watch: new.watch,
                pd: pd.clone(),
            })
        })
    }

    pub fn modify(&self, attr: &mut ibv_srq_attr, attr_mask: u32) -> Result<()> {
        check_known(attr_mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT, "srq_attr_mask")?;
        let (
            kernel,
            ibv_srq_attr {
                max_wr, srq_limit, ..
            },
        ) = (self.pd.context.kernel, *attr);
        let change = ib_uverbs_modify_srq {
            srq_handle: self.public.handle(),
            attr_mask,
            max_wr,
            srq_limit,
            ..Default::default()
        };
        let mut receiver = self.receiver.lock();
        let capacity = (receiver
            .ring
            .as_mut()
            .ok_or(Errno::EINVAL)?
            .modify_srq(kernel, change))
        .map_err(|error| error.explain(|errno| explain::srq(kernel, attr, attr_mask, errno)))?;
        self.capacity.store(capacity, Relaxed);
        if attr_mask & IBV_SRQ_MAX_WR != 0 {
            attr.max_wr = capacity;
        }
        Ok(())
    }

    pub fn query(&self) -> Result<ibv_srq_attr> {
        let ib_uverbs_query_srq_resp {
            max_wr,
            max_sge,
            srq_limit,
            ..
        } = self.pd.context.kernel.query_srq(self.public.handle())?;
        Ok(ibv_srq_attr {
            max_wr,
            max_sge,
            srq_limit,
        })
    }

    pub fn destroy(&self) -> Result<()> {
        self.public
            .await_events(self.pd.context.destroy(Object::Srq, self.public.handle())?);
        Ok(())
    }
}

impl<D: Driver> fmt::Display for Srq<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SRQ {}", self.public.handle())
    }
}
