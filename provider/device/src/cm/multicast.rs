//! Memberships of multicast groups. A join only names the group: the QP attaches through verbs.

use ferroce_abi::cm::{self as abi, event};
use nix::errno::Errno;
use zerocopy::FromZeros;

use super::address::decode;
use super::events::Event;
use super::id::{State, owned};
use super::path::Path;
use super::{Cm, FileId, Handle};
use crate::addresses::Addresses;

const MULTICAST_QP: u32 = 0xff_ffff;

pub struct Membership {
    id: Handle,
    /// The key of its one event.
    event: Option<u64>,
}

impl Cm {
    pub(super) fn join(
        &mut self,
        file: FileId,
        c: abi::JoinIpMulticast,
        addresses: &Addresses,
    ) -> nix::Result<Handle> {
        let group = decode(&c.addr)?;
        let id = owned(&mut self.ids, file, c.id)?;
        let source = id.address_on_device().ok_or(Errno::EINVAL)?;
        let ready = matches!(id.state, State::Bound | State::AddressResolved);
        if !ready || !id.is_datagram() || group.ip().is_unspecified() {
            return Err(Errno::EINVAL);
        }
        let handle = self.allocate(file)?;
        let mut ah_attr = Path::new(source, group, 0, None, addresses).ah_attr();
        ah_attr.grh.flow_label = 0;
        let mut event = Event::new(c.id, event::MULTICAST_JOIN, 0).with(abi::UdParam {
            qp_num: MULTICAST_QP,
            qkey: abi::UDP_QKEY,
            ah_attr,
            ..FromZeros::new_zeroed()
        });
        (event.body.uid, event.body.id) = (c.uid, handle);
        let id = owned(&mut self.ids, file, c.id)?;
        id.memberships.insert(handle);
        let event = self.files.report(id, event);
        self.memberships
            .insert(handle, Membership { id: c.id, event });
        Ok(handle)
    }

    pub(super) fn leave(&mut self, file: FileId, c: abi::DestroyId) -> nix::Result<u32> {
        let &Membership { id, event } = self.memberships.get(&c.id).ok_or(Errno::ENOENT)?;
        let id = owned(&mut self.ids, file, id)?;
        let mut reported = event.is_some();
        if let Some(key) = event
            && id.queued.remove(&key)
        {
            self.files.remove(file, key);
            reported = false;
        }
        id.memberships.remove(&c.id);
        self.memberships.remove(&c.id);
        self.files.remove_handle(file, c.id);
        Ok(reported.into())
    }
}
