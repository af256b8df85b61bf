//! Kernel modules.

use super::{distribution::Distribution, driver::Driver, find_program};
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

/// Whether the module is a stand-in that loads and does nothing, as MLNX_OFED's `rdma_rxe` is.
/// A real driver declares the kind of link that it makes.
pub fn is_stub(folder: &Path, driver: Driver) -> bool {
    let alias = format!("alias rdma-link-{driver} ");
    listed(&folder.join("modules.dep"), driver.module())
        && fs::read_to_string(folder.join("modules.alias")).is_ok_and(|text| !text.contains(&alias))
}

/// Whether the running kernel can make devices of this type.
pub fn has_driver(driver: Driver) -> bool {
    available(driver.module()) && !is_stub(&running_kernel_folder(), driver)
}

/// Loads a driver and what programs need to reach it.
pub fn load_driver(driver: Driver) -> Result<()> {
    if let Err(error) = load(driver.module()) {
        if !has_driver(driver) {
            let (cause, fix) = missing(driver);
            bail!("{cause}\n  fix: {fix}");
        }
        bail!(
            "{error:#}\n  fix: look for the kernel's reason with: sudo dmesg | tail; or {}",
            without_module(driver)
        );
    }
    ["ib_uverbs", "rdma_ucm"].into_iter().try_for_each(load)
}

/// The advice for those who cannot have the driver.
fn without_module(driver: Driver) -> &'static str {
    match driver {
        Driver::Rxe => {
            "run programs on the direct device, which needs no module: ferroce run -- CMD"
        }
        Driver::Siw => "run programs without it: ferroce sandbox --type siw -- CMD",
    }
}

/// The cause and the fix for a driver that the kernel lacks.
pub fn missing(driver: Driver) -> (String, String) {
    let (module, release, folder) = (driver.module(), kernel_release(), running_kernel_folder());
    let (cause, mut fix) = if is_stub(&folder, driver) {
        (
            format!(
                "the kernel module {module} is a dummy that makes no devices, as MLNX_OFED and DOCA-OFED install"
            ),
            format!("uninstall the package that owns the file that `modinfo -n {module}` names"),
        )
    } else {
        let config = fs::read_to_string(format!("/boot/config-{release}"))
            .or_else(|_| fs::read_to_string(folder.join("config")));
        (
            format!("the kernel module {module} is missing from Linux {release}"),
            how_to_get(
                driver,
                &release,
                Distribution::current(),
                config.ok().as_deref(),
            ),
        )
    };
    if driver == Driver::Rxe && has_driver(Driver::Siw) {
        fix += "; or use this kernel's SoftiWARP: sudo ferroce add --type siw INTERFACE";
    }
    let without = without_module(driver);
    let fix = match driver {
        Driver::Rxe => format!(
            "{without}; or, to reach other hosts, {fix}; or try a real rxe in a guest: ferroce sandbox -- CMD"
        ),
        Driver::Siw => format!("{fix}; or {without}"),
    };
    (cause, fix)
}

/// `config` is the kernel's build configuration, where the machine has it.
fn how_to_get(
    driver: Driver,
    release: &str,
    distribution: Distribution,
    config: Option<&str>,
) -> String {
    let option = format!("CONFIG_RDMA_{}", driver.to_string().to_uppercase());
    let was_built = config.map(|config| config.contains(&format!("{option}=m")));
    match (distribution, was_built) {
        _ if release.contains("microsoft") => format!("give WSL2 a kernel built with {option}"),
        (Distribution::Ubuntu, None | Some(true)) => {
            format!("sudo apt install linux-modules-extra-{release}")
        }
        (Distribution::Ubuntu, _) => format!(
            "boot the standard kernel: sudo apt install {}",
            distribution.kernel_package()
        ),
        (Distribution::Debian, _) if driver == Driver::Rxe => format!(
            "boot Debian's standard kernel: sudo apt install --reinstall {}",
            distribution.kernel_package()
        ),
        // Only some releases of RHEL build the driver.
        (Distribution::Fedora, None | Some(true)) | (Distribution::Rhel, Some(true)) => {
            format!("sudo dnf install kernel-modules-{release} kernel-modules-extra-{release}")
        }
        _ => format!("boot a kernel built with {option}"),
    }
}

/// Whether the loaded driver carries traffic outside the first network namespace.
pub fn supports_namespaces(driver: Driver) -> bool {
    // Distributions backport, so look for the symbols. Every user may read their names.
    driver == Driver::Siw
        || fs::read_to_string("/proc/kallsyms").is_ok_and(|names| names.contains(" rxe_ns_"))
}

/// The cause and the fix in a network namespace that rxe does not support.
pub fn no_namespaces() -> (String, String) {
    (
        format!("this is a network namespace, and rxe in Linux {} does not support them: it sends and receives in the host's only", kernel_release()),
        "use the direct device (ferroce run --direct -- CMD); or add the device on the host and share the host's network (docker run --network host), or boot Linux 7.2 or later".into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_is_advised_only_if_it_can_hold_the_module() {
        use {Distribution::*, Driver::*};
        let (built, left_out) = (
            Some("CONFIG_RDMA_RXE=m\n"),
            Some("# CONFIG_RDMA_RXE is not set\nCONFIG_RDMA_SIW=m\n"),
        );
        for (driver, release, distribution, config, advice) in [
            (
                Rxe,
                "6.8-azure",
                Ubuntu,
                None,
                "apt install linux-modules-extra-6.8-azure",
            ),
            (
                Rxe,
                "5.15-kvm",
                Ubuntu,
                left_out,
                "apt install linux-image-generic",
            ),
            (
                Rxe,
                "5.15-microsoft",
                Ubuntu,
                None,
                "WSL2 a kernel built with CONFIG_RDMA_RXE",
            ),
            (Rxe, "6.1", Debian, left_out, "--reinstall linux-image-"),
            (Siw, "6.1", Debian, built, "built with CONFIG_RDMA_SIW"),
            (
                Rxe,
                "6.11.fc41",
                Fedora,
                None,
                "kernel-modules-extra-6.11.fc41",
            ),
            (
                Rxe,
                "4.18.el8",
                Rhel,
                built,
                "kernel-modules-extra-4.18.el8",
            ),
            (
                Rxe,
                "6.12.el10",
                Rhel,
                left_out,
                "built with CONFIG_RDMA_RXE",
            ),
            (Rxe, "6.12.el10", Rhel, None, "built with CONFIG_RDMA_RXE"),
        ] {
            let given = how_to_get(driver, release, distribution, config);
            assert!(given.contains(advice), "{release}: {given}");
        }
    }
}
