//! The address vector that kernels without numbered address handles want in each datagram entry.

use std::net::Ipv6Addr;

use crate::abi::rxe::{AddressVector, NETWORK_IPV4, NETWORK_IPV6};
use crate::abi::sys::ib_uverbs_ah_attr;
use crate::library::ResolvedPath;

pub fn vector(attr: &ib_uverbs_ah_attr, path: ResolvedPath) -> AddressVector {
    let grh = &attr.grh;
    AddressVector {
        port_num: attr.port_num,
        network_type: Ipv6Addr::from(grh.dgid)
            .to_ipv4_mapped()
            .map_or(NETWORK_IPV6, |_| NETWORK_IPV4),
        dmac: path.destination_mac,
        dgid: grh.dgid,
        flow_label: grh.flow_label,
        sgid_index: grh.sgid_index,
        hop_limit: grh.hop_limit,
        traffic_class: grh.traffic_class,
        padding: 0,
        sgid_addr: socket_address(path.source_gid),
        dgid_addr: socket_address(grh.dgid),
    }
}

/// A `sockaddr_in` or a `sockaddr_in6`, with only its family and address set.
fn socket_address(gid: [u8; 16]) -> [u8; 28] {
    let mut bytes = [0; 28];
    let family = if let Some(ipv4) = Ipv6Addr::from(gid).to_ipv4_mapped() {
        bytes[4..8].copy_from_slice(&ipv4.octets());
        libc::AF_INET
    } else {
        bytes[8..24].copy_from_slice(&gid);
        libc::AF_INET6
    };
    bytes[..2].copy_from_slice(&(family as libc::sa_family_t).to_ne_bytes());
    bytes
}
