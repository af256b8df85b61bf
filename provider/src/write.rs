//! `write`, without libc's wrapper. That is a point where `pthread_cancel` ends a thread, which
//! would leave a published entry with no doorbell, or a lock held.
#![allow(unsafe_code)]

use std::os::fd::RawFd;

use nix::errno::Errno;

/// # Safety
///
/// `length` bytes can be read at `bytes`, and whatever they ask of the descriptor is sound.
pub unsafe fn write(fd: RawFd, bytes: *const u8, length: usize) -> nix::Result<usize> {
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::syscall(libc::SYS_write, fd, bytes, length) })
        .map(|written| written as usize)
}

/// Gives up in silence: a closed stderr is no reason to fail a verb.
pub fn write_to_stderr(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        // SAFETY: the pointer and the length are those of a slice.
        match unsafe { write(libc::STDERR_FILENO, bytes.as_ptr(), bytes.len()) } {
            Ok(written @ 1..) => bytes = bytes.get(written..).unwrap_or_default(),
            Err(Errno::EINTR) => {}
            _ => return,
        }
    }
}
