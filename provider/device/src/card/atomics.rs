//! The lock under which a context's memory takes atomics, from programs or from the device.

use std::rc::Rc;

use ferroce_abi::sys::{IBV_ACCESS_MW_BIND, IBV_ACCESS_REMOTE_ATOMIC};
use ferroce_engine::sync::Consumer;

use super::{Card, Context, Region};

impl Card {
    pub(super) fn lock_atomics(&self, context: &Context) {
        self.seize(&context.arena().seats().atomics);
    }

    /// One process may register the same memory in two contexts. No one lock then covers it, so the
    /// device keeps both, and makes their atomics itself.
    pub(super) fn note_atomic_rights(&mut self, region: &Region) {
        if region.access.get() & (IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND) == 0 {
            return;
        }
        let (context, space) = (&region.context, region.space());
        let before = self
            .atomic_contexts
            .insert((space.pid, space.guard), context.clone());
        if let Some(other) = before.filter(|other| !Rc::ptr_eq(other, context)) {
            for context in [&other, context] {
                context.shares_atomics.set(true);
                self.lock_atomics(context);
            }
        }
    }

    /// Another context of the same process, if there is one, takes its place.
    pub(super) fn forget_atomic_rights(&mut self, closing: &Context) {
        let contexts = &self.contexts;
        self.atomic_contexts.retain(|&owner, context| {
            let is_heir = |it: &&Rc<Context>| {
                it.shares_atomics.get()
                    && !it.is_closing()
                    && it
                        .space(|space| (space.pid, space.guard) == owner)
                        .is_some()
            };
            context.id != closing.id
                || contexts
                    .values()
                    .find(is_heir)
                    .map(|heir| *context = heir.clone())
                    .is_some()
        });
    }
}

impl Context {
    pub(super) fn unlock_atomics(&self) {
        if !self.shares_atomics.get() {
            let lock = &self.arena().seats().atomics;
            lock.replace(lock.get(), Consumer::new(0, Consumer::NOBODY, 0));
        }
    }
}
