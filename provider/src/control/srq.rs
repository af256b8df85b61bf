//! Shared receive queues.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use triomphe::Arc;

use super::context::EventFd;
use super::object::{Public, build};
use super::pd::Pd;
use crate::abi::libibverbs;
use crate::abi::sys::*;
use crate::driver::{Driver, ReceiveRing};
use crate::error::Result;
use crate::explain::{self, Use, User, Users};
use crate::flags::check_known;
use crate::kernel::{Object, SrqSpec};
use crate::queues::ReceiveQueue;

#[repr(C)]
pub struct Srq<D: Driver> {
    pub public: Public<libibverbs::Srq>,
    pub receives: ReceiveQueue<D::Receives>,
    capacity: AtomicU32,
    pub(super) driver: D::Srq,
    pd: Arc<Pd<D>>,
    pub(super) users: Users,
    _use: Use,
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
                receives: ReceiveQueue::new(Some(new.ring), new.max_sge, false, pd.sharing()),
                capacity: new.capacity.into(),
                driver: new.driver,
                pd: pd.clone(),
                users: Users::new(),
                _use: pd.users.add(User::Srq(new.handle)),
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
        let capacity = (self
            .receives
            .with_ring(|ring| ring.modify_srq(kernel, change)))
        .map_err(|error| error.explain(|errno| explain::srq(kernel, attr, attr_mask, errno)))?;
        self.capacity.store(capacity, Relaxed);
        if attr_mask & IBV_SRQ_MAX_WR != 0 {
            attr.max_wr = capacity;
        }
        Ok(())
    }

    pub fn capacity(&self) -> u32 {
        self.capacity.load(Relaxed)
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
            .await_events(self.pd.context.destroy_unless_used(
                Object::Srq,
                self.public.handle(),
                &self.users,
            )?);
        Ok(())
    }
}

impl<D: Driver> fmt::Display for Srq<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SRQ {}", self.public.handle())
    }
}
