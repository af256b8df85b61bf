//! `ferroce start`.

use super::{
    add::{device_on, ensure_device, free_name},
    lock,
};
use crate::{
    saved::{self, Entry, SavedList},
    system::{
        driver::Driver,
        interface::{self, Interface},
        module, rtnetlink,
    },
};
use anyhow::{Context, Result, anyhow, ensure};

/// Who asks for the saved devices.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// Raises their links, and counts a missing interface as a failure.
    ByHand,
    /// Leaves links to the network's configuration, and missing interfaces to udev.
    Boot,
    /// As at boot, for the one interface with this index.
    Hotplug(u32),
}

/// Makes every saved device that it can, and then fails if any could not be made.
pub fn start(drivers: &[Driver], mode: Start) -> Result<()> {
    let _lock = lock("starting the saved devices")?;
    let mut list = SavedList::load()?;
    let mut failures = if matches!(mode, Start::Hotplug(_)) {
        Vec::new()
    } else {
        list.line_errors()
    };
    let interfaces = rtnetlink::interfaces()?;
    let mut entries = list.entries();
    // Two lines may give one interface by different names. The first counts.
    let counts = |entry: &Entry| {
        entry
            .interface(&interfaces)
            .is_none_or(|interface| list.find(interface, entry.driver) == Some(entry))
    };
    entries.retain(|entry| drivers.contains(&entry.driver) && counts(entry));
    if mode == Start::ByHand && entries.is_empty() {
        module::load_driver(Driver::Rxe)?;
    }
    // Names go by the list's order, not by the order in which interfaces appear.
    for entry in entries.iter_mut().filter(|entry| entry.name.is_none()) {
        let existing = entry
            .interface(&interfaces)
            .map(|interface| device_on(interface, entry.driver));
        let existing = existing.transpose()?.flatten();
        let name = existing.and_then(|device| saved::device_name(&device.name).ok());
        entry.name = Some(name.unwrap_or_else(|| free_name(entry.driver, &list)));
        list.remember(entry);
    }
    for entry in &entries {
        let not_found = || interface::not_found_message(&entry.netdev, &interfaces);
        let outcome = match (entry.interface(&interfaces), mode) {
            (None, Start::ByHand) => Err(anyhow!(not_found())),
            (None, Start::Boot) => {
                eprintln!("ferroce: note: a saved device has to wait: {}", not_found());
                Ok(())
            }
            (None, Start::Hotplug(_)) => Ok(()),
            (Some(interface), Start::Hotplug(index)) if interface.index != index => Ok(()),
            (Some(interface), _) => restore(entry, interface, mode, &list),
        };
        failures.extend(outcome.err().map(|error| format!("{error:#}")));
    }
    if let Err(error) = list.store() {
        eprintln!("ferroce: warning: {error:#}");
    }
    ensure!(failures.is_empty(), "{}", failures.join("\nferroce: "));
    Ok(())
}

fn restore(entry: &Entry, interface: &Interface, mode: Start, list: &SavedList) -> Result<()> {
    if mode == Start::ByHand && !interface.up {
        rtnetlink::set_up(interface).with_context(|| format!("cannot raise {}", interface.name))?;
    }
    ensure_device(interface, entry.driver, entry.name.as_deref(), list).map(drop)
}
