//! The open files, which are librdmacm's event channels, and the events that wait on them.

use std::collections::{BTreeMap, BTreeSet};

use ferroce_abi::cm::{self as abi, event};
use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::id::{Id, MAX_IDS, owned};
use super::{Cm, FileId, Handle};

/// With this many events unread, a file is refused the commands that can add more without end.
pub const MAX_EVENTS: usize = 1 << 18;

pub struct Event {
    /// The id that it counts against: the listener, for a request.
    pub owner: Handle,
    pub body: abi::Event,
}

impl Event {
    pub fn new(owner: Handle, kind: u32, status: i32) -> Self {
        let body = abi::Event {
            id: owner,
            event: kind,
            status,
            ..FromZeros::new_zeroed()
        };
        Self { owner, body }
    }

    pub fn with(mut self, param: impl IntoBytes + Immutable) -> Self {
        self.body.param[..size_of_val(&param)].copy_from_slice(param.as_bytes());
        self
    }

    /// The new id, if this announces a request.
    pub fn request(&self) -> Option<Handle> {
        (self.body.event == event::CONNECT_REQUEST).then_some(self.body.id)
    }
}

#[derive(Default)]
struct File {
    handles: BTreeSet<Handle>,
    /// A queue from whose middle an id's events can be taken.
    events: BTreeMap<u64, Box<Event>>,
}

#[derive(Default)]
pub struct Files {
    open: FxHashMap<FileId, File>,
    changed: FxHashSet<FileId>,
    last_key: u64,
}

impl Files {
    pub fn open(&mut self, file: FileId) {
        self.open.entry(file).or_default();
    }

    /// Gives the handles that the file held.
    pub fn close(&mut self, file: FileId) -> BTreeSet<Handle> {
        self.changed.remove(&file);
        self.open.remove(&file).unwrap_or_default().handles
    }

    pub fn spare_handles(&self, file: FileId) -> usize {
        (self.open.get(&file)).map_or(0, |file| MAX_IDS - file.handles.len())
    }

    pub fn add_handle(&mut self, file: FileId, handle: Handle) -> nix::Result<()> {
        let handles = &mut self.open.get_mut(&file).ok_or(Errno::EBADF)?.handles;
        if handles.len() == MAX_IDS {
            return Err(Errno::ENOMEM);
        }
        handles.insert(handle);
        Ok(())
    }

    pub fn remove_handle(&mut self, file: FileId, handle: Handle) {
        if let Some(file) = self.open.get_mut(&file) {
            file.handles.remove(&handle);
        }
    }

    fn unread(&self, file: FileId) -> usize {
        self.open.get(&file).map_or(0, |file| file.events.len())
    }

    pub fn has_events(&self, file: FileId) -> bool {
        self.unread(file) > 0
    }

    pub fn check_room(&self, file: FileId) -> nix::Result<()> {
        if self.unread(file) >= MAX_EVENTS {
            return Err(Errno::ENOMEM);
        }
        Ok(())
    }

    pub fn take_changed(&mut self) -> Vec<FileId> {
        std::mem::take(&mut self.changed).into_iter().collect()
    }

    pub fn insert(&mut self, file: FileId, key: u64, event: Event) {
        if let Some(open) = self.open.get_mut(&file) {
            open.events.insert(key, Box::new(event));
            self.changed.insert(file);
        }
    }

    pub fn get(&self, file: FileId, key: u64) -> Option<&Event> {
        Some(self.open.get(&file)?.events.get(&key)?)
    }

    pub fn remove(&mut self, file: FileId, key: u64) -> Option<Event> {
        let event = self.open.get_mut(&file)?.events.remove(&key)?;
        self.changed.insert(file);
        Some(*event)
    }

    fn pop(&mut self, file: FileId) -> Option<(u64, Event)> {
        let &key = self.open.get(&file)?.events.keys().next()?;
        Some((key, self.remove(file, key)?))
    }

    /// Queues an event of `id`'s, and gives its key.
    pub fn report(&mut self, id: &mut Id, mut event: Event) -> Option<u64> {
        if id.uid == 0 {
            return None;
        }
        if event.body.uid == 0 {
            event.body.uid = id.uid;
        }
        self.last_key += 1;
        self.insert(id.file, self.last_key, event);
        id.queued.insert(self.last_key);
        Some(self.last_key)
    }
}

impl Cm {
    pub(super) fn report(&mut self, event: Event) {
        if let Some(id) = self.ids.get_mut(&event.owner) {
            self.files.report(id, event);
        }
    }

    pub(super) fn get_event(&mut self, file: FileId) -> nix::Result<abi::Event> {
        let (key, event) = self.files.pop(file).ok_or(Errno::EAGAIN)?;
        if let Some(id) = self.ids.get_mut(&event.owner) {
            id.queued.remove(&key);
            id.events_reported = id.events_reported.wrapping_add(1);
        }
        if event.request().is_some() {
            self.admit_next_request(event.owner);
        }
        Ok(event.body)
    }

    pub(super) fn write_event(&mut self, file: FileId, c: abi::WriteEvent) -> nix::Result<()> {
        let id = owned(&mut self.ids, file, c.id)?;
        if id.uid == 0 || !matches!(c.event, event::USER | event::INTERNAL) {
            return Err(Errno::EINVAL);
        }
        self.files.check_room(file)?;
        let event = Event::new(c.id, c.event, c.status).with(c.arg);
        self.files.report(id, event);
        Ok(())
    }
}
