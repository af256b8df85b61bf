//! Network interfaces of this network namespace.

use super::{driver::Driver, shell_word};
use serde::Serialize;
use std::{net::IpAddr, path::Path};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Interface {
    pub name: String,
    #[serde(skip)]
    pub altnames: Vec<String>,
    #[serde(skip)]
    pub index: u32,
    #[serde(skip)]
    pub ethernet: bool,
    #[serde(skip)]
    pub loopback: bool,
    /// Its hardware address is all zeros, as that of lo is at boot.
    #[serde(skip)]
    pub zero_mac: bool,
    /// For a virtual interface, what `ip link add` calls its type.
    #[serde(skip)]
    pub kind: Option<String>,
    /// The index of the interface under it, or of its peer, if that is in this namespace.
    #[serde(skip)]
    pub linked_to: Option<u32>,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub addresses: Vec<IpAddr>,
}

pub fn not_found_message(name: &str, all: &[Interface]) -> String {
    let names: Vec<_> = all
        .iter()
        .map(|interface| interface.name.as_str())
        .collect();
    format!(
        "there is no interface {name}; these exist: {}",
        names.join(", ")
    )
}

/// Whether this process is in a network namespace other than the machine's first.
pub fn in_namespace() -> bool {
    // Only the first namespace has this setting, and no privilege is needed to look.
    let settings = Path::new("/proc/sys/net/core");
    settings.exists() && !settings.join("netdev_max_backlog").exists()
}

impl Interface {
    /// Whether this is its name, or one of its alternative names.
    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.altnames.iter().any(|altname| altname == name)
    }

    /// The index of the other end, if this is a veth with both ends in this namespace.
    pub fn veth_peer(&self) -> Option<u32> {
        self.linked_to
            .filter(|_| self.kind.as_deref() == Some("veth"))
    }

    /// The addresses that reach beyond the link.
    pub fn routable(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses
            .iter()
            .copied()
            .filter(|address| !is_link_local(*address))
    }

    /// What keeps the interface from carrying traffic, as pairs of a cause and a fix.
    pub fn problems(&self, driver: Driver) -> Vec<(String, String)> {
        let (name, word) = (&self.name, shell_word(&self.name));
        let mut problems = Vec::new();
        if !self.up {
            problems.push((
                format!("{name} is down"),
                format!("sudo ip link set {word} up"),
            ));
        } else if !self.carrier {
            problems.push((
                format!("{name} has no carrier"),
                format!("connect the cable or raise the other end, until `ip link show {word}` says LOWER_UP"),
            ));
        }
        if self.routable().next().is_none() {
            problems.push((
                format!("{name} has no IP address"),
                format!("sudo ip address add ADDRESS/PREFIX dev {word}"),
            ));
        } else if driver == Driver::Siw && self.routable().all(|address| address.is_loopback()) {
            let cause = format!(
                "{name} has loopback addresses only, and the kernel connects no RDMA program to those"
            );
            problems.push((
                cause,
                format!("sudo ip address add 192.0.2.1/32 dev {word}"),
            ));
        }
        problems
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
