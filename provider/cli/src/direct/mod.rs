//! The direct device, from the command's side: the folder that leads programs to it, and its process.

pub mod folder;
pub mod policy;
pub mod process;
mod sysfs;

use crate::system::{
    device::{self},
    driver::Driver,
    gid::Gid,
};
use std::{
    env,
    ffi::{CStr, OsStr},
    net::Ipv6Addr,
    os::unix::ffi::OsStrExt,
    sync::LazyLock,
};

/// Selects the direct device. `run` and `env` pass it on, so a job's own `ferroce run` stays there.
pub const VARIABLE: &str = "FERROCE_DIRECT";

pub fn is_selected() -> bool {
    static SELECTED: LazyLock<bool> = LazyLock::new(|| {
        let value = env::var_os(VARIABLE).unwrap_or_default();
        match value.to_string_lossy().trim() {
            "1" => return true,
            "" | "0" => {}
            other => eprintln!("ferroce: {VARIABLE} is {other:?}, not 0 or 1; using 0"),
        }
        false
    });
    *SELECTED
}

/// Whether a plain `ferroce run` would use it.
pub fn is_chosen() -> bool {
    is_selected() || !device::any_can_be_opened()
}

/// The entry of its GID table to give programs.
pub const GID: Gid = Gid {
    index: 1,
    address: ferroce_wire::FIRST_GIDS[1].to_canonical(),
    live: true,
};

pub fn gids() -> Vec<Gid> {
    let entry = |(index, (address, _)): (u8, (Ipv6Addr, _))| Gid {
        index,
        address: address.to_canonical(),
        live: true,
    };
    (0..).zip(sysfs::gids()).map(entry).collect()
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
