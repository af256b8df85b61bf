//! The libraries that a command from `cargo install` carries in itself.

use crate::cache;
use anyhow::{Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use std::{fs, path::PathBuf};

macro_rules! libraries {
    ($($constant:ident = $name:literal),*) => {
        $(pub const $constant: &str = $name;)*

        /// Each library's name and bytes.
        static FILES: &[(&str, &[u8])] = &[$(
            #[cfg(bundled)]
            ($name, include_bytes!(concat!(env!("LIBRARIES"), "/", $name)))
        ),*];
    };
}

libraries!(
    FILE = "libferroce.so",
    PRELOAD = "libferroce_preload.so",
    CHECK_HOOKS = "libferroce_check.so"
);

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
