//! Every system call that the drivers and control verbs make. Commands go by ioctl, whose format
//! is stable, and not through libibverbs' helpers, whose signatures change without notice.

mod command;
mod device;
mod direct;
mod doorbell;
mod memory;
mod queues;
mod system;
mod thread;

use std::os::fd::RawFd;

pub use device::{Object, Undo};
pub use direct::close;
pub use memory::Region;
pub use queues::{CqSpec, QpSpec, SrqSpec};
pub use system::{
    can_map, coarse_now, is_readable, locked_memory_limit, now, read_own_memory, release,
    runnable_tasks, sleep,
};
pub use thread::spawn_thread;

/// An open uverbs device. libibverbs owns the descriptor, and closes it with the context.
#[derive(Clone, Copy)]
pub struct Kernel {
    fd: RawFd,
    driver_id: u32,
}

impl Kernel {
    pub fn new(fd: RawFd, driver_id: u32) -> Self {
        Self { fd, driver_id }
    }
}
