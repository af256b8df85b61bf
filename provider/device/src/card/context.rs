//! An open device, which a process and its children share.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use ferroce_engine::Arena;
use ferroce_engine::methods::VITALS;
use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};

use super::events::EventFile;
use super::heap::Heap;
use super::{Card, Kind};
use crate::os::space::Space;
use crate::{Result, os};

pub struct Context {
    pub id: u32,
    /// Names its arena.
    pub serial: u64,
    pub(super) heap: Rc<Heap>,
    /// By [`Kind`].
    pub(super) handles: [RefCell<BTreeSet<u32>>; 7],
    /// Where events go whose object names no file.
    pub first_async_file: RefCell<Option<Rc<EventFile>>>,
    spaces: RefCell<Vec<Rc<Space>>>,
    /// The region or window that has each index in the table of keys.
    pub(super) keyed: RefCell<FxHashMap<u32, Rc<dyn Any>>>,
    /// The last key of each index that is free, the longest free first.
    pub(super) free_keys: RefCell<VecDeque<u32>>,
    pub(super) key_blocks: RefCell<Vec<u32>>,
    /// The turn slots that were given a route, as bits.
    pub(super) turn_slots_in_use: Cell<u32>,
    /// The contexts that were given a route to this one, and those to which this one was.
    pub(super) visitors: RefCell<FxHashSet<u32>>,
    pub(super) hosts: RefCell<FxHashMap<u64, u32>>,
    /// The handles of the CQs in which its turn slots have subrings.
    pub(super) produces_for: RefCell<FxHashSet<u32>>,
    /// Its memory may take atomics through another context too.
    pub(super) shares_atomics: Cell<bool>,
    pub(super) closing: Cell<bool>,
}

impl Context {
    pub fn arena(&self) -> &Arena {
        &self.heap.arena
    }

    pub fn handles(&self, kind: Kind) -> Vec<u32> {
        self.handles[kind as usize]
            .borrow()
            .iter()
            .copied()
            .collect()
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing.get()
    }

    pub fn space(&self, wanted: impl Fn(&Space) -> bool) -> Option<Rc<Space>> {
        self.spaces
            .borrow()
            .iter()
            .find(|space| wanted(space))
            .cloned()
    }

    /// Forgets the processes that have ended, so that short-lived children leave nothing here.
    pub fn add_space(&self, space: Rc<Space>) {
        let mut spaces = self.spaces.borrow_mut();
        spaces.retain(|space| space.is_alive());
        spaces.push(space);
    }
}

impl Card {
    pub fn open_context(&mut self) -> Result<Rc<Context>> {
        let heap = Heap::new()?.into();
        let context = Rc::new(Context {
            id: self.context_ids.take()?,
            serial: self.next_serial(),
            heap,
            handles: Default::default(),
            first_async_file: RefCell::default(),
            spaces: RefCell::default(),
            keyed: RefCell::default(),
            free_keys: RefCell::default(),
            key_blocks: RefCell::default(),
            turn_slots_in_use: Cell::default(),
            visitors: RefCell::default(),
            hosts: RefCell::default(),
            produces_for: RefCell::default(),
            shares_atomics: Cell::default(),
            closing: Cell::default(),
        });
        self.contexts.insert(context.id, context.clone());
        Ok(context)
    }

    /// A context may map its own arena, and those to which it has a route. Also gives the count
    /// of segments.
    pub fn open_arena(&self, context: &Context, serial: u64) -> Result<(OwnedFd, u32)> {
        let host = || self.contexts.get(context.hosts.borrow().get(&serial)?);
        let (file, segments) = match serial {
            VITALS => (&self.vitals_file, 1),
            _ => {
                let owner = if serial == context.serial {
                    context
                } else {
                    host().ok_or(Errno::ENOENT)?
                };
                (&owner.heap.file, owner.arena().segments() as u32)
            }
        };
        Ok((file.try_clone().map_err(os::errno)?, segments))
    }
}
