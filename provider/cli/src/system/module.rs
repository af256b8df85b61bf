//! Kernel modules.

use super::{device::Driver, find_program};
use anyhow::{Context, Result, bail, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

pub fn kernel_release() -> String {
    let system = nix::sys::utsname::uname();
    system.map_or_else(
        |_| "unknown".into(),
        |system| system.release().to_string_lossy().into_owned(),
    )
}

fn running_kernel_folder() -> PathBuf {
    Path::new("/lib/modules").join(kernel_release())
}

fn listed(index: &Path, module: &str) -> bool {
    let file = format!("/{module}.ko");
    fs::read_to_string(index).is_ok_and(|text| text.contains(&file))
}

/// Whether the kernel whose modules are in `folder` has this one, built in or not.
pub fn provided_by(folder: &Path, module: &str) -> bool {
    ["modules.dep", "modules.builtin"]
        .iter()
        .any(|index| listed(&folder.join(index), module))
}

fn built_in(module: &str) -> bool {
    listed(&running_kernel_folder().join("modules.builtin"), module)
}

pub fn loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists() || built_in(module)
}

pub fn available(module: &str) -> bool {
    loaded(module) || provided_by(&running_kernel_folder(), module)
}

fn modprobe(arguments: &[&str]) -> Result<()> {
    let program =
        find_program("modprobe").context("modprobe is missing: install the kmod package")?;
    let output = Command::new(program).args(arguments).output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

pub fn load(module: &str) -> Result<()> {
    if loaded(module) {
        return Ok(());
    }
    modprobe(&[module]).with_context(|| format!("cannot load the kernel module {module}"))
}

pub fn unload(module: &str) -> Result<()> {
    if !loaded(module) || built_in(module) {
        return Ok(());
    }
    modprobe(&["-r", module]).with_context(|| format!("cannot unload the kernel module {module}"))
}

/// Loads a driver and what programs need to reach it.
pub fn load_driver(driver: Driver) -> Result<()> {
    if let Err(error) = load(driver.module()) {
        let (cause, fix) = missing(driver);
        if !available(driver.module()) {
            bail!("{cause}\n  fix: {fix}");
        }
        bail!("{error:#}\n  fix: {fix}");
    }
    ["ib_uverbs", "rdma_ucm"].into_iter().try_for_each(load)
}

/// What to say of a driver that the kernel lacks: the cause and the remedy.
pub fn missing(driver: Driver) -> (String, String) {
    let release = kernel_release();
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let sandbox = match driver {
        Driver::Rxe => "ferroce sandbox",
        Driver::Siw => "ferroce sandbox --type siw",
    };
    (
        format!(
            "the kernel module {} is missing from Linux {release}",
            driver.module()
        ),
        format!(
            "{}; or run programs without it: {sandbox} -- CMD",
            source(driver, &release, &os_release)
        ),
    )
}

fn source(driver: Driver, release: &str, os_release: &str) -> String {
    let ids = os_release
        .lines()
        .filter(|line| line.starts_with("ID"))
        .collect::<String>();
    let option = format!("CONFIG_RDMA_{}", driver.to_string().to_uppercase());
    if release.contains("microsoft") {
        format!("give WSL2 a kernel built with {option}")
    } else if ids.contains("ubuntu") {
        format!("sudo apt install linux-modules-extra-{release}")
    } else if ids.contains("debian") && driver == Driver::Rxe {
        format!(
            "boot Debian's standard kernel: sudo apt install --reinstall {}",
            debian_kernel_package()
        )
    } else if ids.contains("fedora") {
        format!("sudo dnf install kernel-modules-{release} kernel-modules-extra-{release}")
    } else {
        format!("boot a kernel built with {option}")
    }
}

pub fn debian_kernel_package() -> &'static str {
    if cfg!(target_arch = "aarch64") {
        "linux-image-arm64"
    } else {
        "linux-image-amd64"
    }
}

/// Whether the loaded driver carries traffic outside the first network namespace.
pub fn supports_namespaces(driver: Driver) -> bool {
    // Distributions backport, so look for the code. Every user may read the names.
    driver == Driver::Siw
        || fs::read_to_string("/proc/kallsyms").is_ok_and(|names| names.contains(" rxe_ns_"))
}

/// What to say in a network namespace that rxe does not support: the cause and the remedy.
pub fn no_namespaces() -> (String, String) {
    (
        format!("this is a network namespace, and rxe in Linux {} does not support them: it sends and receives in the host's only", kernel_release()),
        "add the device on the host and share the host's network (docker run --network host), or boot Linux 7.2 or later".into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_names_the_distributions_package() {
        let ubuntu = "NAME=Ubuntu\nID=ubuntu\nID_LIKE=debian\n";
        assert_eq!(
            source(Driver::Rxe, "6.8.0-1-azure", ubuntu),
            "sudo apt install linux-modules-extra-6.8.0-1-azure"
        );
        assert!(
            source(Driver::Rxe, "5.15.1-microsoft-standard-WSL2", ubuntu)
                .contains("CONFIG_RDMA_RXE")
        );
        assert!(source(Driver::Rxe, "6.1.0", "ID=debian").contains("linux-image-"));
        assert!(source(Driver::Siw, "6.1.0", "ID=debian").contains("CONFIG_RDMA_SIW"));
    }
}
