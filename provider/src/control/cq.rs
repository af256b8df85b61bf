//! Creating, arming, resizing and destroying completion queues.

use std::fmt;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use triomphe::Arc;

use super::context::{Context, EventFd};
use super::late_flush::LateFlushes;
use super::members::Members;
use super::object::{Public, build};
use super::pd::Pd;
use super::poll::Current;
use crate::abi::sys::*;
use crate::driver::{CompletionRing, Driver, DriverCq, MAX_CQE};
use crate::error::Result;
use crate::explain::{self, Users};
use crate::flags::check_offered;
use crate::kernel::{CqSpec, Object};
use crate::log::{self, Level};
use crate::ring::{Lock, Sharing};

const KNOWN_WC_FLAGS: u32 = IBV_WC_STANDARD_FLAGS
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

#[repr(C)]
pub struct Cq<D: Driver> {
    pub public: Public<ibv_cq_ex>,
    pub(super) driver: D::Cq,
    /// The log is on, so polls look for overflows and stalls.
    pub(super) is_logged: bool,
    pub(super) late_flushes: LateFlushes<D>,
    pub(super) ring: Lock<D::Completions>,
    pub current: Current,
    pub(super) wc_flags: u32,
    pub(super) members: Members<D>,
    pub(super) users: Users,
    overflow_logged: AtomicBool,
    /// When a poll next looks for stalls, on the coarse clock.
    pub(super) next_stall_check: AtomicU64,
    pub(super) context: Arc<Context<D>>,
    /// Held so that the parent domain cannot be freed first.
    _domain: Option<Arc<Pd<D>>>,
}

pub struct CqRequest<D> {
    pub entries: i64,
    pub vector: u32,
    pub channel: Option<RawFd>,
    pub wc_flags: u64,
    pub flags: u32,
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
            flags,
            domain,
            event_fd,
        } = request;
        check_offered(wc_flags, KNOWN_WC_FLAGS, "wc_flags")?;
        check_offered(flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, "flags")?;
        require!(
            domain.as_ref().is_none_or(|pd| pd.is_parent_domain()),
            EINVAL,
            "parent_domain is a plain PD"
        );
        let sharing = match &domain {
            _ if flags != 0 => Sharing::OneThreadAtATime,
            Some(domain) => domain.sharing(),
            None => Sharing::AnyThread,
        };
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
                driver: new.driver,
                is_logged: log::enabled(Level::Error),
                late_flushes: LateFlushes::new(),
                ring: Lock::new(new.ring, sharing),
                current: Current::default(),
                wc_flags: wc_flags as u32,
                members: Members::new(),
                users: Users::new(),
                overflow_logged: false.into(),
                next_stall_check: 0.into(),
                context: context.clone(),
                _domain: domain,
            })
        })
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.driver.arm(self.public.handle(), solicited_only)?;
        self.late_flushes.before_sleeping();
        Ok(())
    }

    pub fn resize(&self, entries: i32) -> Result<()> {
        let entries = check_entries(entries.into())?;
        self.ring.lock_or_parked(|ring| {
            let capacity = ring.resize(self.public.handle(), entries)?;
            self.public.set_capacity(capacity);
            Ok(())
        })
    }

    pub(super) fn purge(&self, qp_num: u32) {
        if !self.is_empty() {
            self.ring.lock_or_parked(|ring| ring.purge(qp_num));
        }
    }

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
        let hidden = self.context.unless_removed(self.driver.destroy_hidden());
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
