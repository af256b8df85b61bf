//! The direct device, from the command's side: the folder that leads programs to it, and its process.

pub mod folder;
pub mod process;
mod sysfs;

use crate::system::device::{self, Driver};
use std::{
    env,
    ffi::{CStr, OsStr},
    os::unix::ffi::OsStrExt,
};

/// Selects the direct device. `run` and `env` pass it on, so a job's own `ferroce run` stays there.
pub const VARIABLE: &str = "FERROCE_DIRECT";

pub fn is_selected() -> bool {
    env::var(VARIABLE).is_ok_and(|value| value.trim() == "1")
}

/// That of the kernel's first rxe device, so that commands written for that one keep working.
pub fn name() -> String {
    let devices = device::list().unwrap_or_default();
    let first = devices.into_iter().find(|it| it.driver == Driver::Rxe);
    first.map_or("rxe0".into(), |device| device.name)
}

/// One of the names in [`ferroce_wire::launch`].
pub fn os_str(name: &CStr) -> &OsStr {
    OsStr::from_bytes(name.to_bytes())
}
