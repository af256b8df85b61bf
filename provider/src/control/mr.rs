//! Memory regions.

use std::fmt;
use std::sync::Mutex;

use triomphe::Arc;

use super::context::Context;
use super::object::{Public, build};
use super::pd::Pd;
use crate::abi::libibverbs::{self, MR_TYPE_IMPORTED, MR_TYPE_REGISTERED};
use crate::abi::sys::*;
use crate::abi::verbs::Sge;
use crate::driver::Driver;
use crate::error::{Errno, Result};
use crate::explain::{self, Use, User};
use crate::kernel::{Object, Region};
use crate::request::check_access;
use crate::ring::locked;

/// An ioctl attribute holds no more.
const MAX_ADVICE_RANGES: u32 = u16::MAX as u32 / size_of::<Sge>() as u32;

#[repr(C)]
pub struct Mr<D> {
    public: Public<libibverbs::Mr>,
    pub context: Arc<Context<D>>,
    state: Mutex<State<D>>,
}

/// What re-registering can change.
struct State<D> {
    pd: Arc<Pd<D>>,
    lkey: u32,
    rkey: u32,
    /// None for an imported MR, whose memory is another process's.
    region: Option<Region>,
    _use: Use,
}

#[derive(Clone, Copy)]
struct Keys {
    handle: u32,
    lkey: u32,
    rkey: u32,
}

/// What `ibv_rereg_mr` asks to change.
pub struct Change<D> {
    pub pd: Option<Arc<Pd<D>>>,
    pub range: Option<(u64, u64)>,
    pub access: Option<u32>,
}

impl<D: Driver> Mr<D> {
    fn new(pd: &Arc<Pd<D>>, keys: Keys, length: u64, region: Option<Region>) -> Self {
        let Keys { handle, lkey, rkey } = keys;
        let (context, length) = (pd.context.public(), length as usize);
        let public = Public::new(libibverbs::Mr {
            mr: ibv_mr {
                context,
                pd: pd.public.pointer(),
                length,
                handle,
                lkey,
                rkey,
                ..Default::default()
            },
            mr_type: if region.is_some() {
                MR_TYPE_REGISTERED
            } else {
                MR_TYPE_IMPORTED
            },
            access: region.map_or(0, |region| region.access),
        });
        Self {
            public,
            context: pd.context.clone(),
            state: Mutex::new(State {
                pd: pd.clone(),
                lkey,
                rkey,
                region,
                _use: pd.users.add(User::Mr(lkey)),
            }),
        }
    }

    pub fn register(
        pd: &Arc<Pd<D>>,
        addr: u64,
        length: u64,
        iova: u64,
        access: u32,
    ) -> Result<Arc<Self>> {
        let region = Region {
            pd: pd.handle(),
            addr,
            length,
            iova,
            access,
        };
        build(|_| {
            Ok(Self::new(
                pd,
                pd.context.register(region)?,
                length,
                Some(region),
            ))
        })
    }

    pub fn import(pd: &Arc<Pd<D>>, handle: u32) -> Result<Arc<Self>> {
        build(|_| {
            let (lkey, rkey, length) = pd.context.kernel.query_mr(handle)?;
            pd.context.regions.mark_incomplete();
            Ok(Self::new(pd, Keys { handle, lkey, rkey }, length, None))
        })
    }

    fn keys(&self, state: &State<D>) -> Keys {
        Keys {
            handle: self.public.handle(),
            lkey: state.lkey,
            rkey: state.rkey,
        }
    }

    pub fn deregister(&self) -> Result<()> {
        self.context.deregister(self.keys(&locked(&self.state)))
    }

    /// Drops this process's record of the region. The kernel keeps it.
    pub fn unimport(&self) {
        let state = locked(&self.state);
        if state.region.is_some() {
            self.context.regions.mark_incomplete();
            self.context.regions.remove(state.lkey);
        }
    }

