//! The programs that boot the guest: installed ones where they will do, and else fetched ones.

use super::{
    accelerator,
    apt::Apt,
    cache::cached,
    children::{command, finish},
};
use crate::system::{
    distribution::{Distribution, Package, how_to_install},
    find_program,
};
use anyhow::{Context, Result, ensure};
use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// The release of virtme-ng that is fetched. It is the first that runs without udev.
const FETCHED: (u32, u32) = (1, 42);
/// Earlier releases keep their overlays in /tmp, and so cannot also overlay /tmp itself.
const OLDEST: (u32, u32) = (1, 26);

/// Fails, with the command that installs them, if any of these programs is missing.
pub fn require(purpose: &str, programs: &[(&str, Package)]) -> Result<()> {
    let missing = programs
        .iter()
        .filter(|(program, _)| find_program(program).is_none());
    let (programs, packages): (Vec<_>, Vec<_>) = missing.copied().unzip();
    ensure!(
        programs.is_empty(),
        "{purpose} needs {}\n  fix: {}",
        programs.join(", "),
        how_to_install(&packages)
    );
    Ok(())
}

/// The programs that are never fetched.
pub fn require_installed() -> Result<()> {
    let qemu = accelerator::qemu();
    // RHEL has only qemu-kvm, so dnf would not find the package.
    ensure!(
        Distribution::current() != Distribution::Rhel || find_program(&qemu).is_some(),
        "the sandbox needs {qemu} with 9p file sharing, which RHEL does not package"
    );
    let qemu_package = if cfg!(target_arch = "aarch64") {
        Package::new("qemu-system-arm", "qemu-system-aarch64")
    } else {
        Package::new("qemu-system-x86", "qemu-system-x86")
    };
    let programs = [
        (qemu.as_str(), qemu_package),
        ("python3", Package::new("python3", "python3")),
        ("depmod", Package::new("kmod", "kmod")),
        ("file", Package::new("file", "file")),
        ("ip", Package::new("iproute2", "iproute")),
    ];
    require("the sandbox", &programs)
}

/// The release of an installed `virtme-run`. The original virtme, which lacks our options, has no
/// `vng` beside it.
fn release_of(virtme_run: &Path) -> Option<(u32, u32)> {
    let mut vng = Command::new(virtme_run.with_file_name("vng"));
    vng.arg("--version")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let printed = finish(&mut vng).ok()?;
    let mut numbers = printed
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|word| word.parse().ok());
    numbers.next().zip(numbers.next())
}

/// virtme-ng's `virtme-run`: the installed one if it will do, or else a copy from PyPI.
pub fn virtme_run() -> Result<Command> {
    let needed = if find_program("udevadm").is_some() {
        OLDEST
    } else {
        FETCHED
    };
    if find_program("virtme-run").is_some_and(|installed| release_of(&installed) >= Some(needed)) {
        return Ok(command("virtme-run"));
    }
    let release = format!("{}.{}", FETCHED.0, FETCHED.1);
    let folder = cached(&format!("virtme-ng-{release}"), |folder| {
        eprintln!("ferroce: fetching virtme-ng {release} (once)");
        let mut pip = command("python3");
        // Its dependencies serve the vng front end only.
        pip.args(["-m", "pip", "install", "--quiet", "--no-deps"]);
        pip.args(["--disable-pip-version-check", "--target"])
            .arg(folder);
        pip.arg(format!("virtme-ng=={release}"))
            .env("PIP_ROOT_USER_ACTION", "ignore");
        finish(&mut pip).map(drop).with_context(|| {
            let install = how_to_install(&[Package::new("python3-pip", "python3-pip")]);
            format!("cannot fetch virtme-ng, which takes PyPI and pip ({install})")
        })
    })?;
    let mut python = command("python3");
    python
        .arg(folder.join("bin/virtme-run"))
        .env("PYTHONPATH", folder);
    Ok(python)
}

/// A statically linked busybox for the guest's initramfs, or None to let virtme-ng look for one.
pub fn busybox() -> Result<Option<PathBuf>> {
    if !Distribution::current().uses_apt() || Path::new("/usr/share/doc/busybox-static").exists() {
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
