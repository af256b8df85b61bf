//! Hands out a context's keys, to its regions and windows.

use std::rc::Rc;

use nix::errno::Errno;

use super::{Card, Context, Object, limits};
use crate::Result;

impl Context {
    /// Whatever has the key's index, if that is a `T`.
    pub(super) fn keyed<T: Object>(&self, key: u32) -> Option<Rc<T>> {
        self.keyed
            .borrow()
            .get(&(key >> 8))?
            .clone()
            .downcast()
            .ok()
    }

    pub(super) fn free_key(&self, key: u32) {
        self.keyed.borrow_mut().remove(&(key >> 8));
        self.free_keys.borrow_mut().push_back(key);
    }
}

impl Card {
    /// Adds an object at a free index. `build` is given the key that last had that index.
    pub(super) fn add_keyed<T: Object>(
        &mut self,
        context: &Context,
        build: impl FnOnce(u32) -> T,
    ) -> Result<(u32, Rc<T>)> {
        let last = self.take_key(context)?;
        let (handle, object) = (self.objects.add(context, |_| Ok(build(last))))
            .inspect_err(|_| context.free_key(last))?;
        context.keyed.borrow_mut().insert(last >> 8, object.clone());
        Ok((handle, object))
    }

    fn take_key(&mut self, context: &Context) -> Result<u32> {
        let mut free = context.free_keys.borrow_mut();
        if free.is_empty() {
            let block = self.key_blocks.take()?;
            context.key_blocks.borrow_mut().push(block);
            let first = block * limits::KEYS_IN_A_BLOCK;
            free.extend((first..first + limits::KEYS_IN_A_BLOCK).map(|index| index << 8));
        }
        free.pop_front().ok_or(Errno::ENOMEM)
    }

    /// Once this returns, no byte moves under the key.
    pub(super) fn withdraw_key(&mut self, context: &Context, key: u32) {
        if let Some(entry) = context
            .arena()
            .key_entry(key)
            .filter(|_| !context.is_closing())
        {
            entry.key.set(0);
            self.revoke_turns(context);
        }
    }
}
