//! Debian's kernels leave siw out, so the sandbox builds it from Debian's own kernel source.

use super::{
    apt::Apt,
    cache::cached,
    children::{command, finish, scratch_folder},
    kernel::Kernel,
    tools,
};
use crate::system::{distribution::Package, entries, file_name, module};
use anyhow::{Context, Result};
use nix::kmod::{ModuleInitFlags, finit_module};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

pub const FILE: &str = "siw.ko";

/// Returns the module's file.
pub fn build_for(kernel: &Kernel) -> Result<PathBuf> {
    let release = file_name(&kernel.modules);
    let folder = cached(&format!("siw-accept-fix-{release}"), |folder| {
        build(&release, &folder.join(FILE))
    });
    let folder = folder.with_context(|| format!("Linux {release} has no siw module, and none could be built; name another kernel with --kernel, or delete the cached one if it is old"))?;
    Ok(folder.join(FILE))
}

fn build(release: &str, module_file: &Path) -> Result<()> {
    let mut apt = Apt::new()?;
    let programs = [
        ("make", Package::new("make", "make")),
        ("gcc", Package::new("gcc", "gcc")),
        ("xz", Package::new("xz-utils", "xz")),
    ];
    tools::require("building it", &programs)?;
    eprintln!(
        "ferroce: Linux {release} has no siw module; building it from the kernel's source (once)"
    );
    let scratch = scratch_folder(&crate::cache::folder()?)?;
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
    let cm = sources.join(&driver).join("siw_cm.c");
    fs::write(&cm, with_accept_fix(&fs::read_to_string(&cm)?))?;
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

/// `siw_accept` replies before it starts to read the socket, and a first message that arrives in
/// between is never delivered. This starts reading first, as the tests' guests do.
fn with_accept_fix(source: &str) -> String {
    let mut fixed = String::new();
    for line in source.split_inclusive('\n') {
        if line.contains("siw_dbg_cep(") && line.contains("send mpa reply, ") {
            fixed += "if (!wait_for_peer_rts) siw_qp_socket_assoc(cep, qp);\n";
        }
        fixed += line;
    }
    if fixed == source {
        eprintln!(
            "ferroce: warning: the fix for a race in siw_accept does not apply to this kernel"
        );
    }
    fixed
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
