//! Memory for the length of a call, without the program's heap.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

/// Private, zeroed pages.
pub struct Pages {
    start: *mut c_void,
    length: usize,
}

impl Pages {
    pub fn new(length: usize) -> Result<Self> {
        Self::near(null_mut(), length)
    }

    /// At `hint` if that is free, and otherwise anywhere.
    pub fn near(hint: *mut c_void, length: usize) -> Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(hint, length, rights, MapFlags::PRIVATE)? };
        Ok(Self { start, length })
    }

    pub fn start(&self) -> *mut c_void {
        self.start
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours alone, and lives as long as the borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.length) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        let _ = unsafe { mm::munmap(self.start, self.length) };
    }
}

/// Lends `length` bytes, from the stack if they are few.
pub fn with_buffer<T>(length: usize, work: impl FnOnce(&mut [u8]) -> Result<T>) -> Result<T> {
    match [0; 1024].get_mut(..length) {
        Some(buffer) => work(buffer),
        None => work(Pages::new(length)?.bytes()),
    }
}
