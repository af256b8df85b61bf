//! Fetches what the sandbox lacks into the user's cache, through the machine's own apt and pip.

use super::children::{command, finish, scratch_folder};
use crate::{
    library::cache_folder,
    system::{entries, file_name, find_program},
};
use anyhow::{Context, Result, ensure};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// The cache entry `name`, which `make` fills on first use. It is whole or absent.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache_folder()?;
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

/// Downloads and unpacks Debian packages. It installs nothing and needs no root.
pub struct Apt {
    scratch: tempfile::TempDir,
    own_lists: bool,
}

impl Apt {
    pub fn new() -> Result<Self> {
        ensure!(find_program("apt-get").is_some(), "this machine has no apt");
        Ok(Self {
            scratch: scratch_folder(&cache_folder()?)?,
            own_lists: false,
        })
    }

    fn lists(&self) -> PathBuf {
        self.scratch.path().join("lists")
    }

    fn apt_get(&self) -> Command {
        let mut apt = command("apt-get");
        // apt's own download user cannot reach a private folder.
        apt.args(["-o", "APT::Sandbox::User=root", "-o", "Acquire::Retries=3"]);
        if self.own_lists {
            apt.args(["-o", "Acquire::Languages=none"]);
            for setting in ["Dir::State::Lists", "Dir::Cache"] {
                apt.arg("-o")
                    .arg(format!("{setting}={}", self.lists().display()));
            }
        }
        apt
    }

    /// `package` is NAME or NAME=VERSION.
    fn download(&mut self, package: &str) -> Result<PathBuf> {
        let folder = self.scratch.path().join("debs").join(package);
        fs::create_dir_all(&folder)?;
        let attempt = |apt: &Self| {
            finish(
                apt.apt_get()
                    .args(["download", package])
                    .current_dir(&folder),
            )
        };
        let mut outcome = attempt(self);
        if outcome.is_err() && !self.own_lists {
            eprintln!("ferroce: the machine's package lists are missing or old; fetching new ones");
            self.own_lists = true;
            fs::create_dir_all(self.lists().join("partial"))?;
            // An unrelated source that fails does not matter if the download then works.
            let _ = finish(self.apt_get().arg("update"));
            outcome = attempt(self);
        }
        outcome.with_context(|| format!("cannot download {package}"))?;
        entries(&folder)
            .pop()
            .with_context(|| format!("apt has no {package}"))
    }

    /// Unpacks a package, and those of its dependencies whose names start with one of `follow`.
    /// Returns the package's version.
    pub fn unpack(&mut self, package: &str, follow: &[&str], root: &Path) -> Result<String> {
        let deb = self.download(package)?;
        eprintln!("ferroce: unpacking {}", file_name(&deb));
        finish(command("dpkg-deb").arg("--extract").arg(&deb).arg(root))?;
        let field = |name| {
            finish(
                command("dpkg-deb")
                    .arg("--field")
                    .arg(&deb)
                    .arg(name)
                    .stdout(Stdio::piped()),
            )
        };
        for dependency in dependencies(&field("Depends")?) {
            if follow.iter().any(|start| dependency.starts_with(start)) {
                self.unpack(dependency, follow, root)?;
            }
        }
        Ok(field("Version")?.trim().to_owned())
    }
}

/// The first choice of each entry in a Depends field.
fn dependencies(field: &str) -> impl Iterator<Item = &str> {
    field
        .split(',')
        .filter_map(|entry| entry.split_whitespace().next())
}

/// virtme-ng's `virtme-run`: the installed one, or else a copy from PyPI.
pub fn virtme_run() -> Result<Command> {
    const RELEASE: &str = "1.42";
    if find_program("virtme-run").is_some() {
        return Ok(command("virtme-run"));
    }
    let folder = cached(&format!("virtme-ng-{RELEASE}"), |folder| {
        eprintln!("ferroce: fetching virtme-ng {RELEASE} (once)");
        // Its dependencies serve the vng front end only.
        let install = [
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--disable-pip-version-check",
            "--target",
        ];
        finish(
            command("python3")
                .args(install)
                .arg(folder)
                .arg(format!("virtme-ng=={RELEASE}"))
                .env("PIP_ROOT_USER_ACTION", "ignore"),
        )
        .context("cannot fetch virtme-ng: install the package virtme-ng or python3-pip")
        .map(drop)
    })?;
    let mut python = command("python3");
    python
        .arg(folder.join("bin/virtme-run"))
        .env("PYTHONPATH", folder);
    Ok(python)
}

/// A statically linked busybox for the guest's initramfs, or None to let virtme-ng look for one.
pub fn busybox() -> Result<Option<PathBuf>> {
    if find_program("apt-get").is_none() || Path::new("/usr/share/doc/busybox-static").exists() {
        return Ok(None);
    }
    let root = cached("busybox", |root| {
        Apt::new()?.unpack("busybox-static", &[], root).map(drop)
    })?;
    Ok(["bin/busybox", "usr/bin/busybox"]
        .iter()
        .map(|path| root.join(path))
        .find(|path| path.exists()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_depends_field_gives_each_first_choice() {
        let field =
            "dracut | initramfs-tools (>= 0.1), linux-modules-7.2+deb14-amd64 (= 7.2-1), kmod\n";
        let names: Vec<_> = super::dependencies(field).collect();
        assert_eq!(names, ["dracut", "linux-modules-7.2+deb14-amd64", "kmod"]);
    }
}
