//! Creating, arming, resizing and destroying completion queues.

use std::fmt;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use triomphe::Arc;

use super::context::{Context, EventFd};
use super::object::{Public, build};
use super::pd::Pd;
use crate::abi::sys::*;
use crate::driver::{CompletionRing, Driver, DriverCq, MAX_CQE};
use crate::error::Result;
use crate::explain::{self, Users};
use crate::flags::check_offered;
use crate::kernel::{self, CqSpec, Object};
use crate::queues::CompletionQueue;
use crate::ring::Sharing;

const KNOWN_WC_FLAGS: u32 = IBV_WC_STANDARD_FLAGS
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

#[repr(C)]
pub struct Cq<D: Driver> {
    pub public: Public<ibv_cq_ex>,
    pub completions: CompletionQueue<D>,
    pub(super) users: Users,
    overflow_logged: AtomicBool,
    pub(super) context: Arc<Context<D>>,
    /// Held so that the parent domain cannot be freed first.
    _domain: Option<Arc<Pd<D>>>,
}

pub struct CqRequest<D> {
    pub entries: i64,
    pub vector: u32,
    pub channel: Option<RawFd>,
    pub wc_flags: u64,
    /// If the program said, which then overrides the domain's.
    pub sharing: Option<Sharing>,
    pub domain: Option<Arc<Pd<D>>>,
    pub event_fd: EventFd,
}

impl<D: Driver> Cq<D> {
    /// `public` has the extended calls filled in, if the program asked for them.
    pub fn create(
        context: &Arc<Context<D>>,
        request: CqRequest<D>,
        mut public: ibv_cq_ex,
    ) -> Result<Arc<Self>> {
        let CqRequest {
            entries,
            vector,
            channel,
            wc_flags,
            sharing,
            domain,
            event_fd,
        } = request;
        check_offered(wc_flags, KNOWN_WC_FLAGS, "wc_flags")?;
        require!(
            domain.as_ref().is_none_or(|pd| pd.is_parent_domain()),
            EINVAL,
            "parent_domain is a plain PD"
        );
        let sharing =
            (sharing.or(domain.as_ref().map(|pd| pd.sharing()))).unwrap_or(Sharing::ANY_THREAD);
        let entries = check_entries(entries)?;
        build(|user_handle| {
            let spec = CqSpec {
                entries,
                vector,
                channel,
                user_handle,
                event_fd,
            };
            let new = (context.driver.create_cq(&spec))
                .map_err(|error| error.explain(|errno| explain::create_cq(vector, errno)))?;
            (public.context, public.handle, public.cqe) =
                (context.public(), new.handle, new.capacity as i32);
            Ok(Self {
                public: Public::new(public),
                completions: CompletionQueue::new(new.driver, new.ring, sharing, wc_flags as u32),
                users: Users::new(),
                overflow_logged: false.into(),
                context: context.clone(),
                _domain: domain,
            })
        })
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.completions.arm(self.public.handle(), solicited_only)
    }

    pub fn resize(&self, entries: i32) -> Result<()> {
        let entries = check_entries(entries.into())?;
        self.completions.with_ring(|ring| {
            let capacity = ring.resize(self.public.handle(), entries)?;
            self.public.set_capacity(capacity);
            Ok(())
        })
    }

    /// Few programs read the event that says so. A full CQ with an event waiting is as good a sign.
    #[inline]
    pub fn log_if_overflowed(&self) {
        if self.completions.is_logged_and_full()
            && kernel::is_readable(self.context.open.async_fd())
        {
            self.saw_overflow();
        }
    }

    #[cold]
    pub fn saw_overflow(&self) {
        if !self.overflow_logged.swap(true, Relaxed) {
            log!(
                Error,
                "{self} overflowed and lost completions: it holds {} entries; poll it sooner, or give it an entry for each request that can be outstanding",
                self.public.capacity()
            );
        }
    }

    pub fn destroy(&self) -> Result<()> {
        let hidden = self
            .context
            .unless_removed(self.completions.driver.destroy_hidden());
        let hidden = hidden.map_err(|error| {
            error.explain(|errno| explain::destroy(Object::Cq, &self.users, errno))
        })?;
        let own =
            self.context
                .destroy_unless_used(Object::Cq, self.public.handle(), &self.users)?;
        self.public
            .await_events([0, 1].map(|kind| own[kind].wrapping_add(hidden[kind])));
        Ok(())
    }
}

/// Room on a CQ for one queue of one QP, until it is dropped.
pub struct Membership<D: Driver>(pub Arc<Cq<D>>);

impl<D: Driver> Membership<D> {
    pub fn reserve(cq: Arc<Cq<D>>) -> Result<Self> {
        cq.completions.reserve_member().map(|()| Self(cq))
    }
}

impl<D: Driver> Drop for Membership<D> {
    fn drop(&mut self) {
        self.0.completions.unreserve_member();
    }
}

fn check_entries(entries: i64) -> Result<u32> {
    require!(
        (1..=MAX_CQE.into()).contains(&entries),
        EINVAL,
        "cqe is {entries}, and must be from 1 to the device's max_cqe of {MAX_CQE}"
    );
    Ok(entries as u32)
}

impl<D: Driver> fmt::Display for Cq<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CQ {}", self.public.handle())
    }
}
