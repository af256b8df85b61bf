//! The kernel that the guest boots.

use super::{
    apt::Apt,
    cache::cached,
    children::{command, finish},
};
use crate::system::{distribution::Distribution, driver::Driver, entries, file_name, module};
use anyhow::{Context, Result, ensure};
use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

pub struct Kernel {
    pub image: PathBuf,
    pub modules: PathBuf,
}

/// The kernels under `root`, laid out as on an installed system, whose images we may read.
fn kernels_under(root: &Path) -> impl Iterator<Item = Kernel> {
    entries(root.join("lib/modules"))
        .into_iter()
        .rev()
        .filter_map(move |modules| {
            let images = [
                root.join(format!("boot/vmlinuz-{}", file_name(&modules))),
                modules.join("vmlinuz"),
            ];
            let image = images.into_iter().find(|image| File::open(image).is_ok())?;
            Some(Kernel { image, modules })
        })
}

impl Kernel {
    /// The one named, or else an installed one that will do, or else the distribution's own.
    pub fn choose(named: Option<&Path>, drivers: &[Driver]) -> Result<Self> {
        if let Some(image) = named {
            return Self::named(image);
        }
        let installed =
            kernels_under(Path::new("/")).find(|kernel| kernel.lacks(drivers).is_none());
        if let Some(kernel) = installed {
            return Ok(kernel);
        }
        let root = cached("kernel", fetch)
            .context("cannot get a kernel for the guest; name one with --kernel")?;
        let kernel = kernels_under(&root).next();
        kernel.with_context(|| {
            format!(
                "{} holds no kernel: delete it and try again",
                root.display()
            )
        })
    }

    fn named(image: &Path) -> Result<Self> {
        let image = image
            .canonicalize()
            .with_context(|| format!("cannot open {}", image.display()))?;
        let same = |kernel: &Kernel| {
            kernel
                .image
                .canonicalize()
                .is_ok_and(|found| found == image)
        };
        let found = image.ancestors().flat_map(kernels_under).find(same);
        found.with_context(|| {
            format!(
                "{} must be a readable DIR/boot/vmlinuz-X with its modules in DIR/lib/modules/X",
                image.display()
            )
        })
    }

    /// The first module that the guest needs and this kernel has not.
    pub fn lacks(&self, drivers: &[Driver]) -> Option<&'static str> {
        let always = ["9pnet_virtio", "overlay", "dummy", "rdma_ucm"];
        let mut needed = always
            .into_iter()
            .chain(drivers.iter().map(|driver| driver.module()));
        let stub = drivers
            .iter()
            .find(|driver| module::is_stub(&self.modules, **driver));
        let missing = needed.find(|name| !module::provided_by(&self.modules, name));
        missing.or(stub.map(|driver| driver.module()))
    }
}

fn fetch(root: &Path) -> Result<()> {
    let mut apt = Apt::new()?;
    let package = Distribution::current().kernel_package();
    eprintln!("ferroce: fetching a kernel for the guest (once): {package}");
    apt.unpack(
        package,
        &["linux-image-", "linux-binary-", "linux-modules-"],
        root,
    )?;
    // Releases differ in whether modules, and kmod's idea of them, are under /usr.
    if root.join("lib").exists() {
        fs::create_dir_all(root.join("usr/lib"))?;
        symlink("../../lib/modules", root.join("usr/lib/modules"))?;
    } else {
        symlink("usr/lib", root.join("lib"))?;
    }
    let kernel = kernels_under(root)
        .next()
        .with_context(|| format!("{package} holds no kernel"))?;
    for hardware in [
        "sound",
        "drivers/gpu",
        "drivers/media",
        "drivers/net/ethernet",
        "drivers/net/wireless",
        "drivers/scsi",
        "drivers/usb",
        "drivers/infiniband/hw",
    ] {
        let _ = fs::remove_dir_all(kernel.modules.join("kernel").join(hardware));
    }
    eprintln!("ferroce: indexing its modules");
    finish(
        command("depmod")
            .arg("-b")
            .arg(root)
            .arg(file_name(&kernel.modules)),
    )?;
    ensure!(kernel.lacks(&[]).is_none(), "{package} has no RDMA support");
    Ok(())
}
