//! Gives an id its addresses and its path.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ferroce_abi::cm::{self as abi, event};
use nix::errno::Errno;

use super::address::{decode, gid, wildcard};
use super::events::Event;
use super::id::{Id, State, owned};
use super::path::Path;
use super::ports::Ports;
use super::{Cm, FileId};
use crate::addresses::Addresses;

/// The source address that Linux would choose, to reach a local address or a group.
fn source_for(destination: IpAddr) -> IpAddr {
    match destination {
        ip if !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast()) => ip,
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    }
}

fn bind(
    id: &mut Id,
    source: SocketAddr,
    ports: &mut Ports,
    addresses: &mut Addresses,
) -> nix::Result<()> {
    let lacks_scope = matches!(source, SocketAddr::V6(v6)
        if v6.ip().is_unicast_link_local() && v6.scope_id() == 0);
    if !matches!(id.state, State::Idle) || lacks_scope {
        return Err(Errno::EINVAL);
    }
    if !source.ip().is_unspecified() && !addresses.is_local(gid(source)) {
        return Err(Errno::EADDRNOTAVAIL);
    }
    ports.bind(id, source)
}

impl Cm {
    pub(super) fn bind_ip(
        &mut self,
        file: FileId,
        c: abi::BindIp,
        addresses: &mut Addresses,
    ) -> nix::Result<()> {
        let id = owned(&mut self.ids, file, c.id)?;
        bind(id, decode(&c.addr)?, &mut self.ports, addresses)
    }

    pub(super) fn resolve_ip(
        &mut self,
        file: FileId,
        c: abi::ResolveIp,
        addresses: &mut Addresses,
    ) -> nix::Result<()> {
        let mut destination = decode(&c.dst_addr)?;
        let wanted = match c.src_addr.sin6_family {
            0 => wildcard(destination),
            _ => decode(&c.src_addr)?,
        };
        let id = owned(&mut self.ids, file, c.id)?;
        self.files.check_room(file)?;
        if !matches!(id.state, State::Bound) {
            bind(id, wanted, &mut self.ports, addresses)?;
        }
        let source = id.source.as_mut().ok_or(Errno::EINVAL)?;
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::EINVAL);
        }
        let ip = destination.ip();
        if !(ip.is_unspecified() || ip.is_multicast() || addresses.is_local(gid(destination))) {
            // The kernel's answer when the route leaves by an interface with no RDMA device.
            let error = Event::new(c.id, event::ADDR_ERROR, -libc::ENODEV);
            self.files.report(id, error);
            return Ok(());
        }
        if source.ip().is_unspecified() {
            source.set_ip(source_for(ip));
        }
        if ip.is_unspecified() {
            destination.set_ip(source.ip());
        }
        (id.destination, id.state) = (Some(destination), State::AddressResolved);
        self.ports.update(id);
        self.report(Event::new(c.id, event::ADDR_RESOLVED, 0));
        Ok(())
    }

    pub(super) fn resolve_route(
        &mut self,
        file: FileId,
        c: abi::ResolveRoute,
        addresses: &Addresses,
    ) -> nix::Result<()> {
        let id = owned(&mut self.ids, file, c.id)?;
        let (State::AddressResolved, Some(source), Some(destination), 1..) =
            (&id.state, id.source, id.destination, c.timeout_ms)
        else {
            return Err(Errno::EINVAL);
        };
        let (tos, ack_timeout) = (id.options.tos, id.options.ack_timeout);
        id.path = Some(Path::new(source, destination, tos, ack_timeout, addresses));
        id.state = State::RouteResolved;
        self.report(Event::new(c.id, event::ROUTE_RESOLVED, 0));
        Ok(())
    }
}
