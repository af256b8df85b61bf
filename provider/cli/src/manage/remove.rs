//! `ferroce remove` and `ferroce stop`.

use super::{
    delete::{delete, require_unused},
    lock,
};
use crate::{
    saved::{Entry, SavedList},
    system::{
        device::{self, Device},
        driver::Driver,
        interface, module, rtnetlink,
    },
};
use anyhow::{Result, bail};

/// `target` is "all", or else a device, or else an interface. Returns the names of the deleted
/// devices. With `forget`, they also leave the saved list.
pub fn remove(target: &str, drivers: &[Driver], forget: bool) -> Result<Vec<String>> {
    let _lock = lock("removing a device")?;
    let mut list = if forget && !interface::in_namespace() {
        SavedList::load()?
    } else {
        SavedList::default()
    };
    let interfaces = rtnetlink::interfaces()?;
    let mut devices = own_devices(drivers)?;
    let existing = describe(&devices);
    let is_device = device::name_in_use(target) || list.owner_of(target).is_some();
    let interface = interfaces
        .iter()
        .find(|interface| interface.is_called(target));
    let selected = |netdev: &str, name: Option<&str>| match target {
        "all" => true,
        _ if is_device => name == Some(target),
        _ => netdev == target || interface.is_some_and(|interface| interface.is_called(netdev)),
    };
    devices.retain(|device| selected(device.netdev().unwrap_or_default(), Some(&device.name)));
    let belongs_to = |entry: &Entry, devices: &[Device]| {
        devices
            .iter()
            .any(|device| entry.describes(device) || entry.predates_rename(device, &interfaces))
    };
    let unwanted = |entry: &Entry| {
        drivers.contains(&entry.driver) && selected(&entry.netdev, entry.name.as_deref())
            || belongs_to(entry, &devices)
    };
    if target != "all" && devices.is_empty() && !list.entries().iter().any(unwanted) {
        bail!("{target} is neither a device nor an interface that has one; {existing}");
    }
    require_unused(&devices)?;

    // The list changes first, because that can be undone and a deletion cannot.
    let mut shortened = list.clone();
    shortened.forget(unwanted);
    shortened.store()?;
    for (deleted, device) in devices.iter().enumerate() {
        if let Err(error) = delete(device) {
            if list.entries().iter().any(unwanted) {
                list.forget(|entry| belongs_to(entry, &devices[..deleted]));
                list.store_again()?;
            }
            return Err(error);
        }
    }
    Ok(devices.into_iter().map(|device| device.name).collect())
}

fn describe(devices: &[Device]) -> String {
    let each: Vec<_> = devices
        .iter()
        .map(|device| format!("{} on {}", device.name, device.netdev().unwrap_or_default()))
        .collect();
    if each.is_empty() {
        "there are none".into()
    } else {
        format!("these exist: {}", each.join(", "))
    }
}

/// The devices of other network namespaces are visible here too, and not ours to delete.
fn own_devices(drivers: &[Driver]) -> Result<Vec<Device>> {
    Ok(device::list()?
        .into_iter()
        .filter(|device| device.interface.is_some() && drivers.contains(&device.driver))
        .collect())
}

/// Deletes the devices and unloads their drivers. The saved list stays.
pub fn stop(drivers: &[Driver]) -> Result<()> {
    let _lock = lock("stopping the devices")?;
    let devices = own_devices(drivers)?;
    require_unused(&devices)?;
    devices.iter().try_for_each(delete)?;
    // Unloading would take other namespaces' devices with it.
    let left = device::list()?;
    let mut idle = drivers
        .iter()
        .filter(|driver| left.iter().all(|device| device.driver != **driver));
    idle.try_for_each(|driver| module::unload(driver.module()))
}
