//! Fetching packages through the machine's own apt configuration.

use super::children::{command, finish, scratch_folder};
use crate::system::{distribution::Distribution, entries, file_name};
use anyhow::{Context, Result, ensure};
use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// Downloads and unpacks Debian packages. It installs nothing and needs no root.
pub struct Apt {
    scratch: tempfile::TempDir,
    /// It has fetched package lists of its own, because the machine's did not do.
    own_lists: bool,
    unpacked: HashSet<String>,
}

impl Apt {
    pub fn new() -> Result<Self> {
        ensure!(
            Distribution::current().uses_apt(),
            "the sandbox can fetch packages on Debian and Ubuntu only"
        );
        Ok(Self {
            scratch: scratch_folder(&crate::cache::folder()?)?,
            own_lists: false,
            unpacked: HashSet::new(),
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
        self.unpacked.insert(package.to_owned());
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
            let wanted = follow.iter().any(|start| dependency.starts_with(start));
            // Ubuntu's kernel and module packages depend on each other.
            if wanted && !self.unpacked.contains(dependency) {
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
