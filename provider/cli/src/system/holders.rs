//! The processes that have a device open.

use super::{attribute, device::Device, entries, file_name};
use nix::sys::stat::makedev;
use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

/// Each as "name (pid N)".
pub fn of(device: &Device) -> Vec<String> {
    let number = device
        .node_number()
        .map(|(major, minor)| makedev(major, minor));
    let node = device.node.to_string_lossy();
    let is_node = |path: &Path| {
        fs::metadata(path)
            .is_ok_and(|file| file.file_type().is_char_device() && Some(file.rdev()) == number)
    };
    // A mapped queue keeps the device open after its descriptor is closed.
    let maps_node = |process: &Path| {
        let maps = fs::read(process.join("maps")).unwrap_or_default();
        String::from_utf8_lossy(&maps)
            .lines()
            .any(|line| line.ends_with(&*node))
    };
    let holder = |process: &Path| {
        let pid: u32 = file_name(process).parse().ok()?;
        let holds = entries(process.join("fd")).iter().any(|fd| is_node(fd)) || maps_node(process);
        holds.then(|| {
            format!(
                "{} (pid {pid})",
                attribute(process.join("comm")).unwrap_or_default()
            )
        })
    };
    entries("/proc")
        .iter()
        .filter_map(|process| holder(process))
        .collect()
}
