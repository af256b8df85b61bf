//! Making and deleting devices, and keeping the saved list in step.

use crate::{
    saved::{self, Entry, SavedList},
    system::{
        device::{self, Device, Driver},
        holders,
        interface::{self, Interface},
        module, own_command, require_root, wait_for,
    },
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::{fs::File, io, os::unix::fs::OpenOptionsExt, path::Path, process::Stdio, time::Duration};

const KERNEL_LIMIT: Duration = Duration::from_secs(20);

/// Lets one command at a time change the machine, for as long as the file stays open.
pub fn lock(action: &str) -> Result<File> {
    const PATH: &str = "/run/ferroce.lock";
    require_root(action)?;
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(PATH);
    let file = file.with_context(|| format!("cannot open {PATH}"))?;
    file.lock()?;
    Ok(file)
}

fn device_on(netdev: &str, driver: Driver) -> Result<Option<Device>> {
    Ok(device::list()?
        .into_iter()
        .find(|device| device.driver == driver && device.netdev() == Some(netdev)))
}

/// Returns the device, and whether it is new.
pub fn add(netdev: &str, driver: Driver, name: Option<&str>, save: bool) -> Result<(Device, bool)> {
    let interface = interface::find(netdev)?;
    let _lock = lock("adding a device")?;
    let mut list = SavedList::load()?;
    // The list is the host's: a namespace and its interfaces are gone after a reboot.
    let save = save && !interface::in_namespace();
    if save {
        saved::check_netdev(netdev)?;
    }
    let (device, new) = ensure_device(&interface, driver, name, &list)?;
    if save && let Err(error) = remember(&mut list, &device, netdev) {
        if new {
            delete(&device)?;
        }
        return Err(error);
    }
    list.warn();
    for (cause, fix) in interface.troubles(driver) {
        eprintln!(
            "ferroce: warning: {} cannot carry traffic yet: {cause}\n  fix: {fix}",
            device.name
        );
    }
    Ok((device, new))
}

fn remember(list: &mut SavedList, device: &Device, netdev: &str) -> Result<()> {
    let name = saved::device_name(&device.name).ok();
    list.remember(&Entry {
        netdev: netdev.into(),
        driver: device.driver,
        name,
    });
    list.store()
}

fn ensure_device(
    interface: &Interface,
    driver: Driver,
    name: Option<&str>,
    list: &SavedList,
) -> Result<(Device, bool)> {
    let netdev = &interface.name;
    if let Some(device) = device_on(netdev, driver)? {
        let old = &device.name;
        ensure!(
            name.is_none_or(|name| name == old),
            "{netdev} already has the {driver} device {old}; to rename it, first run: ferroce remove {old}"
        );
        module::load_driver(driver)?;
        return Ok((wait_until_usable(old)?, false));
    }
    let name = name.or_else(|| list.find(netdev, driver)?.name.as_deref());
    let name = name.map_or_else(|| free_name(driver, list), str::to_owned);
    ensure!(
        !device::name_in_use(&name),
        "another device is already named {name}"
    );
    if let Some(owner) = list
        .owner_of(&name)
        .filter(|owner| !owner.is_for(netdev, driver))
    {
        bail!(
            "the name {name} is saved for {}; to free it, run: ferroce remove {name}",
            owner.netdev
        );
    }
    Ok((create_usable(&name, driver, interface)?, true))
}

/// Passes over saved names too: their interfaces may be late.
fn free_name(driver: Driver, list: &SavedList) -> String {
    let mut names = (0u32..).map(|number| format!("{driver}{number}"));
    names
        .find(|name| !device::name_in_use(name) && list.owner_of(name).is_none())
        .unwrap_or_default()
}

/// Leaves a device that programs can use at once, or none.
pub fn create_usable(name: &str, driver: Driver, interface: &Interface) -> Result<Device> {
    module::load_driver(driver)?;
    if interface::in_namespace() && !module::supports_namespaces(driver) {
        let (cause, fix) = module::no_namespaces();
        bail!("{cause}\n  fix: {fix}");
    }
    let netdev = &interface.name;
    if driver == Driver::Siw && interface.loopback && interface.zero_mac {
        // siw's GID is the hardware address, and the kernel takes a zero GID for none.
        interface.set_mac([2, 0, 0, 0, 0, 1])?;
        eprintln!(
            "ferroce: note: {netdev} now has the hardware address 02:00:00:00:00:01; siw cannot connect without one"
        );
    }
    device::create(name, driver, netdev).map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM) if interface.kind.as_deref() == Some("vlan") => {
            anyhow!("{netdev} is a VLAN: add the interface under it, whose device then has a GID for the VLAN's address")
        }
        Some(libc::EPERM) => anyhow!("the kernel refuses a device on {netdev}: that takes CAP_NET_ADMIN on the host"),
        _ => anyhow!("the kernel refuses a {driver} device on {netdev}: {error}"),
    })?;
    wait_until_usable(name).or_else(|error| {
        delete(&device::find(name)?)?;
        Err(error)
    })
}

