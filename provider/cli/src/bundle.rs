//! The libraries that a command from `cargo install` carries in itself.

use crate::{
    cache,
    library::{CHECK_HOOKS, FILE, PRELOAD},
};
use anyhow::{Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use std::{fs, path::PathBuf};

#[cfg(bundled)]
static CONTENTS: Option<[&[u8]; 3]> = Some([
    include_bytes!(concat!(env!("LIBRARIES"), "/libferroce.so")),
    include_bytes!(concat!(env!("LIBRARIES"), "/libferroce_preload.so")),
    include_bytes!(concat!(env!("LIBRARIES"), "/libferroce_check.so")),
]);
#[cfg(not(bundled))]
static CONTENTS: Option<[&[u8]; 3]> = None;

/// The provider's file in this user's cache, with the preloads beside it.
pub fn unpack() -> Result<Option<PathBuf>> {
    let Some(contents) = CONTENTS else {
        return Ok(None);
    };
    let folder = cache::loadable("libraries", contents, |folder| {
        for (name, bytes) in [FILE, PRELOAD, CHECK_HOOKS].into_iter().zip(contents) {
            fs::write(folder.join(name), bytes)?;
        }
        Ok(())
    })?;
    ensure!(
        !statvfs(&folder)?.flags().contains(FsFlags::ST_NOEXEC),
        "no library can be loaded from {}, which is mounted noexec\n  fix: set FERROCE_CACHE to another folder of yours",
        folder.display()
    );
    Ok(Some(folder.join(FILE)))
}
