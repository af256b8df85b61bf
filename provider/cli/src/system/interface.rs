//! Network interfaces of this network namespace.

use super::{
    device::Driver,
    netlink::{Attributes, Reply, Request},
    shell_word,
};
use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, parse_u16, parse_u32};
use netlink_sys::protocols::NETLINK_ROUTE;
use serde::Serialize;
use std::{
    net::{IpAddr, Ipv4Addr},
    path::Path,
};

/// The size of `struct ifinfomsg`.
const LINK_HEADER: usize = 16;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Interface {
    pub name: String,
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
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub addresses: Vec<IpAddr>,
}

pub fn list() -> Result<Vec<Interface>> {
    let links = link_request(libc::RTM_GETLINK, NLM_F_DUMP, 0, 0).send();
    let links = links.context("cannot list the network interfaces")?;
    let mut interfaces: Vec<_> = links.iter().filter_map(Interface::parse).collect();
    for entry in nix::ifaddrs::getifaddrs()? {
        let Some(address) = entry.address else {
            continue;
        };
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        let v6 = address.as_sockaddr_in6().map(|v6| IpAddr::from(v6.ip()));
        // An alias address is labelled "eth0:1".
        let name = entry.interface_name.split(':').next();
        if let Some(owner) = interfaces.iter_mut().find(|i| Some(&*i.name) == name) {
            owner.addresses.extend(v4.or(v6));
        }
    }
    Ok(interfaces)
}

pub fn find(name: &str) -> Result<Interface> {
    let all = list()?;
    let found = all.iter().find(|interface| interface.name == name);
    found.cloned().with_context(|| no_such(name, &all))
}

pub fn no_such(name: &str, all: &[Interface]) -> String {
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

/// Makes an interface that leads nowhere, with a /24 address, and raises it.
pub fn add_dummy(name: &str, mtu: u32, address: Ipv4Addr) -> Result<Interface> {
    link_request(libc::RTM_NEWLINK, NLM_F_CREATE, 0, libc::IFF_UP)
        .text(libc::IFLA_IFNAME, name)
        .number(libc::IFLA_MTU, mtu)
        // udev would replace a random hardware address, and GID 0 with it, under a running program.
        .bytes(
            libc::IFLA_ADDRESS,
            &[&[2, 0][..], &address.octets()].concat(),
        )
        .nested_text(libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND, "dummy")?
        .send()?;
    let header = [
        [libc::AF_INET as u8, 24, 0, 0],
        find(name)?.index.to_ne_bytes(),
    ];
    Request::new(
        NETLINK_ROUTE,
        libc::RTM_NEWADDR,
        NLM_F_CREATE,
        header.concat(),
    )
    .bytes(libc::IFA_LOCAL, &address.octets())
    .send()?;
    find(name)
}

/// A request about one link that turns `set_flags` on.
fn link_request(command: u16, flags: u16, index: u32, set_flags: i32) -> Request {
    let set = set_flags.to_ne_bytes();
    let header = [[0; 4], index.to_ne_bytes(), set, set].concat();
    Request::new(NETLINK_ROUTE, command, flags, header)
}

impl Interface {
    fn parse(reply: &Reply) -> Option<Self> {
        let (header, rest) = reply.0.split_at_checked(LINK_HEADER)?;
        let attributes = Attributes(rest);
        let flags = parse_u32(&header[8..12]).ok()? as i32;
        let info = attributes.bytes(libc::IFLA_LINKINFO);
        Some(Self {
            name: attributes.text(libc::IFLA_IFNAME)?,
            index: parse_u32(&header[4..8]).ok()?,
            ethernet: parse_u16(&header[2..4]).ok()? == libc::ARPHRD_ETHER,
            loopback: flags & libc::IFF_LOOPBACK != 0,
            zero_mac: attributes.bytes(libc::IFLA_ADDRESS) == Some(&[0; 6]),
            kind: info.and_then(|info| Attributes(info).text(libc::IFLA_INFO_KIND)),
            up: flags & libc::IFF_UP != 0,
            carrier: flags & libc::IFF_LOWER_UP != 0,
            mtu: attributes.number(libc::IFLA_MTU)?,
            addresses: Vec::new(),
        })
    }

    pub fn raise(&self) -> Result<()> {
        let request = link_request(libc::RTM_NEWLINK, 0, self.index, libc::IFF_UP);
        request
            .send()
            .with_context(|| format!("cannot raise {}", self.name))?;
        Ok(())
    }

    pub fn set_mac(&self, mac: [u8; 6]) -> Result<()> {
        let request =
            link_request(libc::RTM_NEWLINK, 0, self.index, 0).bytes(libc::IFLA_ADDRESS, &mac);
        request
            .send()
            .with_context(|| format!("cannot give {} a hardware address", self.name))?;
        Ok(())
    }

    /// The addresses that reach beyond the link.
    pub fn routable(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses
            .iter()
            .copied()
            .filter(|address| !is_link_local(*address))
    }

    /// What keeps the interface from carrying traffic, each with the command that mends it.
    pub fn troubles(&self, driver: Driver) -> Vec<(String, String)> {
        let (name, word) = (&self.name, shell_word(&self.name));
        let mut troubles = Vec::new();
        if !self.up {
            troubles.push((
                format!("{name} is down"),
                format!("sudo ip link set {word} up"),
            ));
        } else if !self.carrier {
            troubles.push((
                format!("{name} has no carrier"),
                format!("connect the cable or raise the other end, until `ip link show {word}` says LOWER_UP"),
            ));
        }
        if self.routable().next().is_none() {
            troubles.push((
                format!("{name} has no IP address"),
                format!("sudo ip address add ADDRESS/PREFIX dev {word}"),
            ));
        } else if driver == Driver::Siw && self.routable().all(|address| address.is_loopback()) {
            troubles.push((
format!("{name} has loopback addresses only, and the kernel connects no RDMA program to those"),
format!("sudo ip address add 192.0.2.1/32 dev {word}"),
));
        }
        troubles
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
