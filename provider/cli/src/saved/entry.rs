//! One line of the saved list.

use crate::system::{device::Device, driver::Driver, interface::Interface};
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde::Serialize;
use std::fmt;

/// The kernel's `ALTIFNAMSIZ`, less the NUL.
const LONGEST_ALTNAME: usize = 127;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Entry {
    /// The interface's name, or one of its alternative names.
    #[serde(rename = "interface")]
    pub netdev: String,
    #[serde(rename = "type")]
    pub driver: Driver,
    /// None until a line written by hand, or by rxe_cfg, first gets its device.
    pub name: Option<String>,
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.netdev, self.driver)?;
        self.name.iter().try_for_each(|name| write!(out, " {name}"))
    }
}

impl Entry {
    pub fn is_for(&self, interface: &Interface, driver: Driver) -> bool {
        interface.is_called(&self.netdev) && self.driver == driver
    }

    pub fn describes(&self, device: &Device) -> bool {
        let interface = device.interface.as_ref();
        interface.is_some_and(|interface| self.is_for(interface, device.driver))
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.as_deref() == Some(name)
    }

    pub fn interface<'a>(&self, interfaces: &'a [Interface]) -> Option<&'a Interface> {
        interfaces
            .iter()
            .find(|interface| interface.is_called(&self.netdev))
    }

    /// Whether this is the line of a device whose interface has since been renamed: it has the
    /// device's name, and no interface has the name that it gives.
    pub fn predates_rename(&self, device: &Device, interfaces: &[Interface]) -> bool {
        self.driver == device.driver
            && self.is_named(&device.name)
            && self.interface(interfaces).is_none()
    }
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || ",;\"'\u{feff}\u{1a}".contains(c)
}

pub(super) fn parse(line: &str) -> Result<Option<Entry>> {
    let before_comment = line.split('#').next().unwrap_or_default();
    let mut words = before_comment
        .split(is_separator)
        .filter(|word| !word.is_empty());
    let Some(netdev) = words.next() else {
        return Ok(None);
    };
    check_netdev(netdev)?;
    let driver = match words.next() {
        Some(word) => Driver::from_str(word, true)
            .ok()
            .with_context(|| format!("the type is {word:?}, and must be rxe or siw"))?,
        None => Driver::Rxe,
    };
    let name = words.next().map(device_name).transpose()?;
    if let Some(extra) = words.next() {
        bail!("{extra:?} follows the device's name; start a comment with #");
    }
    Ok(Some(Entry {
        netdev: netdev.into(),
        driver,
        name,
    }))
}

/// Refuses what the kernel would, and what the list could not hold.
pub fn check_netdev(name: &str) -> Result<()> {
    let unfit = |c: char| is_separator(c) || c.is_control() || "#/:\u{fffd}".contains(c);
    ensure!(
        name.len() <= LONGEST_ALTNAME && !name.contains(unfit),
        "{name:?} is not an interface name that the list can hold"
    );
    Ok(())
}

pub fn device_name(name: &str) -> Result<String> {
    let fit = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    ensure!(
        name.len() <= 63
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(fit)
            && name != "all",
        "{name:?} cannot name a device: use up to 63 letters, digits, '_', '-' and '.', a letter or digit first, and not \"all\""
    );
    Ok(name.to_owned())
}
