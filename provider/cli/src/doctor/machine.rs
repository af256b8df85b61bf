//! The checks that are about the machine rather than one device.

use super::{Finding, local, veth};
use crate::{
    libfabric,
    saved::{self, Entry, SavedList},
    status,
    system::{
        device::{self, Device},
        driver::Driver,
        interface::{self, Interface},
        module, rtnetlink, shell_word,
    },
};
use anyhow::Result;

pub fn examine(only: Option<&str>) -> Result<Vec<Finding>> {
    let devices = only.map_or_else(device::list, |name| Ok(vec![device::find(name)?]))?;
    let interfaces = rtnetlink::interfaces()?;
    let mut findings = Vec::new();
    let no_driver = !Driver::ALL.iter().any(|driver| module::has_driver(*driver));
    if interface::in_namespace() {
        findings.extend(namespace(&devices));
    } else if only.is_none() {
        findings.extend(persistence(&devices, &interfaces));
    }
    if devices.is_empty() && !super::any_problem(&findings) {
        let (cause, fix) = status::how_to_get_one(&interfaces);
        let check = if no_driver { "module" } else { "device" };
        findings.push(Finding::problem(
            check,
            format!("the kernel has no device: {cause}"),
            fix,
        ));
    }
    if no_driver {
        findings.splice(..0, super::direct::examine());
    }
    let all = device::list()?;
    for device in &devices {
        findings.extend(
            local::examine(device)
                .into_iter()
                .chain(veth::examine(device, &all))
                .map(|finding| finding.about(&device.name)),
        );
    }
    if !devices.is_empty() {
        findings.extend(stale_registrations());
    }
    Ok(findings)
}

fn stale_registrations() -> Option<Finding> {
    let (name, value) = libfabric::NO_CACHE;
    (libfabric::cache_is_at_default() && libfabric::open_mpi_is_affected()).then(|| {
        Finding::warning(
            "mpi",
            "this Open MPI moves wrong data over libfabric's verbs;ofi_rxm, on any card too: \
             UCX's memory hooks hide freed buffers from libfabric's cache of registrations",
            format!("mpirun -x {name}={value} ..., or start each rank with `ferroce run`"),
        )
    })
}

fn namespace(devices: &[Device]) -> Option<Finding> {
    let ours = |device: &&Device| device.interface.is_some();
    let only_siw = devices.iter().any(|device| ours(&device))
        && devices
            .iter()
            .filter(ours)
            .all(|device| device.driver == Driver::Siw);
    if only_siw || !module::has_driver(Driver::Rxe) {
        None
    } else if !module::loaded(Driver::Rxe.module()) {
        let message = "this is a network namespace; whether rxe supports them shows once its module is loaded";
        Some(Finding::warning(
            "namespace",
            message,
            "sudo modprobe rdma_rxe",
        ))
    } else if !module::supports_namespaces(Driver::Rxe) {
        let (cause, fix) = module::no_namespaces();
        Some(Finding::problem("namespace", cause, fix))
    } else if devices.is_empty() || devices.iter().any(|device| ours(&device)) {
        Some(Finding::ok(
            "namespace",
            "this is a network namespace, and this kernel's rxe supports them",
        ))
    } else {
        let message = "this kernel's rxe supports network namespaces, but every device belongs to another one";
        Some(Finding::problem(
            "namespace",
            message,
            "in this namespace: sudo ferroce add INTERFACE",
        ))
    }
}

fn persistence(devices: &[Device], interfaces: &[Interface]) -> Vec<Finding> {
    let edit = format!("sudoedit {}", saved::PATH);
    let list = match SavedList::load() {
        Ok(list) => list,
        Err(error) => return vec![Finding::problem("saved", format!("{error:#}"), edit)],
    };
    let mut findings: Vec<_> = list
        .line_errors()
        .into_iter()
        .map(|error| Finding::problem("saved", error, &edit))
        .collect();
    findings.extend(
        list.absent(devices)
            .iter()
            .map(|entry| why_absent(entry, devices, interfaces)),
    );
    for device in devices.iter().filter(|device| !list.has(device)) {
        if let Some(netdev) = device.netdev() {
            let fix = status::add_command(device.driver, &shell_word(netdev));
            findings.push(
                Finding::warning(
                    "saved",
                    "it is not saved, so it will be gone after a reboot",
                    fix,
                )
                .about(&device.name),
            );
        }
    }
    if !list.entries().is_empty() && !saved::restored_at_boot() {
        let message =
            "ferroce.service is not installed, so the saved devices will be gone after a reboot";
        findings.push(Finding::warning("saved", message, saved::HOW_TO_RESTORE));
    }
    findings
}

fn why_absent(entry: &Entry, devices: &[Device], interfaces: &[Interface]) -> Finding {
    let absent = format!(
        "the saved {} device on {} is absent",
        entry.driver, entry.netdev
    );
    let renamed = devices
        .iter()
        .find(|device| entry.predates_rename(device, interfaces));
    let renamed_to = renamed.and_then(Device::netdev);
    if !module::has_driver(entry.driver) {
        let (cause, fix) = module::missing(entry.driver);
        Finding::problem("module", format!("{absent}: {cause}"), fix)
    } else if let Some(netdev) = renamed_to {
        let message = format!("{absent}: its interface is now called {netdev}");
        Finding::problem(
            "saved",
            message,
            status::add_command(entry.driver, &shell_word(netdev)),
        )
    } else if entry.interface(interfaces).is_none() {
        let message = format!(
            "{absent}: {}",
            interface::not_found_message(&entry.netdev, interfaces)
        );
        Finding::problem(
            "saved",
            message,
            format!(
                "bring the interface back, or: sudo ferroce remove {}",
                shell_word(entry.name.as_ref().unwrap_or(&entry.netdev))
            ),
        )
    } else {
        Finding::problem("saved", absent, "sudo ferroce start")
    }
}
