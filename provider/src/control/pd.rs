//! Protection domains, thread domains, and the parent domains that join the two.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use triomphe::Arc;

use super::context::Context;
use super::object::{Public, build};
use crate::abi::sys::*;
use crate::driver::Driver;
use crate::error::Result;
use crate::explain::Users;
use crate::flags::{check_known, check_offered};
use crate::kernel::Object;
use crate::regions::LocalKeys;
use crate::ring::Sharing;

#[repr(C)]
pub struct Td {
    public: Public<ibv_td>,
    sharing: Sharing,
}

impl Td {
    pub fn alloc<D: Driver>(
        context: &Context<D>,
        comp_mask: u32,
        sharing: Sharing,
    ) -> Result<Arc<Self>> {
        check_known(comp_mask, 0, "comp_mask")?;
        build(|_| {
            Ok(Self {
                public: Public::new(ibv_td {
                    context: context.public(),
                }),
                sharing,
            })
        })
    }

    pub fn dealloc(this: &Arc<Self>) -> Result<()> {
        require!(this.is_unique(), EBUSY, "a parent domain still uses it");
        Ok(())
    }
}

impl fmt::Display for Td {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thread domain {:p}", self.public.pointer::<ibv_td>())
    }
}

/// A parent domain is a `Pd` too, with its base's handle. The kernel knows nothing of it.
#[repr(C)]
pub struct Pd<D> {
    pub public: Public<ibv_pd>,
    pub context: Arc<Context<D>>,
    base: Option<Arc<Self>>,
    td: Option<Arc<Td>>,
    parent_domains: AtomicUsize,
    pub(super) users: Users,
}

impl<D: Driver> Pd<D> {
    fn new(
        context: &Arc<Context<D>>,
        handle: u32,
        base: Option<Arc<Self>>,
        td: Option<Arc<Td>>,
    ) -> Self {
        let public = Public::new(ibv_pd {
            context: context.public(),
            handle,
        });
        Self {
            public,
            context: context.clone(),
            base,
            td,
            parent_domains: AtomicUsize::new(0),
            users: Users::new(),
        }
    }

    pub fn alloc(context: &Arc<Context<D>>) -> Result<Arc<Self>> {
        build(|_| Ok(Self::new(context, context.kernel.alloc_pd()?, None, None)))
    }

    pub fn import(context: &Arc<Context<D>>, handle: u32) -> Result<Arc<Self>> {
        require!(
            context.kernel.may_have_pd(handle)?,
            ENOENT,
            "the context has no PD with handle {handle}"
        );
        build(|_| Ok(Self::new(context, handle, None, None)))
    }

    /// The program's allocators are accepted and never called: the kernel allocates the rings.
    pub fn alloc_parent(base: Arc<Self>, td: Option<Arc<Td>>, comp_mask: u32) -> Result<Arc<Self>> {
        check_offered(
            comp_mask,
            IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
            "comp_mask",
        )?;
        require!(
            !base.is_parent_domain(),
            EINVAL,
            "pd is itself a parent domain"
        );
        build(|_| {
            base.parent_domains.fetch_add(1, Relaxed);
            Ok(Self::new(
                &base.context,
                base.handle(),
                Some(base.clone()),
                td,
            ))
        })
    }

    pub fn dealloc(this: &Arc<Self>) -> Result<()> {
        if this.is_parent_domain() {
            require!(
                this.is_unique(),
                EBUSY,
                "{}",
                (this.users.still_in_use()).unwrap_or_else(|| "a CQ still uses it".into())
            );
            return Ok(());
        }
        require!(
            this.parent_domains.load(Relaxed) == 0,
            EBUSY,
            "a parent domain still uses it"
        );
        this.context
            .destroy_unless_used(Object::Pd, this.handle(), &this.users)
            .map(drop)
    }

    pub fn is_parent_domain(&self) -> bool {
        self.base.is_some()
    }

    /// How the queues made in this domain are locked.
    pub fn sharing(&self) -> Sharing {
        self.td
            .as_ref()
            .map_or(Sharing::ANY_THREAD, |td| td.sharing)
    }
}

impl<D> Pd<D> {
    pub fn handle(&self) -> u32 {
        self.public.handle()
    }

    pub fn local_keys(&self) -> LocalKeys<'_> {
        self.context.regions.of_pd(self.handle())
    }
}

impl<D> Drop for Pd<D> {
    fn drop(&mut self) {
        if let Some(base) = &self.base {
            base.parent_domains.fetch_sub(1, Relaxed);
        }
    }
}

impl<D> fmt::Display for Pd<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}PD {}",
            if self.base.is_some() {
                "parent domain of "
            } else {
                ""
            },
            self.handle()
        )
    }
}
