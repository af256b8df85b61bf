//! This user's folder for what ferroce can make or fetch again.

use crate::system::{entries, file_name};
use anyhow::{Context, Result, ensure};
use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

pub fn folder() -> Result<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    if let Some(named) = variable("FERROCE_CACHE") {
        return own(&named);
    }
    let home = || Some(variable("HOME").filter(|it| is_ours(it))?.join(".cache"));
    // Containers often have a home that cannot be written.
    let usual = variable("XDG_CACHE_HOME").or_else(home);
    let usual = usual.and_then(|cache| own(&cache.join("ferroce")).ok());
    usual.map_or_else(|| temporary(&env::temp_dir()), Ok)
}

/// Whether the path can stand in `LD_PRELOAD` and `RDMAV_DRIVERS`, which have no quoting.
pub fn is_listable(path: &Path) -> bool {
    !path
        .to_string_lossy()
        .contains([':', ';', ' ', '\t', '\n', '$'])
}

/// A folder to load libraries from, which `fill` lays out once for each `key`. It is whole or absent.
pub fn loadable(
    kind: &str,
    key: impl Hash,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let cache = listable_folder()?;
    let entry = cache.join(format!(
        "{kind}-{:016x}",
        hash((env!("CARGO_PKG_VERSION"), key))
    ));
    if !entry.exists() {
        let scratch =
            tempfile::tempdir_in(&cache).with_context(|| advice("cannot write to", &cache))?;
        let partial = scratch.path().join(kind);
        fs::create_dir(&partial)?;
        fill(&partial)?;
        // It fails if another run was first.
        let renamed = fs::rename(partial, &entry);
        if !entry.exists() {
            renamed?;
        }
    }
    Ok(entry)
}

pub fn hash(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}

/// The folders of one kind that [`loadable`] has made.
pub fn loadables(kind: &str) -> Vec<PathBuf> {
    let mut all = listable_folder().map(entries).unwrap_or_default();
    all.retain(|entry| file_name(entry).starts_with(&format!("{kind}-")));
    all
}

fn listable_folder() -> Result<PathBuf> {
    let cache = folder()?;
    match is_listable(&cache) {
        true => Ok(cache),
        false => temporary(Path::new("/tmp")),
    }
}

fn temporary(parent: &Path) -> Result<PathBuf> {
    own(&parent.join(format!("ferroce-{}", nix::unistd::geteuid())))
}

fn is_ours(path: &Path) -> bool {
    let user = nix::unistd::geteuid().as_raw();
    fs::metadata(path).is_ok_and(|found| found.uid() == user)
}

fn own(folder: &Path) -> Result<PathBuf> {
    let made = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(folder);
    made.with_context(|| advice("cannot make", folder))?;
    // Code is loaded from here, so it must not be a folder that somebody else laid out.
    let user = nix::unistd::geteuid().as_raw();
    ensure!(
        is_ours(folder) && fs::symlink_metadata(folder)?.uid() == user,
        "{} belongs to another user; set FERROCE_CACHE to a folder of yours",
        folder.display()
    );
    Ok(folder.canonicalize()?)
}

fn advice(failure: &str, folder: &Path) -> String {
    format!(
        "{failure} {}; set FERROCE_CACHE to a folder of yours",
        folder.display()
    )
}
