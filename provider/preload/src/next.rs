//! The function that a hook stands in front of.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("not a C string");
        };
        Self {
            name,
            address: AtomicPtr::new(null_mut()),
        }
    }

    /// None if this libc has no such function.
    pub fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.find())
    }

    #[cold]
    fn find(&self) -> Option<NonNull<c_void>> {
        // SAFETY: the name is a C string.
        let address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
        if address.is_null() {
            // SAFETY: takes no argument. The program must not find our error waiting.
            unsafe { libc::dlerror() };
        }
        self.address.store(address, Relaxed);
        NonNull::new(address)
    }
}
