//! A memory region, and its entry in the table of keys.

use ferroce_engine::key::{Key, MAPPED, PRIVATE, SHARED};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Context, Kind, Object, Pd};
use crate::os::file_mapping::FileMapping;
use crate::os::space::Space;

pub struct Region {
    pub(super) context: Rc<Context>,
    pub(super) pd: RefCell<Rc<Pd>>,
    pub(super) access: Cell<u32>,
    pub key: u32,
    pub(super) address: u64,
    pub length: u64,
    pub(super) iova: u64,
    pub(super) space: Rc<Space>,
    pub(super) shared: bool,
    pub(super) private: bool,
    pub(super) mapping: RefCell<Option<FileMapping>>,
    pub(super) bound_windows: Cell<u32>,
}

impl Object for Region {
    const KIND: Kind = Kind::Region;
}

impl Region {
    /// Where its memory is. Shared memory outlives its registrar in a child that has the context.
    pub(super) fn space(&self) -> Rc<Space> {
        let orphaned = self.shared && self.space.is_gone();
        let heir = orphaned.then(|| self.context.space(|space| !space.is_gone()));
        heir.flatten().unwrap_or_else(|| self.space.clone())
    }

    /// Fills in the fields that a window on this region shares with it.
    pub(super) fn describe(&self, entry: &Key, more_flags: u32) {
        let flags = [
            (SHARED, self.shared),
            (PRIVATE, self.private),
            (MAPPED, self.mapping.borrow().is_some()),
        ];
        let flags = flags.into_iter().filter(|&(_, holds)| holds);
        entry
            .flags
            .set(flags.fold(more_flags, |all, (flag, _)| all | flag));
        entry.space.set(self.space.id);
        entry.region.set(self.key);
        entry.pd.set(self.pd.borrow().handle);
    }

    pub(super) fn publish(&self) {
        if let Some(entry) = self.context.arena().key_entry(self.key) {
            self.describe(entry, 0);
            entry.access.set(self.access.get());
            entry.qp_num.set(0);
            entry.iova.set(self.iova);
            entry.address.set(self.address);
            entry.length.set(self.length);
            entry.key.set(self.key);
        }
    }
}

impl Context {
    pub(super) fn region(&self, key: u32) -> Option<Rc<Region>> {
        self.keyed::<Region>(key).filter(|region| region.key == key)
    }
}
