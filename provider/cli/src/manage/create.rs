//! Having the kernel make a device, and waiting until programs can use it.

use super::{KERNEL_TIMEOUT, delete::delete};
use crate::system::{
    device::{self, Device},
    driver::Driver,
    interface::{self, Interface},
    module, rtnetlink, wait_for,
};
use anyhow::{Context, Result, anyhow, bail};
use std::{io, path::Path};

/// Leaves a device that programs can use at once, or none.
pub fn create_usable(name: &str, driver: Driver, interface: &Interface) -> Result<Device> {
    module::load_driver(driver)?;
    if interface::in_namespace() && !module::supports_namespaces(driver) {
        let (cause, fix) = module::no_namespaces();
        bail!("{cause}\n  fix: {fix}");
    }
    let netdev = &interface.name;
    if driver == Driver::Siw && interface.loopback && interface.zero_mac {
        // siw's GID is the hardware address, and the kernel treats a zero GID as an empty entry.
        rtnetlink::set_mac(interface, [2, 0, 0, 0, 0, 1])
            .with_context(|| format!("cannot give {netdev} a hardware address"))?;
        eprintln!(
            "ferroce: note: {netdev} now has the hardware address 02:00:00:00:00:01; siw cannot connect without one"
        );
    }
    device::create(name, driver, netdev)
        .map_err(|error| explain_refusal(&error, driver, interface))?;
    wait_until_usable(name).or_else(|error| {
        delete(&device::find(name)?)?;
        Err(error)
    })
}

fn explain_refusal(error: &io::Error, driver: Driver, interface: &Interface) -> anyhow::Error {
    let netdev = &interface.name;
    match error.raw_os_error() {
        Some(libc::EPERM) if interface.kind.as_deref() == Some("vlan") => anyhow!(
            "{netdev} is a VLAN: add the interface under it, whose device then has a GID for the VLAN's address"
        ),
        Some(libc::EPERM) => {
            anyhow!("the kernel refuses a device on {netdev}: that takes CAP_NET_ADMIN on the host")
        }
        Some(libc::EINVAL) if !module::has_driver(driver) => {
            let (cause, fix) = module::missing(driver);
            anyhow!("{cause}\n  fix: {fix}")
        }
        Some(libc::EINVAL) if driver == Driver::Siw && !interface.ethernet => {
            anyhow!("siw does not support the link type of {netdev}: use an Ethernet interface")
        }
        _ => anyhow!(
            "the kernel refuses to put {driver} on {netdev}: {error}\n  fix: look for its reason with: sudo dmesg | tail"
        ),
    }
}

/// The kernel fills the GID table, and udev makes the nodes, some time after the device exists.
pub(super) fn wait_until_usable(name: &str) -> Result<Device> {
    let mut lacking = String::new();
    let usable = wait_for(KERNEL_TIMEOUT, || {
        let device = device::find(name).ok()?;
        lacking = what_it_lacks(&device).unwrap_or_default();
        lacking.is_empty().then_some(device)
    });
    usable.with_context(|| format!("{name} did not become usable: {lacking}"))
}

fn what_it_lacks(device: &Device) -> Option<String> {
    let nodes = [device.node.as_path(), Path::new(device::CONNECTION_NODE)];
    if let Some(node) = nodes.iter().find(|node| !node.exists()) {
        return Some(format!(
            "{} did not appear; in a container, pass /dev/infiniband in",
            node.display()
        ));
    }
    let interface = device
        .interface
        .as_ref()
        .filter(|interface| interface.up && interface.carrier)?;
    if !device.active() {
        return Some("its port stays down".into());
    }
    let gids = device.gids();
    let no_gid = device.driver == Driver::Rxe
        && !interface
            .routable()
            .any(|address| gids.iter().any(|gid| gid.address == address));
    Some(format!(
        "it has no GID for {}",
        interface.routable().next().filter(|_| no_gid)?
    ))
}
