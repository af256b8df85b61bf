//! Who holds which port, and who listens there. The ports are the device's own, not the host's.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::Handle;
use super::binding::{Binding, PortName};
use super::id::{Id, State};

/// Linux's default `ip_local_port_range`.
pub const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

#[derive(Default)]
struct Port {
    /// Counted, so that any number of ids that reuse an address cost a newcomer one comparison.
    holders: BTreeMap<Binding, usize>,
    listeners: BTreeMap<IpAddr, (Binding, Handle)>,
}

/// The only addresses whose holders matter to one that is no wildcard.
fn and_wildcards(address: IpAddr) -> [IpAddr; 3] {
    [
        address,
        Ipv4Addr::UNSPECIFIED.into(),
        Ipv6Addr::UNSPECIFIED.into(),
    ]
}

#[derive(Default)]
pub struct Ports {
    held: FxHashMap<PortName, Port>,
    last_ephemeral: u16,
}

/// Why a request found no listener.
pub enum Missed {
    Port,
    Address,
}

impl Ports {
    /// Gives the id `source`, or a free port at that address if its port is zero.
    pub fn bind(&mut self, id: &mut Id, mut source: SocketAddr) -> nix::Result<()> {
        if source.port() == 0 {
            source.set_port(self.ephemeral(id.port_space)?);
        }
        let binding = id.binding_to(source);
        self.check(&binding)?;
        self.hold(binding);
        (id.source, id.binding, id.state) = (Some(source), Some(binding), State::Bound);
        Ok(())
    }

    /// Follows a change to the address or options of an id that does not listen.
    pub fn update(&mut self, id: &mut Id) {
        if let (Some(old), Some(source)) = (id.binding, id.source)
            && let new = id.binding_to(source)
            && new != old
        {
            self.release(old);
            self.hold(new);
            id.binding = Some(new);
        }
    }

    /// A listener shares its address with nobody.
    pub fn listen(&mut self, id: &mut Id, handle: Handle) -> nix::Result<()> {
        let old = id.binding.ok_or(Errno::EINVAL)?;
        let new = Binding {
            shared: false,
            ..old
        };
        self.release(old);
        if let Err(errno) = self.check(&new) {
            self.hold(old);
            return Err(errno);
        }
        self.hold(new).listeners.insert(new.address, (new, handle));
        (id.binding, id.options.reuse_address) = (Some(new), false);
        Ok(())
    }

    pub fn release(&mut self, binding: Binding) {
        let Some(port) = self.held.get_mut(&binding.port) else {
            return;
        };
        // A listener is the only holder of its address.
        port.listeners.remove(&binding.address);
        match port.holders.get_mut(&binding) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(port.holders.remove(&binding)),
        }
        if port.holders.is_empty() {
            self.held.remove(&binding.port);
        }
    }

    pub fn listener(&self, port_space: u16, address: SocketAddr) -> Result<Handle, Missed> {
        let port = self.held.get(&(port_space, address.port()));
        let port = port.filter(|port| !port.listeners.is_empty());
        let listeners = &port.ok_or(Missed::Port)?.listeners;
        (and_wildcards(address.ip()).iter())
            .filter_map(|candidate| listeners.get(candidate))
            .find_map(|(binding, handle)| binding.covers(address.ip()).then_some(*handle))
            .ok_or(Missed::Address)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    fn check(&self, binding: &Binding) -> nix::Result<()> {
        let Some(Port { holders, .. }) = self.held.get(&binding.port) else {
            return Ok(());
        };
        let at = |address, flags| Binding {
            address,
            shared: flags,
            af_only: flags,
            ..*binding
        };
        let conflict = |(holder, _)| binding.conflict(holder);
        let found = match binding.address.is_unspecified() {
            true => holders.iter().find_map(conflict),
            false => (and_wildcards(binding.address).into_iter())
                .flat_map(|address| holders.range(at(address, false)..=at(address, true)))
                .find_map(conflict),
        };
        found.map_or(Ok(()), Err)
    }

    fn hold(&mut self, binding: Binding) -> &mut Port {
        let port = self.held.entry(binding.port).or_default();
        *port.holders.entry(binding).or_default() += 1;
        port
    }

    fn ephemeral(&mut self, port_space: u16) -> nix::Result<u16> {
        let start = *EPHEMERAL.start().max(&(self.last_ephemeral + 1));
        self.last_ephemeral = (start..=*EPHEMERAL.end())
            .chain(*EPHEMERAL.start()..start)
            .find(|&port| !self.held.contains_key(&(port_space, port)))
            .ok_or(Errno::EADDRNOTAVAIL)?;
        Ok(self.last_ephemeral)
    }
}
