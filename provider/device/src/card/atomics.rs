//! The device's own atomics, and the lock that it shares with programs that make theirs.

use std::rc::Rc;

use ferroce_abi::sys::{IBV_ACCESS_MW_BIND, IBV_ACCESS_REMOTE_ATOMIC, IBV_WC_SUCCESS};
use ferroce_engine::execute::End;
use ferroce_engine::plan::Piece;
use ferroce_engine::requester::Request;
use ferroce_engine::sync::Consumer;

use super::copy::Fault;
use super::requester::Next;
use super::{Card, Context, Qp, Region};

impl Card {
    pub(super) fn atomic(&mut self, qp: &Qp, request: &Request<'_>, responder: &Qp) -> Next {
        let span = match responder.responder_half().atomic_target(&request.message) {
            Ok(span) => span,
            Err(nak) => {
                let status = self.refuse(responder, nak);
                return self.conclude(qp, request, status);
            }
        };
        if self.copier(qp, responder).is_awaited(&span) {
            return self
                .place_earlier(qp, &responder.recv_cq)
                .unwrap_or(Next::Step);
        }
        let mut result = Vec::new();
        let _ = request.buffer(true, |piece, _, start| {
            result.extend(piece.within(start, &(0..8)))
        });
        self.lock_atomics(&responder.context);
        let (mut copier, target) = (self.copier(qp, responder), || {
            std::iter::once(Piece::from(span))
        });
        if copier.read(End::Responder, target(), 8) == 8 {
            let old = copier
                .bounce
                .first_chunk()
                .map_or(0, |&bytes| u64::from_ne_bytes(bytes));
            let new = request.atomic_result(old);
            copier.bounce[..8].copy_from_slice(&new.to_ne_bytes());
            if new == old || copier.write(End::Responder, target(), 8, &[]) == 8 {
                copier.bounce[..8].copy_from_slice(&old.to_ne_bytes());
                // The operation is made, so only its result may be tried again.
                while copier.write(End::Requester, result.iter().copied(), 8, &[]) < 8
                    && copier
                        .fault
                        .take_if(|fault| *fault == Fault::Moved)
                        .is_some()
                {}
            }
        }
        responder.context.unlock_atomics();
        match copier.fault {
            None => self.conclude(qp, request, IBV_WC_SUCCESS),
            fault => self.after_fault(qp, request, responder, fault),
        }
    }

    fn lock_atomics(&self, context: &Context) {
        self.seize(&context.arena().turn_slots().atomics);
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
    fn unlock_atomics(&self) {
        if !self.shares_atomics.get() {
            let lock = &self.arena().turn_slots().atomics;
            lock.replace(lock.get(), Consumer::new(0, Consumer::NOBODY, 0));
        }
    }
}
