//! The user's cache of what the sandbox has fetched or built.

use super::children::scratch_folder;
use anyhow::Result;
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

/// The cache entry `name`, which `make` fills on first use. It is whole or absent.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = crate::cache::folder()?;
    let entry = cache.join(name);
    if entry.exists() {
        return Ok(entry);
    }
    let lock = File::create(cache.join(format!(".{name}.lock")))?;
    if lock.try_lock().is_err() {
        eprintln!("ferroce: waiting for another sandbox to fetch {name}");
        lock.lock()?;
    }
    if !entry.exists() {
        let scratch = scratch_folder(&cache)?;
        let partial = scratch.path().join(name);
        fs::create_dir(&partial)?;
        make(&partial)?;
        fs::rename(partial, &entry)?;
    }
    Ok(entry)
}
