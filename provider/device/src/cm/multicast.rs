//! Memberships of multicast groups. A join only names the group: the QP attaches through verbs.

use ferroce_abi::cm::{self as abi, event};
use nix::errno::Errno;
use zerocopy::FromZeros;

use super::attributes::Path;
use super::events::Event;
use super::id::{Handle, Options, State, owned};
use super::resolve::decode;
use super::{Cm, FileId};
use crate::addresses::Addresses;

const MULTICAST_QP: u32 = 0xff_ffff;

pub struct Membership {
    id: Handle,
    /// Whether the program has read its one event.
    pub reported: bool,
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
        let (id, reported) = (c.id, false);
        self.memberships.insert(handle, Membership { id, reported });
        owned(&mut self.ids, file, id)?.memberships.insert(handle);

        let mut ah_attr = Path::new(source, group, &Options::default(), addresses).ah_attr();
        ah_attr.grh.flow_label = 0;
        let mut event = Event::new(id, event::MULTICAST_JOIN, 0).with(abi::UdParam {
            qp_num: MULTICAST_QP,
            qkey: abi::UDP_QKEY,
            ah_attr,
            ..FromZeros::new_zeroed()
        });
        (event.body.uid, event.body.id) = (c.uid, handle);
        self.report(event);
        Ok(handle)
    }

    pub(super) fn leave(&mut self, file: FileId, c: abi::DestroyId) -> nix::Result<u32> {
        let &Membership { id, reported } = self.memberships.get(&c.id).ok_or(Errno::ENOENT)?;
        let id = owned(&mut self.ids, file, id)?;
        let is_its_event =
            |&key: &u64| self.files.get(file, key).is_some_and(|e| e.body.id == c.id);
        if !reported && let Some(key) = id.queued.iter().copied().find(is_its_event) {
            id.queued.remove(&key);
            self.files.remove(file, key);
        }
        id.memberships.remove(&c.id);
        self.memberships.remove(&c.id);
        self.files.remove_handle(file, c.id);
        Ok(reported.into())
    }
}
