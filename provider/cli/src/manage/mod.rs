//! Making and deleting devices, and keeping the saved list in step.

mod add;
mod create;
mod delete;
mod remove;
mod start;

pub use add::add;
pub use create::create_usable;
pub use delete::delete_in_child;
pub use remove::{remove, stop};
pub use start::{Start, start};

use crate::system::require_root;
use anyhow::{Context, Result};
use std::{fs::File, os::unix::fs::OpenOptionsExt, time::Duration};

/// How long the kernel may take to make or delete a device.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(20);

/// Lets one command at a time change the machine, for as long as the file stays open.
pub fn lock(action: &str) -> Result<File> {
    const PATH: &str = "/run/ferroce.lock";
    require_root(action)?;
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(PATH);
    let file = file.with_context(|| format!("cannot open {PATH}"))?;
    file.lock()?;
    Ok(file)
}
