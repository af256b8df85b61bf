//! Threads of our own.

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::error::Result;

/// Starts a detached thread that takes none of the program's signals.
pub fn spawn_thread(name: &'static str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let callers = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    callers.thread_set_mask()?;
    spawned
        .map(drop)
        .map_err(|error| error!(EAGAIN, "cannot start the thread {name}: {error}"))
}
