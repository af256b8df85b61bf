//! Whether to run the guest under KVM.

use super::{
    cache::cached,
    children::{Group, command},
};
use crate::system::{attribute, wait_for};
use anyhow::Result;
use std::{env::consts::ARCH, fs::File, path::Path, process::Stdio, time::Duration};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Accelerator {
    /// KVM if a trial boot with it works, or else emulation
    Auto,
    /// Hardware virtualisation
    Kvm,
    /// Emulation
    Tcg,
}

pub fn qemu() -> String {
    format!("qemu-system-{ARCH}")
}

impl Accelerator {
    pub fn uses_kvm(self, kernel: &Path) -> Result<bool> {
        match self {
            Self::Kvm => Ok(true),
            Self::Tcg => Ok(false),
            Self::Auto
                if File::options()
                    .read(true)
                    .write(true)
                    .open("/dev/kvm")
                    .is_err() =>
            {
                Ok(false)
            }
            Self::Auto => kvm_works(kernel),
        }
    }
}

/// Some hosts have a /dev/kvm on which every guest hangs. The answer holds until the host reboots.
fn kvm_works(kernel: &Path) -> Result<bool> {
    let boot = attribute("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let verdict = cached(&format!("kvm-{boot}"), |folder| {
        eprintln!("ferroce: trying KVM");
        // With no root file system the kernel panics, which ends QEMU.
        let mut trial = command(&qemu());
        trial.args([
            "-accel",
            "kvm",
            "-cpu",
            "host",
            "-m",
            "512",
            "-nodefaults",
            "-display",
            "none",
            "-no-reboot",
        ]);
        trial
            .args(["-append", "panic=-1", "-kernel"])
            .arg(kernel)
            .stderr(Stdio::null());
        if cfg!(target_arch = "aarch64") {
            trial.args(["-machine", "virt,gic-version=host"]);
        }
        let mut trial = Group::spawn(&mut trial)?;
        if wait_for(Duration::from_secs(5), || trial.0.try_wait().ok()?)
            .is_some_and(|status| status.success())
        {
            File::create(folder.join("works"))?;
        } else {
            eprintln!("ferroce: KVM does not work here, so the guest is emulated");
        }
        Ok(())
    })?;
    Ok(verdict.join("works").exists())
}
