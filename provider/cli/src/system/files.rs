//! Reading and replacing small files.

use anyhow::{Context, Result};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};
use xattr::FileExt;

/// A sysfs attribute without its newline.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn read_if_present(path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
    match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other
            .map(Some)
            .with_context(|| format!("cannot read {}", path.as_ref().display())),
    }
}

/// The paths in a folder, sorted. A folder that cannot be read has none.
pub fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = listing.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Replaces a file so that a reader, or a crash, sees all of the old text or all of the new.
/// An existing file keeps its owner, mode and ACL, and a symbolic link stays one.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = target.parent().context("it has no folder")?;
        make_public_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        copy_access_rights(&target, file.as_file())?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Where there is no old file, everybody may read the new one.
fn copy_access_rights(old: &Path, new: &File) -> io::Result<()> {
    let Ok(metadata) = fs::metadata(old) else {
        return new.set_permissions(fs::Permissions::from_mode(0o644));
    };
    fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
    for name in ["system.posix_acl_access", "security.selinux"] {
        if let Ok(Some(value)) = xattr::get(old, name)
            && new.get_xattr(name)?.as_ref() != Some(&value)
        {
            new.set_xattr(name, &value)?;
        }
    }
    new.set_permissions(metadata.permissions())
}

/// Makes a folder that every user can read, whatever the umask.
fn make_public_folder(folder: &Path) -> io::Result<()> {
    if folder.exists() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), make_public_folder)?;
    fs::create_dir(folder)?;
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewritten_file_keeps_its_mode_and_its_link() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        write_atomically(&link, b"new").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(entries(folder.path()), [file, link]);
    }
}
