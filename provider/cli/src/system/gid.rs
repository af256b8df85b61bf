//! A device's GID table. On RoCE each GID is an IP address.

use super::{
    attribute, entries, file_name,
    interface::{Interface, is_link_local},
};
use serde::{Deserialize, Serialize};
use std::{
    net::{IpAddr, Ipv6Addr},
    path::Path,
};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Gid {
    pub index: u8,
    pub address: IpAddr,
    /// The interface has this address. The kernel derives GID 0 from the MAC address
    /// even if the interface lacks the resulting IPv6 address; peers then cannot reach it.
    pub live: bool,
}

/// The filled entries that an address handle can name, by index.
pub fn table(port: &Path, interface: Option<&Interface>) -> Vec<Gid> {
    let read = |path: &Path| {
        let index = file_name(path).parse().ok()?;
        let raw: Ipv6Addr = attribute(path)?.parse().ok()?;
        let address = raw.to_canonical();
        let live = interface.is_some_and(|interface| interface.addresses.contains(&address));
        (!raw.is_unspecified()).then_some(Gid {
            index,
            address,
            live,
        })
    };
    let mut gids: Vec<_> = entries(port.join("gids"))
        .iter()
        .filter_map(|path| read(path))
        .collect();
    gids.sort_by_key(|gid| gid.index);
    gids
}

/// The GID to give programs: IPv4 before IPv6, and link-local last.
pub fn best(gids: &[Gid]) -> Option<Gid> {
    let live = gids.iter().copied().filter(|gid| gid.live);
    live.min_by_key(|gid| (is_link_local(gid.address), gid.address.is_ipv6()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_gid_is_live_and_reaches_furthest() {
        let gid = |index, address: &str, live| Gid {
            index,
            address: address.parse().unwrap(),
            live,
        };
        let table = [
            gid(0, "fe80::1", false),
            gid(1, "fe80::2", true),
            gid(2, "2001:db8::1", true),
            gid(3, "192.0.2.1", true),
        ];
        let chosen: Vec<_> = (1..=4)
            .map(|n| best(&table[..n]).map(|gid| gid.index))
            .collect();
        assert_eq!(chosen, [None, Some(1), Some(2), Some(3)]);
    }
}
