//! Which paths are ours, and where they lead.

use std::ffi::CStr;

use rustix::io::Result;

use crate::file::Kind;
use crate::settings;
use crate::stack_path::Path;

pub enum Target {
    Device(Kind),
    /// The folder from which librdmacm reads the ABI's version.
    CmClass,
    /// Something else in the trees that stand in for the kernel's.
    Tree,
}

/// None for a path that is not ours.
pub fn target(path: &CStr) -> Option<Target> {
    let mut names = path
        .to_bytes()
        .strip_prefix(b"/")?
        .split(|byte| *byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."));
    let mut next = || names.next().unwrap_or_default();
    match (next(), next()) {
        (b"dev", b"infiniband") => Some(match (next(), next()) {
            (b"uverbs0", b"") => Target::Device(Kind::Verbs),
            (b"rdma_cm", b"") => Target::Device(Kind::Cm),
            _ => Target::Tree,
        }),
        (b"sys", b"class") => match (next(), next()) {
            (class, _) if class.starts_with(b"infiniband") => Some(Target::Tree),
            (b"misc", b"rdma_cm") => Some(Target::CmClass),
            _ => None,
        },
        _ => None,
    }
}

/// The stand-in for one of our paths. That of a device is an empty file.
pub fn stand_in(path: &CStr) -> Result<Path> {
    Path::join(&[settings::get().folder, path.to_bytes()])
}
