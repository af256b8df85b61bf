//! Memory windows. They are bound and invalidated through a send queue.

use std::fmt;

use triomphe::Arc;

use super::object::{Public, build};
use super::pd::Pd;
use crate::abi::sys::*;
use crate::driver::Driver;
use crate::error::Result;
use crate::explain::{Use, User};
use crate::kernel::Object;

#[repr(C)]
pub struct Mw<D> {
    pub public: Public<ibv_mw>,
    pub pd: Arc<Pd<D>>,
    _use: Use,
}

impl<D: Driver> Mw<D> {
    pub fn alloc(pd: &Arc<Pd<D>>, type_: ibv_mw_type) -> Result<Arc<Self>> {
        require!(
            matches!(type_, IBV_MW_TYPE_1 | IBV_MW_TYPE_2),
            EINVAL,
            "the window's type is {type_}, not 1 or 2"
        );
        build(|_| {
            let response = pd.context.kernel.alloc_mw(pd.handle(), type_ as u8)?;
            let (context, handle, rkey) = (pd.context.public(), response.mw_handle, response.rkey);
            let public = Public::new(ibv_mw {
                context,
                pd: pd.public.pointer(),
                rkey,
                handle,
                type_,
            });
            Ok(Self {
                public,
                pd: pd.clone(),
                _use: pd.users.add(User::Window(handle)),
            })
        })
    }

    pub fn dealloc(&self) -> Result<()> {
        self.pd
            .context
            .destroy(Object::Mw, self.public.handle())
            .map(drop)
    }
}

/// The key that a type 1 window gets at its next bind: the low byte counts, and wraps.
pub fn next_rkey(rkey: u32) -> u32 {
    rkey & !0xff | rkey.wrapping_add(1) & 0xff
}

impl<D> fmt::Display for Mw<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "window {}", self.public.handle())
    }
}
