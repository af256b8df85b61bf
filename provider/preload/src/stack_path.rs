//! Paths that are built without the heap.

use std::ffi::c_char;

use rustix::io::{Errno, Result};

/// A C string on the stack, which may be small: hence less than `PATH_MAX`.
pub struct Path([u8; 1024]);

impl Path {
    pub fn join(parts: &[&[u8]]) -> Result<Self> {
        let mut path = Self([0; _]);
        let mut room = path.0.iter_mut();
        for byte in parts.iter().copied().flatten().chain(&[0]) {
            *room.next().ok_or(Errno::NAMETOOLONG)? = *byte;
        }
        Ok(path)
    }

    pub fn as_ptr(&self) -> *const c_char {
        self.0.as_ptr().cast()
    }
}
