//! Creates, changes, moves and destroys ids.

use ferroce_abi::cm::{self as abi, option, port_space};
use ferroce_abi::sys;
use nix::errno::Errno;
use zerocopy::FromBytes;

use super::id::{Id, State, owned};
use super::{Cm, FileId, Handle};

impl Cm {
    /// A free handle, counted against the file's limit.
    pub(super) fn allocate(&mut self, file: FileId) -> nix::Result<Handle> {
        loop {
            self.last_handle = self.last_handle.wrapping_add(1);
            let handle = self.last_handle;
            if !self.ids.contains_key(&handle) && !self.memberships.contains_key(&handle) {
                self.files.add_handle(file, handle)?;
                return Ok(handle);
            }
        }
    }

    pub(super) fn create_id(&mut self, file: FileId, c: abi::CreateId) -> nix::Result<Handle> {
        let qp_type = match c.ps {
            port_space::TCP => sys::IBV_QPT_RC,
            port_space::UDP | port_space::IPOIB => sys::IBV_QPT_UD,
            port_space::IB => c.qp_type.into(),
            _ => return Err(Errno::EINVAL),
        };
        let handle = self.allocate(file)?;
        let mut id = Id::new(file, c.ps, qp_type);
        id.uid = c.uid;
        self.ids.insert(handle, id);
        Ok(handle)
    }

    pub(super) fn destroy_id(&mut self, file: FileId, c: abi::DestroyId) -> nix::Result<u32> {
        let events_reported = owned(&mut self.ids, file, c.id)?.events_reported;
        self.destroy(c.id);
        Ok(events_reported)
    }

    pub(super) fn destroy(&mut self, handle: Handle) {
        self.abandon_connection(handle);
        let Some(id) = self.ids.remove(&handle) else {
            return;
        };
        self.files.remove_handle(id.file, handle);
        for membership in id.memberships {
            self.memberships.remove(&membership);
            self.files.remove_handle(id.file, membership);
        }
        if let Some(binding) = id.binding {
            self.ports.release(binding);
        }
        for key in id.queued {
            // The program never learnt of these requests, so it cannot destroy their ids.
            if let Some(request) = self.files.remove(id.file, key).and_then(|e| e.request()) {
                self.destroy(request);
            }
        }
        if let State::Listening(listener) = id.state {
            for requester in listener.waiting {
                self.deliver_request(requester);
            }
        }
    }

    /// Moves an id to another file, with its events and the requests that they announce.
    pub(super) fn migrate_id(
        &mut self,
        from: FileId,
        to: FileId,
        c: abi::MigrateId,
    ) -> nix::Result<u32> {
        let id = owned(&mut self.ids, from, c.id)?;
        let events_reported = id.events_reported;
        let mut handles = vec![c.id];
        handles.extend(&id.memberships);
        let events = id
            .queued
            .iter()
            .filter_map(|&key| self.files.get(from, key));
        handles.extend(events.filter_map(|event| event.request()));
        if from == to {
            return Ok(events_reported);
        }
        if self.files.spare_handles(to) < handles.len() {
            return Err(Errno::ENOMEM);
        }
        for handle in handles {
            let Ok(id) = owned(&mut self.ids, from, handle) else {
                continue;
            };
            id.file = to;
            for &key in &id.queued {
                if let Some(event) = self.files.remove(from, key) {
                    self.files.insert(to, key, event);
                }
            }
            for &moved in id.memberships.iter().chain([&handle]) {
                self.files.remove_handle(from, moved);
                self.files.add_handle(to, moved)?;
            }
        }
        Ok(events_reported)
    }

    pub(super) fn set_option(
        &mut self,
        file: FileId,
        c: abi::SetOption,
        value: &[u8],
    ) -> nix::Result<()> {
        let id = owned(&mut self.ids, file, c.id)?;
        let byte = u8::read_from_bytes(value).or(Err(Errno::EINVAL));
        let flag = i32::read_from_bytes(value).or(Err(Errno::EINVAL));
        match (c.level, c.optname, &id.state) {
            (option::ID, option::ID_TOS, _) => id.options.tos = byte?,
            (option::ID, option::ID_ACK_TIMEOUT, _) if id.qp_type == sys::IBV_QPT_RC => {
                id.options.ack_timeout = Some(byte?);
            }
            (option::ID, option::ID_REUSEADDR, State::Idle) => {
                id.options.reuse_address = flag? != 0;
            }
            (option::ID, option::ID_REUSEADDR, State::Listening(_)) => return Err(Errno::EINVAL),
            (option::ID, option::ID_REUSEADDR, _) if flag? != 0 => id.options.reuse_address = true,
            (option::ID, option::ID_AFONLY, State::Idle | State::Bound) => {
                id.options.af_only = Some(flag? != 0);
            }
            (option::ID, ..=option::ID_ACK_TIMEOUT, _) => return Err(Errno::EINVAL),
            _ => return Err(Errno::ENOSYS),
        }
        self.ports.update(id);
        Ok(())
    }
}
