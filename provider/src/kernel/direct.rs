//! The direct device's own methods and its doorbell.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};

use ferroce_engine::methods::{self, ATTR_DESCRIPTOR, ATTR_IN, ATTR_OUT, Identity, Route};
use ferroce_wire::{Doorbell, Request, kind};
use zerocopy::{Immutable, IntoBytes};

use super::Kernel;
use super::command::Command;
use crate::abi::sys::UVERBS_OBJECT_DEVICE;
use crate::error::{Errno, Result};

#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct Message(Request, Doorbell);

impl Kernel {
    pub fn identify(self) -> Result<Identity> {
        let mut identity = Identity::default();
        Command::new(UVERBS_OBJECT_DEVICE, methods::IDENTIFY)
            .output(ATTR_OUT, &mut identity)
            .run(self)?;
        Ok(identity)
    }

    /// Also returns the arena's count of segments.
    pub fn open_arena(self, serial: u64) -> Result<(OwnedFd, usize)> {
        let mut segments = 0_u32;
        let descriptor = Command::new(UVERBS_OBJECT_DEVICE, methods::OPEN_ARENA)
            .value(ATTR_IN, serial)
            .output(ATTR_OUT, &mut segments)
            .create(self, ATTR_DESCRIPTOR)?;
        // SAFETY: the call has just opened it for us.
        let file = unsafe { OwnedFd::from_raw_fd(descriptor as i32) };
        Ok((file, segments as usize))
    }

    pub fn route(self, qp_num: u32, remote_qp: u32) -> Result<Route> {
        let mut route = Route::default();
        Command::new(UVERBS_OBJECT_DEVICE, methods::ROUTE)
            .value(ATTR_IN, [qp_num, remote_qp])
            .output(ATTR_OUT, &mut route)
            .run(self)?;
        Ok(route)
    }

    /// Has the device copy the messages that wait in a CQ's entries to their buffers.
    pub fn place_messages(self, cq_handle: u32) -> Result<()> {
        Command::new(UVERBS_OBJECT_DEVICE, methods::PLACE_MESSAGES)
            .value(ATTR_IN, cq_handle)
            .run(self)
    }

    /// Raw system calls, since libc's are cancellation points. A failure means that the device is
    /// dead, which the next verb reports.
    pub fn ring_direct_doorbell(self, kind: u32, number: u32) {
        let request = Request {
            kind: kind::DOORBELL,
            ..Default::default()
        };
        let message = Message(request, Doorbell { kind, number });
        let (bytes, flags) = (message.as_bytes(), libc::MSG_NOSIGNAL);
        // SAFETY: the pointer and the length are those of a slice, and there is no address.
        let send = || unsafe {
            libc::syscall(
                libc::SYS_sendto,
                self.fd,
                bytes.as_ptr(),
                bytes.len(),
                flags,
                0_usize,
                0_usize,
            )
        };
        while matches!(Errno::result(send()), Err(Errno::EINTR | Errno::EAGAIN)) {
            std::thread::yield_now();
        }
    }
}

/// Closes a descriptor without libc's `close`, which is a cancellation point.
pub fn close(file: OwnedFd) {
    // SAFETY: the descriptor is ours, and is not used again.
    unsafe { libc::syscall(libc::SYS_close, std::os::fd::IntoRawFd::into_raw_fd(file)) };
}
