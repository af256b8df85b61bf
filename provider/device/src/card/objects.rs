//! The handles by which programs name their objects.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::{Context, Kind, Object, limits};
use crate::{Result, require};

#[derive(Default)]
pub struct Objects {
    /// As in the kernel, the lowest free handle is the next. These are the ones below the highest.
    free: BTreeSet<u32>,
    /// Each with the id of its context.
    all: FxHashMap<u32, (u32, Rc<dyn Any>)>,
}

impl Objects {
    /// `build` is given the handle.
    pub(super) fn add<T: Object>(
        &mut self,
        context: &Context,
        build: impl FnOnce(u32) -> Result<T>,
    ) -> Result<(u32, Rc<T>)> {
        let owned = &context.handles[T::KIND as usize];
        let limit = if matches!(T::KIND, Kind::Region | Kind::Window) {
            limits::KEYS
        } else {
            limits::OBJECTS
        };
        require(owned.borrow().len() < limit as usize, Errno::ENOMEM)?;
        let handle = self.free.first().map_or(self.all.len() as u32, |&it| it);
        let object = Rc::new(build(handle)?);
        self.free.remove(&handle);
        owned.borrow_mut().insert(handle);
        self.all.insert(handle, (context.id, object.clone()));
        Ok((handle, object))
    }

    pub(super) fn remove(&mut self, context: &Context, kind: Kind, handle: u32) {
        self.all.remove(&handle);
        self.free.insert(handle);
        context.handles[kind as usize].borrow_mut().remove(&handle);
    }

    pub fn get<T: Object>(&self, context: &Context, handle: u32) -> Result<Rc<T>> {
        let found = self
            .all
            .get(&handle)
            .filter(|(owner, _)| *owner == context.id);
        let (_, object) = found.ok_or(Errno::ENOENT)?;
        object.clone().downcast().map_err(|_| Errno::EINVAL)
    }

    /// Whichever context has it.
    pub(super) fn find<T: Object>(&self, handle: u32) -> Option<Rc<T>> {
        self.all.get(&handle)?.1.clone().downcast().ok()
    }

    /// EBUSY if another object holds it.
    pub(super) fn unused<T: Object>(&self, context: &Context, handle: u32) -> Result<Rc<T>> {
        let object = self.get::<T>(context, handle)?;
        require(Rc::strong_count(&object) == 2, Errno::EBUSY).map(|()| object)
    }
}
