//! Address handles, and the check of any address vector.

use std::net::Ipv6Addr;
use std::rc::Rc;

use ferroce_abi::sys::ib_uverbs_ah_attr;
use nix::errno::Errno;

use super::{Card, Context, Kind, Object, Pd};
use crate::{Result, require};

pub struct Ah {
    _pd: Rc<Pd>,
}

impl Object for Ah {
    const KIND: Kind = Kind::Ah;
}

pub fn is_multicast(gid: [u8; 16]) -> bool {
    Ipv6Addr::from(gid).to_canonical().is_multicast()
}

impl Card {
    /// Checks an address as the kernel would, which cannot resolve one that nobody has.
    pub(super) fn check_path(
        &mut self,
        is_global: u8,
        port: u8,
        sgid_index: u8,
        dgid: [u8; 16],
    ) -> Result<()> {
        require(is_global != 0 && port == 1, Errno::EINVAL)?;
        let (source, _) = self
            .addresses
            .gid(sgid_index.into())
            .ok_or(Errno::ENODATA)?;
        let destination = Ipv6Addr::from(dgid);
        let alike = source.to_canonical().is_ipv4() == destination.to_canonical().is_ipv4();
        require(
            !destination.is_unspecified() && (alike || is_multicast(dgid)),
            Errno::EINVAL,
        )?;
        require(
            is_multicast(dgid) || self.addresses.is_local(destination),
            Errno::ETIMEDOUT,
        )?;
        self.vitals.set_gid(sgid_index, source.octets());
        Ok(())
    }

    pub fn create_ah(
        &mut self,
        context: &Context,
        pd: Rc<Pd>,
        attr: &ib_uverbs_ah_attr,
    ) -> Result<u32> {
        self.check_path(
            attr.is_global,
            attr.port_num,
            attr.grh.sgid_index,
            attr.grh.dgid,
        )?;
        Ok(self.objects.add(context, |_| Ok(Ah { _pd: pd }))?.0)
    }
}
