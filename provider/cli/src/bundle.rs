//! The libraries that a command from `cargo install` carries in itself.

use crate::cache;
use anyhow::{Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use std::{fs, path::PathBuf};

#[cfg(bundled)]
macro_rules! files {
    ($($name:literal),*) => {
        &[$(($name, include_bytes!(concat!(env!("LIBRARIES"), "/", $name)))),*]
    };
}

/// Each library's name and bytes.
#[cfg(bundled)]
static FILES: &[(&str, &[u8])] = files!(
    "libferroce.so",
    "libferroce_preload.so",
    "libferroce_check.so"
);
#[cfg(not(bundled))]
static FILES: &[(&str, &[u8])] = &[];

/// The folder of this user's cache that holds them. None if the command carries none.
pub fn unpack() -> Result<Option<PathBuf>> {
    if FILES.is_empty() {
        return Ok(None);
    }
    let folder = cache::loadable("libraries", FILES, |folder| {
        for (name, bytes) in FILES {
            fs::write(folder.join(name), bytes)?;
        }
        Ok(())
    })?;
    ensure!(
        !statvfs(&folder)?.flags().contains(FsFlags::ST_NOEXEC),
        "no library can be loaded from {}, which is mounted noexec\n  fix: set FERROCE_CACHE to another folder of yours",
        folder.display()
    );
    Ok(Some(folder))
}
