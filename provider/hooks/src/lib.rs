//! `ferroce check` preloads this library, to see what no verb shows: memory that is given up, a
//! thread that sleeps for an event, and the ends of an iWARP connection. It passes each call on
//! unchanged, and tells the provider, once that has opened a device.
//!
//! Every hook is called by C, with what its function's manual promises for the arguments.
#![allow(unsafe_code)]

mod heap;
mod mappings;
#[path = "../../preload/src/next.rs"]
mod next;
#[cfg(panic = "abort")]
#[path = "../../src/no_unwinding.rs"]
mod no_unwinding;
mod rdma;

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use ferroce_events::hooks::{Call, Observer};

static OBSERVER: OnceLock<Observer> = OnceLock::new();

fn tell(call: Call) {
    OBSERVER.get().inspect(|observer| observer(&call));
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_check_attach(observer: Observer) {
    OBSERVER.get_or_init(|| observer);
    heap::start();
    mappings::redirect();
}

/// AddressSanitizer refuses to start behind another preload, unless told to.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// A library's own function, or null. The library may be loaded outside the global scope.
fn function_of(library: &CStr, name: &CStr) -> *mut c_void {
    // SAFETY: C strings. With RTLD_NOLOAD this only finds a library that is loaded already.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return handle;
        }
        let function = libc::dlsym(handle, name.as_ptr());
        libc::dlclose(handle);
        function
    }
}
