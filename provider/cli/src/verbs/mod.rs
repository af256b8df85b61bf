//! The machine's libibverbs, loaded at run time so that the command works without it.
#![allow(unsafe_code)]

pub mod connection;
pub mod endpoint;

use anyhow::{Context as _, Result};
use ferroce_abi::sys::*;
use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fmt, io, mem,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr::{self, NonNull},
};

/// Declares a table of a C library's functions, with a `get` that loads it once.
macro_rules! c_library {
    ($table:ident, $file:literal, $($name:ident($($argument:ty),*) -> $returns:ty;)*) => {
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $returns,)*
            _library: libloading::Library,
        }

        impl $table {
            fn get() -> anyhow::Result<&'static Self> {
                static LOADED: std::sync::OnceLock<Option<$table>> = std::sync::OnceLock::new();
                // SAFETY: the signatures are those of the library's stable public header.
                let load = || unsafe {
                    let library = libloading::Library::new($file).ok()?;
                    Some(Self { $($name: *library.get(stringify!($name)).ok()?,)* _library: library })
                };
                LOADED.get_or_init(load).as_ref().context(concat!($file, " is not installed"))
            }
        }
    };
}
use c_library;

c_library! {
    Verbs, "libibverbs.so.1",
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device) -> ();
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(ibv_wc_status) -> *const std::ffi::c_char;
}

pub fn require_library() -> Result<()> {
    Verbs::get().map(drop)
}

/// A C object and the function that destroys it.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T> Owned<T> {
    /// Takes what the C function `call` has just returned.
    fn new(
        call: &str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        let object = NonNull::new(object)
            .ok_or_else(io::Error::last_os_error)
            .context(call.to_owned())?;
        Ok(Self { object, destroy })
    }

    fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: we own the object, and nothing uses it after this.
        unsafe { (self.destroy)(self.raw()) };
    }
}

/// For calls that return an error number.
fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(status)).context(call.to_owned()),
    }
}

/// # Safety
/// `device` must be a live device of libibverbs.
unsafe fn device_name(device: *mut ibv_device) -> String {
    // SAFETY: the name is a terminated string inside the device.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }
        .to_string_lossy()
        .into_owned()
}

/// The error for a device that libibverbs does not list.
#[derive(Debug)]
pub struct Unclaimed;

impl fmt::Display for Unclaimed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("no provider claims it, so programs do not see it")
    }
}

impl std::error::Error for Unclaimed {}

/// The shared objects of this process, by the names under which they were loaded.
pub fn loaded_objects() -> Vec<PathBuf> {
    unsafe extern "C" fn note(
        object: *mut libc::dl_phdr_info,
        _: usize,
        all: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a live object with a terminated name, and our own vector.
        let (name, all) = unsafe {
            (
                CStr::from_ptr((*object).dlpi_name),
                &mut *all.cast::<Vec<PathBuf>>(),
            )
        };
        all.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut all = Vec::<PathBuf>::new();
    // SAFETY: `note` gets the vector that it expects, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}

/// An open device.
pub struct Context(Owned<ibv_context>);

impl Context {
    pub fn open(name: &str) -> Result<Self> {
        let verbs = Verbs::get()?;
        let mut count = 0;
        // SAFETY: the list has `count` devices, and is freed only after the one is opened.
        unsafe {
            let list = (verbs.ibv_get_device_list)(&mut count);
            let list = NonNull::new(list).context("libibverbs finds no devices")?;
            let devices = std::slice::from_raw_parts(list.as_ptr(), count as usize);
            let device = devices.iter().find(|device| device_name(**device) == name);
            let context = device.map(|device| {
                Owned::new(
                    "ibv_open_device",
                    (verbs.ibv_open_device)(*device),
                    verbs.ibv_close_device,
                )
            });
            (verbs.ibv_free_device_list)(list.as_ptr());
            Ok(Self(context.ok_or(Unclaimed)??))
        }
    }

    /// The shared object whose code posts this device's sends.
    pub fn provider(&self) -> Option<PathBuf> {
        // SAFETY: the context is open; dladdr fills the zeroed struct with the loader's own strings.
        let file = unsafe {
            let post_send = (*self.0.raw()).ops.post_send? as *const c_void;
            let mut found: libc::Dl_info = mem::zeroed();
            if libc::dladdr(post_send, ptr::from_mut(&mut found)) == 0 {
                return None;
            }
            CStr::from_ptr(found.dli_fname)
        };
        let file = Path::new(OsStr::from_bytes(file.to_bytes()));
        Some(file.canonicalize().unwrap_or_else(|_| file.to_owned()))
    }

    /// The most payload that one packet carries, in bytes.
    pub fn path_mtu(&self) -> Result<u32> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open and `port` is ours.
        check("ibv_query_port", unsafe {
            (Verbs::get()?.ibv_query_port)(self.0.raw(), 1, &mut port)
        })?;
        Ok(128 << port.active_mtu)
    }
}

/// The `enum ibv_mtu` value for a size in bytes.
pub fn mtu_code(bytes: u32) -> u32 {
    bytes.clamp(256, 4096).ilog2() - 7
}
