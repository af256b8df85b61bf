//! `ferroce add`.

use super::{
    create::{create_usable, wait_until_usable},
    delete::delete,
    lock,
};
use crate::{
    saved::{self, Entry, SavedList},
    system::{
        device::{self, Device},
        driver::Driver,
        interface::{self, Interface},
        module, rtnetlink, shell_word,
    },
};
use anyhow::{Result, bail, ensure};

/// Returns the device, and whether it is new.
pub fn add(netdev: &str, driver: Driver, name: Option<&str>, save: bool) -> Result<(Device, bool)> {
    let interface = rtnetlink::find_interface(netdev)?;
    let _lock = lock("adding a device")?;
    // The list is the host's: a namespace and its interfaces are gone after a reboot.
    let save = save && !interface::in_namespace();
    let mut list = if save {
        saved::check_netdev(netdev)?;
        SavedList::load()?
    } else {
        SavedList::load_or_warn().unwrap_or_default()
    };
    let (device, new) = ensure_device(&interface, driver, name, &list)?;
    if save && let Err(error) = remember(&mut list, &device, &interface, netdev) {
        if new {
            delete(&device)?;
        }
        return Err(error);
    }
    list.warn();
    for (cause, fix) in interface.problems(driver) {
        eprintln!(
            "ferroce: warning: {} cannot carry traffic yet: {cause}\n  fix: {fix}",
            device.name
        );
    }
    Ok((device, new))
}

/// `netdev` is the name by which the user gave the interface.
fn remember(
    list: &mut SavedList,
    device: &Device,
    interface: &Interface,
    netdev: &str,
) -> Result<()> {
    let interfaces = rtnetlink::interfaces()?;
    let outdated = |entry: &Entry| entry.predates_rename(device, &interfaces);
    let replaced = list.entries().into_iter().find(outdated);
    list.forget(outdated);
    require_name_free(&device.name, interface, device.driver, list)?;
    let netdev = list
        .find(interface, device.driver)
        .map_or(netdev, |entry| &entry.netdev)
        .to_owned();
    list.remember(&Entry {
        netdev: netdev.clone(),
        driver: device.driver,
        name: saved::device_name(&device.name).ok(),
    });
    list.store()?;
    if let Some(old) = replaced {
        eprintln!(
            "ferroce: note: {} was saved for {}, which is gone; it is now saved for {netdev}",
            device.name, old.netdev
        );
    }
    Ok(())
}

pub(super) fn device_on(interface: &Interface, driver: Driver) -> Result<Option<Device>> {
    let matches =
        |device: &Device| device.driver == driver && device.netdev() == Some(&interface.name);
    Ok(device::list()?.into_iter().find(matches))
}

/// Makes the device unless it exists. Returns it, and whether it is new.
pub(super) fn ensure_device(
    interface: &Interface,
    driver: Driver,
    name: Option<&str>,
    list: &SavedList,
) -> Result<(Device, bool)> {
    let netdev = &interface.name;
    if let Some(device) = device_on(interface, driver)? {
        let old = &device.name;
        ensure!(
            name.is_none_or(|name| name == old),
            "{netdev} already has the {driver} device {old}; to rename it, first run: ferroce remove {}",
            shell_word(old)
        );
        module::load_driver(driver)?;
        return Ok((wait_until_usable(old)?, false));
    }
    let name = name.or_else(|| list.find(interface, driver)?.name.as_deref());
    let name = name.map_or_else(|| free_name(driver, list), str::to_owned);
    ensure!(
        !device::name_in_use(&name),
        "another device is already named {name}"
    );
    require_name_free(&name, interface, driver, list)?;
    Ok((create_usable(&name, driver, interface)?, true))
}

/// Where the list gives one name to two interfaces, either may have it.
fn require_name_free(
    name: &str,
    interface: &Interface,
    driver: Driver,
    list: &SavedList,
) -> Result<()> {
    let is_own = list
        .find(interface, driver)
        .is_some_and(|entry| entry.is_named(name));
    if !is_own && let Some(owner) = list.owner_of(name) {
        bail!(
            "the name {name} is saved for {}; to free it, run: ferroce remove {name}",
            owner.netdev
        );
    }
    Ok(())
}

/// Skips saved names too: their interfaces may appear later.
pub(super) fn free_name(driver: Driver, list: &SavedList) -> String {
    let mut names = (0u32..).map(|number| format!("{driver}{number}"));
    names
        .find(|name| !device::name_in_use(name) && list.owner_of(name).is_none())
        .unwrap_or_default()
}
