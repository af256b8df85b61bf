//! What the machine has: interfaces, RDMA devices, kernel modules and processes.

pub mod device;
pub mod gid;
pub mod holders;
pub mod interface;
pub mod module;
mod netlink;

use anyhow::{Context, Result, ensure};
use std::{
    env, fs,
    io::Write,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

pub fn require_root(action: &str) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "{action} needs root: run it again with sudo"
    );
    Ok(())
}

/// A sysfs attribute without its newline.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn read_if_present(path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
    match fs::read(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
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

/// Looks in `PATH`, and in the administrator's folders that a user's `PATH` leaves out.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// This program again, for one of its hidden subcommands.
pub fn own_command(arguments: &[&str]) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ferroce").args(arguments).stdin(Stdio::null());
    command
}

/// Replaces a file so that a reader, or a crash, sees all of the old text or all of the new.
/// An existing file keeps its mode, and a symbolic link stays one.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = target.parent().context("it has no folder")?;
        make_public_folder(folder)?;
        let mode = fs::metadata(&target).map_or(0o644, |old| old.permissions().mode());
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        file.as_file()
            .set_permissions(fs::Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        Ok(fs::File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a folder that every user can read, whatever the umask.
fn make_public_folder(folder: &Path) -> std::io::Result<()> {
    if folder.exists() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), make_public_folder)?;
    fs::create_dir(folder)?;
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755))
}

/// Asks until there is an answer, or the time is up.
pub fn wait_for<T>(limit: Duration, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        let answer = ask();
        if answer.is_some() || Instant::now() >= deadline {
            return answer;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// A word as it must be typed in a shell.
pub fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-./@+=,".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_a_quoted_word_back_unchanged() {
        for word in ["eth0", "", "a b", "it's", "$(id);`x`*"] {
            let script = format!("printf '[%s]' {}", shell_word(word));
            let shell = Command::new("sh").args(["-c", &script]).output();
            assert_eq!(shell.unwrap().stdout, format!("[{word}]").into_bytes());
        }
    }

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
