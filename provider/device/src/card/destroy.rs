//! Destroys an object, or a context with all that it has.

use std::rc::Rc;

use super::{Ah, Card, Context, Cq, Kind, Pd, Qp, Region, Srq, Window};
use crate::Result;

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
        self.objects.remove(context, kind, handle);
        if !context.is_closing() {
            self.reclaim(context);
        }
        Ok(events)
    }

    /// The last descriptor was closed, perhaps by the death of its process.
    pub fn close_context(&mut self, context: &Rc<Context>) {
        context.closing.set(true);
        for handle in context.handles(Kind::Qp) {
            if let Ok(qp) = self.objects.get::<Qp>(context, handle) {
                qp.record.version.set(0);
            }
        }
        self.revoke_turns(context);
        for kind in Kind::ALL {
            for handle in context.handles(kind) {
                // Nothing refuses while its context is closing.
                let _ = self.destroy(context, kind, handle);
            }
        }
        for handle in context.produces_for.take() {
            self.objects
                .find::<Cq>(handle)
                .inspect(|cq| cq.retire_subrings_of(context.id));
        }
        for host in context
            .hosts
            .take()
            .values()
            .filter_map(|id| self.contexts.get(id))
        {
            host.visitors.borrow_mut().remove(&context.id);
        }
        for visitor in context
            .visitors
            .take()
            .iter()
            .filter_map(|id| self.contexts.get(id))
        {
            visitor.hosts.borrow_mut().remove(&context.serial);
        }
        for block in context.key_blocks.take() {
            self.key_blocks.give_back(block);
        }
        self.forget_atomic_rights(context);
        self.event_files.forget(context.id);
        context.heap.discard_all();
        self.contexts.remove(&context.id);
        self.context_ids.give_back(context.id);
    }
}