/// The kernel fills the GID table, and udev makes the nodes, some time after the device exists.
fn wait_until_usable(name: &str) -> Result<Device> {
    let mut lacking = String::new();
    let usable = wait_for(KERNEL_LIMIT, || {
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

/// `target` is an interface, a device, or "all". Returns the names of the deleted devices.
pub fn remove(target: &str, drivers: &[Driver], forget: bool) -> Result<Vec<String>> {
    let _lock = lock("removing a device")?;
    let mut list = SavedList::load()?;
    let forget = forget && !interface::in_namespace();
    let chosen = |driver, netdev: Option<&str>, name: Option<&str>| {
        drivers.contains(&driver) && (target == "all" || [netdev, name].contains(&Some(target)))
    };
    let mut devices = own_devices()?;
    devices.retain(|device| chosen(device.driver, device.netdev(), Some(&device.name)));
    let unwanted = |entry: &Entry| {
        chosen(entry.driver, Some(&entry.netdev), entry.name.as_deref())
            || devices.iter().any(|device| entry.describes(device))
    };
    if target != "all" && devices.is_empty() && !(forget && list.entries().iter().any(unwanted)) {
        let known: Vec<_> = own_devices()?
            .iter()
            .map(|device| format!("{} on {}", device.name, device.netdev().unwrap_or_default()))
            .collect();
        let known = if known.is_empty() {
            "there are none".into()
        } else {
            format!("these exist: {}", known.join(", "))
        };
        bail!("{target} is neither a device nor an interface that has one; {known}");
    }
    delete_all(&devices)?;
    if forget {
        list.forget(unwanted);
        list.store()?;
    }
    Ok(devices.into_iter().map(|device| device.name).collect())
}

/// The devices of other network namespaces are visible here too, and not ours to delete.
fn own_devices() -> Result<Vec<Device>> {
    Ok(device::list()?
        .into_iter()
        .filter(|device| device.interface.is_some())
        .collect())
}

/// Deletes none while a program has any of them open.
fn delete_all(devices: &[Device]) -> Result<()> {
    let mut held = Vec::new();
    // A moment's grace for programs that only look, or are on their way out.
    wait_for(Duration::from_secs(1), || {
        let users = devices
            .iter()
            .map(|device| (&device.name, holders::of(device).join(", ")));
        held = users
            .filter(|(_, users)| !users.is_empty())
            .map(|(name, users)| format!("{name} is open in {users}"))
            .collect();
        held.is_empty().then_some(())
    })
    .with_context(|| {
        format!(
            "{}\n  fix: end them and try again; nothing was removed",
            held.join("; ")
        )
    })?;
    devices.iter().try_for_each(delete)
}

/// A child makes the request, because a holder that we cannot see would block it for good.
fn delete(device: &Device) -> Result<()> {
    let mut child = own_command(&["delete-device", &device.index.to_string()]);
    let mut child = child.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let name = &device.name;
    let status = wait_for(KERNEL_LIMIT, || child.try_wait().ok()?).with_context(|| {
        format!("{name} is open in a process that just started or is outside this container; the kernel deletes it when that closes it")
    })?;
    ensure!(
        status.success(),
        "cannot delete {name}: {}",
        io::Error::from_raw_os_error(status.code().unwrap_or(libc::EINTR))
    );
    Ok(())
}

/// The child's side of `delete`. Its exit status is the error number.
pub fn delete_now(index: u32) -> u8 {
    device::delete(index).map_or_else(
        |error| error.raw_os_error().unwrap_or(libc::EIO) as u8,
        |()| 0,
    )
}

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
        list.complaints()
    };
    let mut entries = list.entries();
    entries.retain(|entry| drivers.contains(&entry.driver));
    if mode == Start::ByHand && entries.is_empty() {
        module::load_driver(Driver::Rxe)?;
    }
    // Names go by the list's order, not by the order in which interfaces turn up.
    for entry in entries.iter_mut().filter(|entry| entry.name.is_none()) {
        let existing = device_on(&entry.netdev, entry.driver)?
            .and_then(|device| saved::device_name(&device.name).ok());
        entry.name = Some(existing.unwrap_or_else(|| free_name(entry.driver, &list)));
        list.remember(entry);
    }
    let interfaces = interface::list()?;
    for entry in &entries {
        let outcome = match (
            interfaces
                .iter()
                .find(|interface| interface.name == entry.netdev),
            mode,
        ) {
            (None, Start::ByHand) => Err(anyhow!(interface::no_such(&entry.netdev, &interfaces))),
            (None, _) => Ok(()),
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
        interface.raise()?;
    }
    ensure_device(interface, entry.driver, entry.name.as_deref(), list).map(drop)
}

/// Deletes the devices and unloads their drivers. The saved list stays.
pub fn stop(drivers: &[Driver]) -> Result<()> {
    let _lock = lock("stopping the devices")?;
    let mut devices = own_devices()?;
    devices.retain(|device| drivers.contains(&device.driver));
    delete_all(&devices)?;
    // Unloading would take other namespaces' devices with it.
    let left = device::list()?;
    let mut idle = drivers
        .iter()
        .filter(|driver| left.iter().all(|device| device.driver != **driver));
    idle.try_for_each(|driver| module::unload(driver.module()))
}
