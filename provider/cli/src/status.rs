//! `ferroce status`.

use crate::{
    direct,
    environment::Environment,
    probe::{self, Failure, Opened},
    saved::{Entry, SavedList},
    system::{
        device::{self, Device},
        driver::Driver,
        gid::{self, Gid},
        interface::Interface,
        module, rtnetlink, shell_word,
    },
};
use anyhow::Result;
use serde::Serialize;
use std::{
    io::{self, Write},
    path::PathBuf,
};
use tabwriter::TabWriter;

#[derive(Serialize)]
struct Status {
    devices: Vec<DeviceStatus>,
    /// None unless `ferroce run` would use it.
    direct: Option<DeviceStatus>,
    /// Saved, and not there now.
    absent: Vec<Entry>,
    interfaces: Vec<Interface>,
}

#[derive(Default, Serialize)]
struct DeviceStatus {
    name: String,
    #[serde(rename = "type")]
    driver: String,
    interface: Option<String>,
    active: bool,
    /// None if the saved list cannot be read.
    saved: Option<bool>,
    address: Option<std::net::IpAddr>,
    gid_index: Option<u8>,
    gids: Vec<Gid>,
    path_mtu: Option<u32>,
    provider: Option<&'static str>,
    provider_file: Option<PathBuf>,
    /// Why the device would not open.
    error: Option<String>,
}

fn describe(device: &Device, list: Option<&SavedList>) -> DeviceStatus {
    let gids = device.gids();
    let gid = gid::best(&gids);
    DeviceStatus {
        name: device.name.clone(),
        driver: device.driver.to_string(),
        interface: device.netdev().map(str::to_owned),
        active: device.active(),
        saved: list.map(|list| list.has(device)),
        address: device.address(),
        gid_index: if device.driver == Driver::Siw {
            Some(0)
        } else {
            gid.map(|gid| gid.index)
        },
        gids,
        ..DeviceStatus::as_opened(probe::open(&device.name).opened)
    }
}

fn describe_direct() -> DeviceStatus {
    let name = direct::name();
    let opened = Environment::on_direct_device(true)
        .map_err(|error| Failure::Broken(format!("{error:#}")))
        .and_then(|environment| probe::open_in(&name, &environment).opened);
    DeviceStatus {
        name,
        driver: "direct".into(),
        interface: Some("lo".into()),
        active: opened.is_ok(),
        address: Some(direct::GID.address),
        gid_index: Some(direct::GID.index),
        gids: direct::gids(),
        ..DeviceStatus::as_opened(opened)
    }
}

impl DeviceStatus {
    /// The fields that opening the device shows.
    fn as_opened(opened: Result<Opened, Failure>) -> Self {
        match opened {
            Ok(opened) => Self {
                path_mtu: Some(opened.path_mtu),
                provider: Some(opened.provider()),
                provider_file: Some(opened.provider_file),
                ..Self::default()
            },
            Err(failure) => Self {
                error: Some(failure.to_string()),
                ..Self::default()
            },
        }
    }
}

pub fn show(json: bool) -> Result<()> {
    let (devices, list) = (device::list()?, SavedList::load_or_warn());
    list.iter().for_each(SavedList::warn);
    let status = Status {
        devices: devices
            .iter()
            .map(|device| describe(device, list.as_ref()))
            .collect(),
        direct: direct::is_chosen().then(describe_direct),
        absent: list.unwrap_or_default().absent(&devices),
        interfaces: rtnetlink::interfaces()?,
    };
    if json {
        println!("{}", serde_json::to_string_pretty(&status)?);
    } else if status.devices.is_empty() && status.absent.is_empty() {
        if status.direct.is_some() {
            print_table(&status)?;
            println!(
                "\nThe direct device serves the programs of `ferroce run`, on this host only."
            );
        }
        let (cause, fix) = how_to_get_one(&status.interfaces);
        println!("There is no rxe or siw device: {cause}\n  fix: {fix}");
    } else {
        print_table(&status)?;
    }
    Ok(())
}

/// Why the machine has no device, and the command that gives it one.
pub fn how_to_get_one(interfaces: &[Interface]) -> (String, String) {
    let Some(driver) = Driver::ALL
        .into_iter()
        .find(|driver| module::has_driver(*driver))
    else {
        return module::missing(Driver::Rxe);
    };
    let names: Vec<_> = interfaces
        .iter()
        .map(|interface| interface.name.as_str())
        .collect();
    let ready = interfaces
        .iter()
        .find(|interface| interface.ethernet && interface.problems(driver).is_empty());
    let netdev = ready.map_or_else(
        || "INTERFACE".into(),
        |interface| shell_word(&interface.name),
    );
    (
        format!(
            "none has been added; the interfaces are {}",
            names.join(", ")
        ),
        add_command(driver, &netdev),
    )
}

pub fn add_command(driver: Driver, netdev_word: &str) -> String {
    let option = if driver == Driver::Siw {
        "--type siw "
    } else {
        ""
    };
    format!("sudo ferroce add {option}{netdev_word}")
}

fn print_table(status: &Status) -> io::Result<()> {
    fn cell(value: Option<impl ToString>) -> String {
        value.map_or_else(|| "-".into(), |value| value.to_string())
    }
    let mut table = TabWriter::new(io::stdout());
    writeln!(
        table,
        "DEVICE\tTYPE\tINTERFACE\tSTATE\tADDRESS\tGID-INDEX\tMTU\tSAVED\tPROVIDER"
    )?;
    for device in status.direct.iter().chain(&status.devices) {
        let provider = match device.provider.zip(device.provider_file.as_ref()) {
            Some((provider, file)) => format!("{provider} ({})", file.display()),
            None => "none (`ferroce doctor` says why)".into(),
        };
        let row = [
            device.name.clone(),
            device.driver.clone(),
            cell(device.interface.as_ref()),
            (if device.active { "active" } else { "down" }).into(),
            cell(device.address),
            cell(device.gid_index),
            cell(device.path_mtu),
            cell(device.saved.map(|saved| if saved { "yes" } else { "no" })),
            provider,
        ];
        writeln!(table, "{}", row.join("\t"))?;
    }
    for entry in &status.absent {
        writeln!(
            table,
            "{}\t{}\t{}\tabsent\t-\t-\t-\tyes\t-",
            cell(entry.name.as_ref()),
            entry.driver,
            entry.netdev
        )?;
    }
    table.flush()
}
