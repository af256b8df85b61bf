//! Having the kernel delete a device, which it does only once no program has it open.

use super::KERNEL_TIMEOUT;
use crate::system::{
    device::{self, Device},
    holders, own_command, wait_for,
};
use anyhow::{Context, Result, ensure};
use std::{io, process::Stdio, time::Duration};

/// Fails, naming the programs, if any of the devices is open.
pub(super) fn require_unused(devices: &[Device]) -> Result<()> {
    let mut held = Vec::new();
    // Wait a moment for programs that only query the device, or are exiting.
    wait_for(Duration::from_secs(1), || {
        let users = devices
            .iter()
            .map(|device| (&device.name, holders::of(device).join(", ")));
        held = users
            .filter(|(_, users)| !users.is_empty())
            .map(|(name, users)| format!("{name} is open in {users}"))
            .collect();
        held.is_empty().then_some(())
    })
    .with_context(|| {
        format!(
            "{}\n  fix: end them and try again; nothing was removed",
            held.join("; ")
        )
    })
}

/// A child makes the request, because a holder that we cannot see would block it for good.
pub(super) fn delete(device: &Device) -> Result<()> {
    let mut child = own_command(&["delete-device", &device.index.to_string()]);
    let mut child = child.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let name = &device.name;
    let status = wait_for(KERNEL_TIMEOUT, || child.try_wait().ok()?).with_context(|| {
        format!("{name} is open in a process that just started or is outside this container; the kernel deletes it when that closes it")
    })?;
    ensure!(
        status.success(),
        "cannot delete {name}: {}",
        io::Error::from_raw_os_error(status.code().unwrap_or(libc::EINTR))
    );
    Ok(())
}

/// The child's side of `delete`. Its exit status is the error number.
pub fn delete_in_child(index: u32) -> u8 {
    device::delete(index).map_or_else(
        |error| error.raw_os_error().unwrap_or(libc::EIO) as u8,
        |()| 0,
    )
}
