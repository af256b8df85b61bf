//! What the device asks of the kernel.

pub mod file_mapping;
pub mod life;
pub mod maps;
pub mod socket;
pub mod space;
pub mod thread;

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::Result;

/// A sparse file in memory. No client can shrink it, which would fault every other user.
pub fn shared_file(name: &CStr, length: u64) -> Result<OwnedFd> {
    let file = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    nix::unistd::ftruncate(&file, length as i64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    Ok(file)
}

pub fn errno(error: io::Error) -> Errno {
    error.try_into().unwrap_or(Errno::EIO)
}
