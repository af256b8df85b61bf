//! `ferroce direct-device`: the device's process, which the first program to open it starts.

use super::os_str;
use anyhow::{Context, Result};
use ferroce_wire::launch::LOG_VARIABLE;
use nix::{
    sched::{CpuSet, sched_setaffinity},
    sys::signal::{SigHandler, SigSet, Signal, signal},
    unistd::{self, Pid},
};
use std::{
    env,
    fs::{self, File},
    io,
    os::fd::AsFd,
};

pub fn main() -> Result<u8> {
    drop_inheritance()?;
    if let Some(path) = env::var_os(os_str(LOG_VARIABLE))
        && let Ok(log) = File::options().create(true).append(true).open(path)
    {
        unistd::dup2_stderr(log)?;
    }
    env::set_current_dir("/")?;
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    unistd::dup2_stdin(File::open("/dev/null")?)?;
    ferroce_device::serve(listener).context("the direct device failed")?;
    Ok(0)
}

/// The device serves other programs too, and may outlive the one that started it. So it must not
/// hold that one's pipes open, ignore its signals, or compete for the processor it is pinned to.
#[allow(unsafe_code)]
fn drop_inheritance() -> Result<()> {
    let names = fs::read_dir("/proc/self/fd").context("cannot read /proc")?;
    let open: Vec<i32> = names
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open.into_iter().filter(|&number| number > 2) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    for ending in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
        // SAFETY: the default action runs no code of ours.
        unsafe { signal(ending, SigHandler::SigDfl) }?;
    }
    SigSet::empty().thread_set_mask()?;
    let mut all = CpuSet::new();
    (0..CpuSet::count()).try_for_each(|cpu| all.set(cpu))?;
    // Where policy forbids it, the device works as well, if slower.
    let _ = sched_setaffinity(Pid::from_raw(0), &all);
    Ok(())
}
