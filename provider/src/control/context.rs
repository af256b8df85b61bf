//! An open device.

use std::fmt;
use std::os::fd::RawFd;
use std::sync::OnceLock;

use triomphe::Arc;

use crate::abi::sys::ibv_context;
use crate::driver::Driver;
use crate::error::{Errno, Result};
use crate::explain::{self, Device, NO_USERS, Users};
use crate::kernel::{Kernel, Object};
use crate::library::{Library, OpenContext};
use crate::regions::Regions;

pub struct Context<D> {
    pub driver: D,
    pub kernel: Kernel,
    pub library: &'static Library,
    pub open: OpenContext,
    pub imported: bool,
    pub device: Device,
    device_flags: OnceLock<u64>,
    pub regions: Arc<Regions>,
}

/// What the creation of a queue needs to know of the context's public part.
pub type EventFd = Option<RawFd>;

impl<D: Driver> Context<D> {
    pub fn new(
        library: &'static Library,
        open: OpenContext,
        kernel: Kernel,
        device: Device,
        imported: bool,
    ) -> Result<Self> {
        Ok(Self {
            driver: D::open(kernel)?,
            kernel,
            library,
            open,
            imported,
            device,
            device_flags: OnceLock::new(),
            regions: Arc::try_new(Regions::new(imported))?,
        })
    }

    pub fn public(&self) -> *mut ibv_context {
        self.open.pointer()
    }

    /// Only an imported context has to name its event descriptor, since it is not the first one.
    pub fn event_fd(&self) -> EventFd {
        self.imported.then(|| self.open.async_fd())
    }

    /// The extended capability flags. Asked for when first needed, to keep opening cheap.
    pub fn device_flags(&self) -> Result<u64> {
        if let Some(&flags) = self.device_flags.get() {
            return Ok(flags);
        }
        let flags = self.kernel.query_device()?.device_cap_flags_ex;
        Ok(*self.device_flags.get_or_init(|| flags))
    }

    /// Returns the counts of events that the program has to acknowledge.
    pub fn destroy(&self, object: Object, handle: u32) -> Result<[u32; 2]> {
        self.destroy_unless_used(object, handle, &NO_USERS)
    }

    /// The log names the `users` that stand in the way.
    pub fn destroy_unless_used(
        &self,
        object: Object,
        handle: u32,
        users: &Users,
    ) -> Result<[u32; 2]> {
        let result = self.unless_removed(self.kernel.destroy(object, handle));
        result.map_err(|error| error.explain(|errno| explain::destroy(object, users, errno)))
    }

    /// With `RDMAV_ALLOW_DISASSOC_DESTROY`, taking down what a removed device held is no error.
    pub fn unless_removed<T: Default>(&self, result: Result<T>) -> Result<T> {
        match result {
            Err(error)
                if error.errno == Errno::EIO && self.library.allows_destroy_after_removal() =>
            {
                Ok(T::default())
            }
            result => result,
        }
    }
}

impl<D> fmt::Display for Context<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device.name)
    }
}
