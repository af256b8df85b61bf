//! The folder that programs are led to: links to our files, and the stand-ins for the kernel's.

use super::sysfs;
use crate::{
    cache,
    library::{Library, PRELOAD},
};
use anyhow::{Context, Result};
use ferroce_wire::launch::COMMAND;
use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

/// This user's folder. Runs that would lay out the same one share it.
pub fn for_user(library: &Library) -> Result<PathBuf> {
    let (command, files) = (env::current_exe()?, sysfs::files(&super::name()));
    let preload = library.preload()?;
    // Hosts and containers may share a cache, and cannot see each other's commands.
    let host = nix::sys::utsname::uname()?;
    let kind = format!("direct-{:016x}", cache::hash(host.nodename()));
    cache::loadable(&kind, (&command, library, &preload, &files), |folder| {
        remove_orphans(&kind);
        fill(folder, library, &files)
    })
}

/// Removes the folders of commands that are gone.
fn remove_orphans(kind: &str) {
    for folder in cache::loadables(kind) {
        if folder
            .join(COMMAND)
            .try_exists()
            .is_ok_and(|exists| !exists)
        {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

/// Lays one out in a folder that exists.
pub fn lay_out(folder: &Path, library: &Library) -> Result<()> {
    fill(folder, library, &sysfs::files(&super::name()))
}

fn fill(folder: &Path, library: &Library, files: &[(String, String)]) -> Result<()> {
    library.link_from(folder)?;
    symlink(library.preload()?, folder.join(PRELOAD))?;
    symlink(env::current_exe()?, folder.join(COMMAND))?;
    for (name, line) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, format!("{line}\n")))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
