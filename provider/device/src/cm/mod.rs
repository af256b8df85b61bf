//! Connection management: what the kernel does behind `/dev/infiniband/rdma_cm` for a RoCE port.
//!
//! It is a state machine with no I/O. Both ends of every connection are here, so a message of
//! InfiniBand's CM protocol is a function call, and arrives before the command returns.

mod address;
mod attributes;
mod binding;
mod connection;
mod events;
mod id;
mod lifetime;
mod listener;
mod multicast;
mod path;
mod ports;
mod protocol;
mod resolve;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Instant;

use ferroce_abi::cm::{self as abi, command};
use nix::errno::Errno;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::addresses::Addresses;
use binding::PortName;
use events::Files;
use id::Id;
use multicast::Membership;
use ports::Ports;

pub type FileId = u64;
/// Names an id, or a membership of a multicast group.
type Handle = u32;

#[derive(Debug, PartialEq)]
pub enum Refusal {
    Errno(Errno),
    /// Nothing was done: the command needs the file behind this descriptor of the caller's.
    NeedDescriptor(i32),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

pub struct Cm {
    files: Files,
    ids: FxHashMap<Handle, Id>,
    memberships: FxHashMap<Handle, Membership>,
    last_handle: Handle,
    ports: Ports,
    /// Requests that came before their listener, by port.
    early: BTreeSet<(PortName, Handle)>,
    timers: BTreeSet<(Instant, Handle)>,
    now: Instant,
}

impl Default for Cm {
    fn default() -> Self {
        Self {
            files: Files::default(),
            ids: FxHashMap::default(),
            memberships: FxHashMap::default(),
            last_handle: 0,
            ports: Ports::default(),
            early: BTreeSet::new(),
            timers: BTreeSet::new(),
            now: Instant::now(),
        }
    }
}

impl Cm {
    pub fn open(&mut self, file: FileId) {
        self.files.open(file);
    }

    /// Destroys the file's ids, and so tells their peers. A process's death arrives this way.
    pub fn close(&mut self, file: FileId) {
        self.now = self.now.max(Instant::now());
        for handle in self.files.close(file) {
            self.destroy(handle);
        }
    }

    /// Runs one command and gives its reply. `passed` answers [`Refusal::NeedDescriptor`].
    pub fn write(
        &mut self,
        file: FileId,
        command: &[u8],
        passed: Option<FileId>,
        addresses: &mut Addresses,
        now: Instant,
    ) -> Result<Vec<u8>, Refusal> {
        self.now = now;
        let (header, rest) = abi::Header::read_from_prefix(command).or(Err(Errno::EINVAL))?;
        let (input, option_value) = rest
            .split_at_checked(header.r#in.into())
            .ok_or(Errno::EINVAL)?;
        let call = Call {
            input,
            room: header.out.into(),
        };
        Ok(match header.cmd {
            command::CREATE_ID => call.run(|c| self.create_id(file, c)),
            command::DESTROY_ID => call.run(|c| self.destroy_id(file, c)),
            command::MIGRATE_ID => {
                let descriptor = call.command::<abi::MigrateId>()?.fd;
                let old_file = passed.ok_or(Refusal::NeedDescriptor(descriptor))?;
                call.run(|c| self.migrate_id(old_file, file, c))
            }
            command::GET_EVENT => call.run(|_: abi::GetEvent| self.get_event(file)),
            command::WRITE_CM_EVENT => call.run(|c| self.write_event(file, c)),
            command::SET_OPTION => call.run(|c| self.set_option(file, c, option_value)),
            command::BIND_IP => call.run(|c| self.bind_ip(file, c, addresses)),
            command::RESOLVE_IP => call.run(|c| self.resolve_ip(file, c, addresses)),
            command::RESOLVE_ROUTE => call.run(|c| self.resolve_route(file, c, addresses)),
            command::QUERY_ROUTE => call.run(|c| self.query_route(file, c)),
            command::INIT_QP_ATTR => call.run(|c| self.init_qp_attr(file, c)),
            command::LISTEN => call.run(|c| self.listen(file, c)),
            command::CONNECT => call.run(|c| self.connect(file, c)),
            command::ACCEPT => call.run(|c| self.accept(file, c)),
            command::REJECT => call.run(|c| self.reject(file, c)),
            command::NOTIFY => call.run(|c| self.notify(file, c)),
            command::DISCONNECT => call.run(|c| self.disconnect(file, c)),
            command::JOIN_IP_MCAST => call.run(|c| self.join(file, c, addresses)),
            command::LEAVE_MCAST => call.run(|c| self.leave(file, c)),
            // librdmacm tries this once, with an AF_IB address, which no RoCE port can use. When
            // it fails, librdmacm keeps to the commands above, and needs a third of the queries.
            command::BIND => Err(Errno::EAFNOSUPPORT),
            _ => Err(Errno::ENOSYS),
        }?)
    }

    /// Whether this command would destroy an id whose events are unread.
    pub fn would_drop_events(&self, command: &[u8]) -> bool {
        input_of(command, command::DESTROY_ID)
            .and_then(|input| abi::DestroyId::read_from_prefix(input).ok())
            .and_then(|(c, _)| self.ids.get(&c.id))
            .is_some_and(|id| !id.queued.is_empty())
    }

    pub fn has_events(&self, file: FileId) -> bool {
        self.files.has_events(file)
    }

    /// The open files whose [`Self::has_events`] may have changed since the last call.
    pub fn take_changed(&mut self) -> Vec<FileId> {
        self.files.take_changed()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    pub fn expire(&mut self, now: Instant) {
        self.now = now;
        while let Some(&(deadline, handle)) = self.timers.first()
            && deadline <= now
        {
            self.timers.pop_first();
            self.time_out(handle);
        }
    }
}

/// The input of a command, if it is this one.
fn input_of(command: &[u8], wanted: u32) -> Option<&[u8]> {
    let (header, input) = abi::Header::read_from_prefix(command).ok()?;
    (header.cmd == wanted).then_some(input)
}

pub fn reads_an_event(command: &[u8]) -> bool {
    input_of(command, command::GET_EVENT).is_some()
}

/// A command's bytes, and the room for its reply.
struct Call<'a> {
    input: &'a [u8],
    room: usize,
}

impl Call<'_> {
    fn command<C: FromBytes>(&self) -> nix::Result<C> {
        let (command, _) = C::read_from_prefix(self.input).or(Err(Errno::EINVAL))?;
        Ok(command)
    }

    fn run<C: FromBytes, R: IntoBytes + Immutable>(
        &self,
        handler: impl FnOnce(C) -> nix::Result<R>,
    ) -> nix::Result<Vec<u8>> {
        if self.room < size_of::<R>() {
            return Err(Errno::ENOSPC);
        }
        Ok(handler(self.command()?)?.as_bytes().to_vec())
    }
}
