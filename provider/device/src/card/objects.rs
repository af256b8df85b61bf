//! The handles by which programs name their objects.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::{Ah, Card, Context, Cq, Pd, Qp, Region, Srq, Window, limits};
use crate::{Result, require};

/// In the order in which a closing context destroys them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Qp,
    Window,
    Ah,
    Srq,
    Cq,
    Region,
    Pd,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Qp,
        Self::Window,
        Self::Ah,
        Self::Srq,
        Self::Cq,
        Self::Region,
        Self::Pd,
    ];
}

pub trait Object: Any {
    const KIND: Kind;
}

macro_rules! objects {
    ($($name:ident),*) => { $(impl Object for $name { const KIND: Kind = Kind::$name; })* };
}
objects!(Qp, Window, Ah, Srq, Cq, Region, Pd);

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
    fn unused<T: Object>(&self, context: &Context, handle: u32) -> Result<Rc<T>> {
        let object = self.get::<T>(context, handle)?;
        require(Rc::strong_count(&object) == 2, Errno::EBUSY).map(|()| object)
    }
}

impl Card {
    /// Returns how many events the program has read of it, in the order that uverbs gives them.
    pub fn destroy(&mut self, context: &Rc<Context>, kind: Kind, handle: u32) -> Result<[u32; 2]> {
        let objects = &self.objects;
        let events = match kind {
            Kind::Pd => objects.unused::<Pd>(context, handle).map(|_| [0; 2])?,
            Kind::Ah => objects.get::<Ah>(context, handle).map(|_| [0; 2])?,
            Kind::Srq => [objects.unused::<Srq>(context, handle)?.events.retract(), 0],
            Kind::Cq => self.destroy_cq(&*objects.unused::<Cq>(context, handle)?),
            Kind::Region => self
                .deregister(&*objects.get::<Region>(context, handle)?)
                .map(|()| [0; 2])?,
            Kind::Window => self.destroy_window(&*objects.get::<Window>(context, handle)?),
            Kind::Qp => [self.destroy_qp(&objects.get::<Qp>(context, handle)?)?, 0],
        };
        self.objects.all.remove(&handle);
        self.objects.free.insert(handle);
        context.handles[kind as usize].borrow_mut().remove(&handle);
        if !context.is_closing() {
            self.reclaim(context);
        }
        Ok(events)
    }
}
