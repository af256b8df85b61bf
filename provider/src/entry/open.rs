//! Registering a driver, and the life of its devices and contexts.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};

use triomphe::Arc;

use super::foreign::ContextArg;
use super::observed;
use crate::abi::libibverbs::{Device, DeviceOps, MATCH_DRIVER_ID, MATCH_MODALIAS, MatchEntry};
use crate::abi::sys::ibv_context;
use crate::control::context::Context;
use crate::driver::Driver;
use crate::error::{Errno, Error, Result};
use crate::explain;
use crate::kernel::Kernel;
use crate::library::{Library, OpenContext};
use crate::observe;

/// Claims the devices of one driver. libibverbs tries every provider's ids before any pattern.
pub fn register<D: Driver>(library: &Library) {
    let by_pattern = D::MODALIAS.map(|pattern| MatchEntry {
        value: pattern.as_ptr().expose_provenance() as u64,
        kind: MATCH_MODALIAS,
        ..Default::default()
    });
    let by_id = MatchEntry {
        value: D::ID.into(),
        kind: MATCH_DRIVER_ID,
        ..Default::default()
    };
    library.register(Box::leak(Box::new(DeviceOps {
        name: D::NAME.as_ptr(),
        match_min_abi_version: D::ABI_VERSIONS.0,
        match_max_abi_version: D::ABI_VERSIONS.1,
        match_table: Box::leak(Box::new([
            by_id,
            by_pattern.unwrap_or_default(),
            MatchEntry::default(),
        ]))
        .as_ptr(),
        static_providers: 0,
        match_device: 0,
        alloc_context: alloc_context::<D>,
        import_context: import_context::<D>,
        alloc_device,
        uninit_device,
    })));
}

extern "C" fn alloc_device(_sysfs: *mut c_void) -> *mut Device {
    // SAFETY: returns zeroed memory, or null.
    unsafe { libc::calloc(1, size_of::<Device>()) }.cast()
}

unsafe extern "C" fn uninit_device(device: *mut Device) {
    // SAFETY: it came from `alloc_device`, and its last reference is gone.
    unsafe { libc::free(device.cast()) };
}

unsafe extern "C" fn alloc_context<D: Driver>(
    device: *mut Device,
    fd: c_int,
    _private: *mut c_void,
) -> *mut c_void {
    // SAFETY: libibverbs passes its device, and a descriptor that is ours to keep.
    unsafe { open::<D>("ibv_open_device", device, fd, false) }
}

unsafe extern "C" fn import_context<D: Driver>(device: *mut Device, fd: c_int) -> *mut c_void {
    // SAFETY: as in `alloc_context`.
    unsafe { open::<D>("ibv_import_device", device, fd, true) }
}

/// # Safety
///
/// `device` came from libibverbs, and `fd` is an open descriptor of it.
unsafe fn open<D: Driver>(
    verb: &str,
    device: *mut Device,
    fd: c_int,
    imported: bool,
) -> *mut c_void {
    // SAFETY: the library filled in both strings, and never changes them.
    let [name, path] = unsafe {
        let public = &(*device).device;
        [public.name.as_ptr(), public.ibdev_path.as_ptr()].map(|text| CStr::from_ptr(text))
    };
    let result = Library::get()
        .ok_or(Error::from(Errno::ENOSYS))
        .and_then(|library| {
            let room = size_of::<Arc<Context<D>>>() + observed::ROOM;
            // SAFETY: the caller's promise; the ops are ours. A context that fails is not used again.
            unsafe {
                let public = library.new_context(device, fd, D::ID, room, &observed::ops::<D>())?;
                let described = explain::Device::new(name, path);
                fill::<D>(library, device, public, described, imported)
                    .inspect_err(|_| library.free_context(public))?;
                observed::opened::<D>(library, public);
                Ok(library.enclosing(public))
            }
        });
    let name = name.to_string_lossy();
    match result {
        Ok(context) => {
            info!("{verb}: {name} is served by {}", D::NAME.to_string_lossy());
            observe::verb(verb, &name, 0);
            context
        }
        Err(error) => {
            error.report(verb, &name);
            std::ptr::null_mut()
        }
    }
}

/// # Safety
///
/// `public` is a new context of `device`, with room for our pointer after it.
unsafe fn fill<D: Driver>(
    library: &'static Library,
    device: *mut Device,
    public: *mut ibv_context,
    described: explain::Device,
    imported: bool,
) -> Result<()> {
    // SAFETY: the caller's promise. No other thread has the context yet, and every open of the
    // device stores the same `core_support`. No verb is called after the context is closed.
    unsafe {
        let kernel = Kernel::new((*public).cmd_fd, D::ID);
        (*public).num_comp_vectors = if imported {
            // Neither driver answers the query meant for this. Vector 0 always exists.
            library.count_completion_vectors(device).unwrap_or(1)
        } else {
            let (vectors, support) = kernel.get_context::<D::DriverData>()?;
            (*device).core_support = support;
            vectors as c_int
        };
        ContextArg::slot(public).write(Arc::try_new(Context::<D>::new(
            library,
            OpenContext::new(public),
            kernel,
            described,
            imported,
        )?)?);
    }
    Ok(())
}

pub extern "C" fn free_context<D: Driver>(context: ContextArg<D>) {
    let public = context.pointer();
    // SAFETY: this is the last call on the context. Objects that the program did not destroy keep
    // our part of it allocated, and the kernel frees its own.
    unsafe {
        let context = ContextArg::<D>::slot(public).read();
        observe::verb("ibv_close_device", &*context, 0);
        context.library.free_context(public);
    }
}
