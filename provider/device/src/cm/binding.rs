//! An id's hold on a port, and which holds exclude each other.

use std::net::IpAddr;

use nix::errno::Errno;

/// A port space, and a port in it.
pub type PortName = (u16, u16);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Binding {
    pub port: PortName,
    pub address: IpAddr,
    pub shared: bool,
    /// A wildcard covers only its own family.
    pub af_only: bool,
}

impl Binding {
    pub fn covers(&self, address: IpAddr) -> bool {
        let family_fits = !self.af_only || self.address.is_ipv4() == address.is_ipv4();
        self.address == address || self.address.is_unspecified() && family_fits
    }

    pub fn conflict(&self, other: &Self) -> Option<Errno> {
        let families_differ = self.address.is_ipv4() != other.address.is_ipv4();
        if self.shared && other.shared || self.af_only && other.af_only && families_differ {
            None
        } else if self.address.is_unspecified() || other.address.is_unspecified() {
            Some(Errno::EADDRNOTAVAIL)
        } else {
            (self.address == other.address).then_some(Errno::EADDRINUSE)
        }
    }
}
