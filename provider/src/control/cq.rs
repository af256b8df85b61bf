//! Creating, arming, resizing and destroying completion queues.

use std::fmt;
use std::os::fd::RawFd;

use triomphe::Arc;

use super::context::{Context, EventFd};
use super::cursor::Cursor;
use super::object::{Public, build};
use super::pd::Pd;
use super::stranded::Members;
use crate::abi::sys::*;
use crate::driver::{CompletionRing, CqWatch, Driver};
use crate::error::Result;
use crate::explain;
use crate::flags::check_offered;
use crate::kernel::{CqSpec, Object};
use crate::ring::{Lock, Sharing};

const KNOWN_WC_FLAGS: u32 = IBV_WC_STANDARD_FLAGS
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

#[repr(C)]
pub struct Cq<D: Driver> {
    pub public: Public<ibv_cq_ex>,
    pub(super) watch: D::CqWatch,
    pub(super) members: Members<D>,
    pub(super) ring: Lock<D::Completions>,
    pub cursor: Cursor,
    pub(super) handle: u32,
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
            let new = (context.driver.create_cq(&spec)).map_err(|error| {
                error.explain(|errno| explain::create_cq(context.kernel, &spec, errno))
            })?;
            (public.context, public.handle, public.cqe) =
                (context.public(), new.handle, new.capacity as i32);
            Ok(Self {
                public: Public::new(public),
                watch: new.watch,
                members: Members::default(),
                cursor: Cursor::new(wc_flags as u32, &new.ring),
                ring: Lock::new(new.ring, sharing),
                handle: new.handle,
                context: context.clone(),
                _domain: domain,
            })
        })
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.watch.arm(solicited_only)?;
        self.members.before_sleeping();
        Ok(())
    }

    pub fn resize(&self, entries: i32) -> Result<()> {
        let entries = check_entries(entries.into())?;
        self.members.distrust_watch();
        let resized = self.with_ring(|ring| {
            ring.resize(entries)
                .map(|size| self.public.set_capacity(size))
        });
        resized.map_err(|error| {
            error.explain(|errno| explain::resize_cq(self.context.kernel, entries, errno))
        })
    }

    pub(super) fn purge(&self, qp_num: u32) {
        if self.needs_attention() || !self.is_empty() {
            self.with_ring(|ring| ring.purge(qp_num));
        }
    }

    pub fn destroy(&self) -> Result<()> {
        self.public
            .await_events(self.context.destroy(Object::Cq, self.handle)?);
        Ok(())
    }
}

fn check_entries(entries: i64) -> Result<u32> {
    require!(
        (1..=i32::MAX.into()).contains(&entries),
        EINVAL,
        "cqe is {entries}, and must be from 1 to max_cqe"
    );
    Ok(entries as u32)
}

impl<D: Driver> fmt::Display for Cq<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CQ {}", self.handle)
    }
}
