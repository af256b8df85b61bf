//! What the command does when it is called as `rxe_cfg`, the tool that most guides still name.

use crate::{
    manage::{self, Start},
    probe,
    saved::SavedList,
    system::{
        attribute,
        device::{self, Device},
        driver::Driver,
        file_name,
        interface::Interface,
        module, rtnetlink,
    },
    verbs::mtu_code,
};
use anyhow::{Result, bail, ensure};
use std::{
    io::{self, Write},
    path::Path,
};
use tabwriter::TabWriter;

const RXE: &[Driver] = &[Driver::Rxe];

/// Set up Soft-RoCE devices, with the arguments of the old rxe_cfg
#[derive(clap::Parser)]
#[command(
    name = "rxe_cfg",
    version,
    after_help = "This is ferroce(1) under another name. `ferroce --help` shows what else it can do."
)]
pub struct Arguments {
    /// Leave the saved list alone
    #[arg(short = 'n', global = true)]
    no_save: bool,
    /// Show only interfaces whose link is up
    #[arg(short = 'l', global = true)]
    link_up_only: bool,
    /// Say what was added or removed
    #[arg(short = 'v', global = true, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Accepted, and without effect, as in the old tool
    #[arg(short = 'f', global = true, hide = true)]
    _force: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the Ethernet interfaces and their devices (the default)
    Status { device: Option<String> },
    /// Load the modules, add the saved interfaces and raise their links
    Start,
    /// Remove every device and unload the module; the saved list stays
    Stop,
    /// Make a device on an interface, and save the interface
    Add { netdev: String },
    /// Remove and forget the device of an interface, a device by name, or all
    Remove {
        #[arg(value_name = "NETDEV|DEVICE|all")]
        target: String,
    },
    /// Print the saved interfaces
    Persistent,
    #[command(hide = true)]
    Debug { level: Option<String> },
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let table = |device| print_table(device, arguments.link_up_only);
    let verbose = arguments.verbose > 0;
    match &arguments.action {
        None => table(None)?,
        Some(Action::Status { device }) => table(device.as_deref())?,
        Some(Action::Start) => {
            let started = manage::start(RXE, Start::ByHand);
            table(None)?;
            started?;
        }
        Some(Action::Stop) => manage::stop(RXE)?,
        Some(Action::Add { netdev }) => {
            let (device, _) = manage::add(netdev, Driver::Rxe, None, !arguments.no_save)?;
            if verbose {
                println!("{} is on {netdev}", device.name);
            }
        }
        Some(Action::Remove { target }) => {
            let removed = manage::remove(target, RXE, !arguments.no_save)?;
            removed
                .iter()
                .filter(|_| verbose)
                .for_each(|name| println!("removed {name}"));
        }
        Some(Action::Persistent) => {
            let list = SavedList::load()?;
            list.entries()
                .iter()
                .filter(|entry| entry.driver == Driver::Rxe)
                .for_each(|entry| println!("{}", entry.netdev));
            list.require_valid()?;
        }
        Some(Action::Debug { .. }) => bail!(
            "the kernel's rxe has no debug switch any more; run programs with FERROCE_LOG=trace"
        ),
    }
    Ok(())
}

fn print_table(only_device: Option<&str>, link_up_only: bool) -> Result<()> {
    if !module::loaded(Driver::Rxe.module()) {
        println!("rdma_rxe module not loaded");
    }
    let mut devices = device::list()?;
    devices.retain(|device| device.driver == Driver::Rxe);
    if let Some(name) = only_device {
        ensure!(
            devices.iter().any(|device| device.name == name),
            "there is no rxe device {name}"
        );
    }
    let mut interfaces = rtnetlink::interfaces()?;
    interfaces.sort_by(|a, b| a.name.cmp(&b.name));
    let mut table = TabWriter::new(io::stdout()).padding(2);
    writeln!(
        table,
        "  Name\tLink\tDriver\tSpeed\tNMTU\tIPv4_addr\tRDEV\tRMTU"
    )?;
    for interface in &interfaces {
        let device = devices
            .iter()
            .find(|device| device.netdev() == Some(&interface.name));
        let wanted = match only_device {
            Some(name) => device.is_some_and(|device| device.name == name),
            None => {
                (interface.ethernet || device.is_some()) && (interface.carrier || !link_up_only)
            }
        };
        if wanted {
            writeln!(table, "  {}", row(interface, device).join("\t"))?;
        }
    }
    Ok(table.flush()?)
}

fn row(interface: &Interface, device: Option<&Device>) -> [String; 8] {
    let sysfs = Path::new("/sys/class/net").join(&interface.name);
    let driver = sysfs
        .join("device/driver")
        .read_link()
        .ok()
        .map(|driver| file_name(&driver));
    let megabits = attribute(sysfs.join("speed")).and_then(|speed| speed.parse::<u32>().ok());
    let path_mtu = |device: &Device| match probe::open(&device.name).opened {
        Ok(opened) => format!("{}  ({})", opened.path_mtu, mtu_code(opened.path_mtu)),
        Err(_) => "(?)".into(),
    };
    [
        Some(interface.name.clone()),
        Some((if interface.carrier { "yes" } else { "no" }).into()),
        driver.or_else(|| interface.kind.clone()),
        megabits
            .filter(|speed| *speed >= 1000)
            .map(|speed| format!("{}GigE", f64::from(speed) / 1000.0)),
        Some(interface.mtu.to_string()),
        interface
            .addresses
            .iter()
            .find(|address| address.is_ipv4())
            .map(ToString::to_string),
        device.map(|device| device.name.clone()),
        device.map(path_mtu),
    ]
    .map(Option::unwrap_or_default)
}
