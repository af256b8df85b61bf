//! Socket addresses, in the forms that librdmacm and RoCE give them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use ferroce_abi::cm as abi;
use nix::errno::Errno;
use zerocopy::FromZeros;

pub fn decode(address: &abi::SocketAddress) -> nix::Result<SocketAddr> {
    let (port, flow) = (address.sin6_port.get(), address.sin6_flowinfo.get());
    match address.sin6_family.into() {
        libc::AF_INET => Ok((Ipv4Addr::from(flow), port).into()),
        libc::AF_INET6 => {
            let ip = address.sin6_addr.into();
            Ok(SocketAddrV6::new(ip, port, flow, address.sin6_scope_id).into())
        }
        _ => Err(Errno::EINVAL),
    }
}

pub fn encode(address: SocketAddr) -> abi::SocketAddress {
    let mut encoded = abi::SocketAddress::new_zeroed();
    encoded.sin6_port = address.port().into();
    match address {
        SocketAddr::V4(v4) => {
            encoded.sin6_family = libc::AF_INET as u16;
            encoded.sin6_flowinfo = v4.ip().to_bits().into();
        }
        SocketAddr::V6(v6) => {
            encoded.sin6_family = libc::AF_INET6 as u16;
            encoded.sin6_flowinfo = v6.flowinfo().into();
            encoded.sin6_addr = v6.ip().octets();
            encoded.sin6_scope_id = v6.scope_id();
        }
    }
    encoded
}

/// Any address and any port, in `address`'s family and scope.
pub fn wildcard(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(v6) => SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 0, 0, v6.scope_id()).into(),
    }
}

pub fn gid(address: SocketAddr) -> Ipv6Addr {
    match address.ip() {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    }
}
