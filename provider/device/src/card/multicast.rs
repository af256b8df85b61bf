//! The QPs that are attached to multicast groups.

use ferroce_abi::sys::*;
use nix::errno::Errno;

use super::ah::is_multicast;
use super::{Card, Qp, limits};
use crate::{Result, require};

impl Card {
    pub fn attach(&mut self, qp: &Qp, gid: [u8; 16], lid: u16) -> Result<()> {
        require(qp.qp_type == IBV_QPT_UD && is_multicast(gid), Errno::EINVAL)?;
        if !qp.groups.borrow().iter().any(|(joined, _)| *joined == gid) {
            let members = self.groups.get(&gid).map_or(0, Vec::len);
            let room = members != 0 || self.groups.len() < limits::GROUPS as usize;
            require(
                room && members < limits::GROUP_MEMBERS as usize,
                Errno::ENOMEM,
            )?;
            self.groups.entry(gid).or_default().push(qp.number);
            qp.groups.borrow_mut().push((gid, lid));
        }
        Ok(())
    }

    pub fn detach(&mut self, qp: &Qp, gid: [u8; 16], lid: u16) -> Result<()> {
        let mut groups = qp.groups.borrow_mut();
        let position = groups
            .iter()
            .position(|&it| it == (gid, lid))
            .ok_or(Errno::EINVAL)?;
        groups.swap_remove(position);
        let members = self.groups.entry(gid).or_default();
        members.retain(|&member| member != qp.number);
        if members.is_empty() {
            self.groups.remove(&gid);
        }
        Ok(())
    }
}
