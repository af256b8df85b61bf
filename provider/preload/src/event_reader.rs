//! Lets the thread that reads a channel take an id's events before another thread destroys the id.
//!
//! A destroy withdraws them. A thread that `poll` has just woken for one then blocks for ever in
//! `rdma_get_cm_event`, as that of a recent `rping` does. The kernel has the same race, but a card's
//! slow teardown hides it.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use rustix::io::{Errno, Result};
use rustix::thread::gettid;

use crate::call::pause;
use crate::file::File;

/// A process whose reader has not come after this many pauses is never held up again.
const PATIENCE: u32 = 100;
const NOBODY: i32 = 0;

/// The thread that last made a blocking read. Files may share a place, which costs a wait at worst.
fn reader(file: File) -> &'static AtomicI32 {
    static READERS: [AtomicI32; 256] = [const { AtomicI32::new(NOBODY) }; 256];
    &READERS[usize::from(file.socket.as_raw_fd() as u8)]
}

pub fn note(file: File) {
    reader(file).store(gettid().as_raw_pid(), Relaxed);
}

/// Repeats `destroy` while it gives EAGAIN. None if the events are to be dropped after all.
pub fn give_time(file: File, mut destroy: impl FnMut() -> Result<()>) -> Option<Result<()>> {
    static GAVE_UP: AtomicBool = AtomicBool::new(false);
    let thread = reader(file).load(Relaxed);
    if thread == NOBODY || thread == gettid().as_raw_pid() || GAVE_UP.load(Relaxed) {
        return None;
    }
    for _ in 0..PATIENCE {
        match destroy() {
            Err(Errno::AGAIN) => pause(),
            done => return Some(done),
        }
    }
    GAVE_UP.store(true, Relaxed);
    None
}
