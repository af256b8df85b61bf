//! The port's GID table: loopback, and then the addresses of the host's interfaces.

use std::net::Ipv6Addr;

use ferroce_wire::FIRST_GIDS;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::if_nametoindex;

/// Linux gives `lo` this index in every network namespace.
const LOOPBACK_INTERFACE: u32 = 1;

/// Each address, IPv4 as mapped, with its interface's index. Programs keep GID indices, so
/// entries are only ever added. Those past the table's end still count as local.
pub struct Addresses(Vec<(Ipv6Addr, u32)>);

impl Default for Addresses {
    fn default() -> Self {
        Self(FIRST_GIDS.map(|gid| (gid, LOOPBACK_INTERFACE)).into())
    }
}

impl Addresses {
    pub const TABLE_LENGTH: u32 = 64;

    pub fn gid(&mut self, index: u32) -> Option<(Ipv6Addr, u32)> {
        if index >= Self::TABLE_LENGTH {
            return None;
        }
        // A walk through the whole table scans at its first empty entry, not at every one.
        if index as usize == self.0.len() || self.0.len() == FIRST_GIDS.len() && index > 1 {
            self.scan();
        }
        self.0.get(index as usize).copied()
    }

    pub fn is_local(&mut self, address: Ipv6Addr) -> bool {
        if address.to_canonical().is_loopback() || self.position(address).is_some() {
            return true;
        }
        self.scan();
        self.position(address).is_some()
    }

    /// The GID index to send from a local address. One with no entry takes loopback's.
    pub fn source_index(&self, address: Ipv6Addr) -> u8 {
        match self.position(address) {
            Some(index) if index < Self::TABLE_LENGTH as usize => index as u8,
            _ => address.to_ipv4_mapped().is_some().into(),
        }
    }

    fn position(&self, address: Ipv6Addr) -> Option<usize> {
        self.0.iter().position(|&(known, _)| known == address)
    }

    /// Where the interfaces cannot be listed, the device has loopback alone.
    fn scan(&mut self) {
        for interface in getifaddrs().into_iter().flatten() {
            let Some(socket) = interface.address else {
                continue;
            };
            let v4 = socket.as_sockaddr_in().map(|v4| v4.ip().to_ipv6_mapped());
            if let Some(address) = v4.or(socket.as_sockaddr_in6().map(|v6| v6.ip()))
                && self.position(address).is_none()
            {
                let index = if_nametoindex(interface.interface_name.as_str());
                self.0.push((address, index.unwrap_or(LOOPBACK_INTERFACE)));
            }
        }
    }
}
