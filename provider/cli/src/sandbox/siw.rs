//! Debian's kernels leave siw out, so the sandbox builds it from Debian's own kernel source.

use super::{
    children::{command, finish, scratch_folder},
    fetch::{Apt, cached},
    kernel::Kernel,
};
use crate::{
    library::cache_folder,
    system::{entries, file_name, find_program, module},
};
use anyhow::{Context, Result, ensure};
use nix::kmod::{ModuleInitFlags, finit_module};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

pub const FILE: &str = "siw.ko";

/// Returns the module's file.
pub fn build_for(kernel: &Kernel) -> Result<PathBuf> {
    let release = file_name(&kernel.modules);
    let folder = cached(&format!("siw-{release}"), |folder| {
        build(&release, &folder.join(FILE))
    });
    let folder = folder.with_context(|| format!("Linux {release} has no siw module, and none could be built; name another kernel with --kernel, or delete the cached one if it is old"))?;
    Ok(folder.join(FILE))
}

fn build(release: &str, module_file: &Path) -> Result<()> {
    let tools = ["make", "gcc", "xz"]
        .iter()
        .all(|tool| find_program(tool).is_some());
    ensure!(
        tools,
        "the build needs the packages make, gcc, xz-utils and libelf1"
    );
    eprintln!(
        "ferroce: Linux {release} has no siw module; building it from the kernel's source (once)"
    );
    let scratch = scratch_folder(&cache_folder()?)?;
    let mut apt = Apt::new()?;
    let version = apt.unpack(
        &format!("linux-headers-{release}"),
        &["linux-headers-", "linux-kbuild-"],
        scratch.path(),
    )?;
    let series: Vec<_> = release.split('.').take(2).collect();
    let source = format!("linux-source-{}", series.join("."));
    apt.unpack(&format!("{source}={version}"), &[], scratch.path())?;

    let sources = scratch.path().join("usr/src");
    let driver = format!("{source}/drivers/infiniband/sw/siw");
    eprintln!("ferroce: compiling siw");
    finish(
        command("tar")
            .args([
                "--no-same-owner",
                "-xf",
                &format!("{source}.tar.xz"),
                &driver,
            ])
            .current_dir(&sources),
    )?;
    // The Makefile for the architecture includes the common one by its installed path.
    let common = entries(&sources)
        .into_iter()
        .find(|path| file_name(path).contains("-common"));
    let mut make = command("make");
    make.env_remove("MAKEFLAGS")
        .arg("-sC")
        .arg(sources.join(format!("linux-headers-{release}")));
    make.arg("-f").arg(
        common
            .context("the headers have no common part")?
            .join("Makefile"),
    );
    make.arg(format!("M={}", sources.join(&driver).display()));
    finish(make.args([
        "-j4",
        "CC=gcc",
        "CONFIG_RDMA_SIW=m",
        "CONFIG_DEBUG_INFO_BTF_MODULES=",
        "KCFLAGS=-g0",
        "modules",
    ]))?;
    fs::copy(sources.join(driver).join(FILE), module_file)?;
    Ok(())
}

/// In the guest. No index lists this module, so what it needs is loaded by name.
pub fn load(module_file: &File) -> Result<()> {
    let needs = ["crc32c_generic", "libcrc32c", "iw_cm", "ib_uverbs"];
    needs
        .into_iter()
        .filter(|name| module::available(name))
        .try_for_each(module::load)?;
    finit_module(module_file, c"", ModuleInitFlags::empty()).context("cannot load the siw module")
}