    /// After an error the MR is as it was.
    pub fn reregister(&self, change: Change<D>) -> Result<()> {
        let mut state = locked(&self.state);
        let old = state
            .region
            .ok_or_else(|| error!(EINVAL, "an imported MR cannot be re-registered"))?;
        let (addr, length, iova) = change
            .range
            .map_or((old.addr, old.length, old.iova), |(at, size)| {
                (at, size, at)
            });
        let pd = change.pd.as_ref().map_or(old.pd, |pd| pd.handle());
        let new = Region {
            pd,
            addr,
            length,
            iova,
            access: change.access.unwrap_or(old.access),
        };
        check_region(&new)?;
        // libibverbs protects pinned ranges from `fork` by this bit, and would lose count.
        require!(
            (old.access ^ new.access) & IBV_ACCESS_ON_DEMAND == 0,
            EINVAL,
            "IBV_ACCESS_ON_DEMAND cannot change"
        );

        // Pages pinned for reading may be shared copy-on-write ones, and must be pinned again.
        let same_pages = change.range.is_none()
            && (old.access & Region::WRITING != 0 || new.access & Region::WRITING == 0);
        let in_place = same_pages
            .then(|| self.context.change_in_place(self.keys(&state), &old, new))
            .flatten();
        let keys = match in_place {
            Some(keys) => keys,
            None => self.context.replace(self.keys(&state), new)?,
        };
        self.public
            .set_registration(keys.handle, keys.lkey, keys.rkey, new.access);
        let pd = change.pd.unwrap_or_else(|| state.pd.clone());
        *state = State {
            _use: pd.users.add(User::Mr(keys.lkey)),
            pd,
            lkey: keys.lkey,
            rkey: keys.rkey,
            region: Some(new),
        };
        Ok(())
    }
}

impl<D: Driver> Context<D> {
    fn register(&self, region: Region) -> Result<Keys> {
        check_region(&region)?;
        let response = (self.kernel.reg_mr::<D::DriverData>(&region))
            .map_err(|error| error.explain(|errno| explain::reg_mr(&region, errno)))?;
        let keys = Keys {
            handle: response.mr_handle,
            lkey: response.lkey,
            rkey: response.rkey,
        };
        (self.regions.insert(keys.lkey, region))
            .inspect_err(|_| drop(self.kernel.destroy(Object::Mr, keys.handle)))?;
        Ok(keys)
    }

    /// Records again a region that the kernel still has.
    fn remember(&self, keys: Keys, region: Region) {
        if self.regions.insert(keys.lkey, region).is_err() {
            self.regions.mark_incomplete();
        }
    }

    fn deregister(&self, keys: Keys) -> Result<()> {
        // Taken out first: once the kernel lets go of the key, another thread may be given it.
        let region = self.regions.remove(keys.lkey);
        let result = self.destroy(Object::Mr, keys.handle);
        if let (Err(_), Some(region)) = (&result, region) {
            self.remember(keys, region);
        }
        // The kernel has one errno for a bound window and for a handle that is no MR's.
        result.map(drop).map_err(|error| {
            if error.errno == Errno::EINVAL && self.kernel.query_mr(keys.handle).is_ok() {
                error!(
                    EBUSY,
                    "a memory window is still bound to it; unbind that first"
                )
            } else {
                error
            }
        })
    }

    /// Newer kernels change the PD and the rights of a region, which then keeps its keys.
    fn change_in_place(&self, keys: Keys, old: &Region, new: Region) -> Option<Keys> {
        let flags = IBV_REREG_MR_CHANGE_ACCESS
            | if new.pd != old.pd {
                IBV_REREG_MR_CHANGE_PD
            } else {
                0
            };
        self.kernel.rereg_mr(keys.handle, flags, &new).ok()?;
        self.remember(keys, new);
        Some(keys)
    }

    fn replace(&self, old: Keys, new: Region) -> Result<Keys> {
        let keys = self.register(new)?;
        self.deregister(old)
            .inspect_err(|_| drop(self.deregister(keys)))?;
        Ok(keys)
    }
}

fn check_region(region: &Region) -> Result<()> {
    let Region {
        addr,
        length,
        iova,
        access,
        ..
    } = *region;
    check_access(access, "access")?;
    // The greatest length from address 0 asks for implicit on-demand paging, and fits.
    require!(
        addr.checked_add(length).is_some() && iova.checked_add(length.saturating_sub(1)).is_some(),
        EINVAL,
        "{length} bytes at {addr:#x}, with iova {iova:#x}, wrap around"
    );
    Ok(())
}

pub fn check_advice_count(count: u32) -> Result<usize> {
    require!(
        (1..=MAX_ADVICE_RANGES).contains(&count),
        EINVAL,
        "num_sge is {count}, and must be from 1 to {MAX_ADVICE_RANGES}"
    );
    Ok(count as usize)
}

impl<D> fmt::Display for Mr<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = locked(&self.state);
        write!(
            f,
            "MR with lkey {:#x} and rkey {:#x}",
            state.lkey, state.rkey
        )?;
        state.region.map_or(Ok(()), |r| {
            write!(
                f,
                ", {} bytes at {:#x}, access {:#x}",
                r.length, r.addr, r.access
            )
        })
    }
}
