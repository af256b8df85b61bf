//! Completion queues. A poll also copies short messages to their buffers, and executes the requests
//! that were put off.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI64, AtomicU32, Ordering::Relaxed};

use ferroce_engine::Record;
use ferroce_engine::arena::U64;
use ferroce_engine::cq::{BY_DEVICE, BY_POLLER, Cq, Cqe, Unmapped};
use triomphe::Arc;

use super::context::DirectContext;
use super::deferred::Deferred;
use super::process;
use super::requester::Occasion;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, DriverCq};
use crate::error::Result;

/// How many empty polls come before a yield: where others wait for the processor, and where not.
const POLLS_IF_CROWDED: u32 = 8;
const POLLS_IF_ALONE: u32 = 2048;

pub struct SharedCq {
    context: Arc<DirectContext>,
    deferred: Arc<Deferred>,
    cq: Record<Cq>,
    handle: u32,
    /// Threads may lose each other's counts here. They only steer batching and yielding.
    polls: AtomicU32,
    next_yield: AtomicU32,
    patience: AtomicU32,
    preemptions: AtomicI64,
}

impl SharedCq {
    pub fn new(
        context: Arc<DirectContext>,
        deferred: Arc<Deferred>,
        cq: Record<Cq>,
        handle: u32,
    ) -> Self {
        Self {
            context,
            deferred,
            cq,
            handle,
            polls: 0.into(),
            next_yield: POLLS_IF_ALONE.into(),
            patience: POLLS_IF_ALONE.into(),
            preemptions: 0.into(),
        }
    }

    #[inline]
    pub fn polls(&self) -> u32 {
        self.polls.load(Relaxed)
    }

    pub fn capacity(&self) -> u32 {
        self.cq.capacity.get()
    }

    #[inline]
    fn put_off_yield(&self) {
        let next = self.polls().wrapping_add(self.patience.load(Relaxed));
        self.next_yield.store(next, Relaxed);
    }

    #[inline]
    fn should_yield(&self) -> bool {
        self.polls().wrapping_sub(self.next_yield.load(Relaxed)) as i32 >= 0
    }

    /// The peer or the device may need this processor to produce what the program waits for.
    #[cold]
    fn give_way(&self) {
        std::thread::yield_now();
        let count = process::preemptions();
        let crowded = self.preemptions.swap(count, Relaxed) != count;
        let patience = self.patience.load(Relaxed);
        let patience = if crowded { patience / 8 } else { patience * 2 };
        self.patience
            .store(patience.clamp(POLLS_IF_CROWDED, POLLS_IF_ALONE), Relaxed);
        self.put_off_yield();
    }

    /// Copies a CQE's message to its buffer. False if that is in a relative's address space.
    #[inline]
    fn place(&self, cqe: &Cqe, data: &[U64], space: u32) -> bool {
        let Some((key, address, length)) = cqe.waiting_message(&self.context.arena, data) else {
            return true;
        };
        let is_ours = key.space.get() == space;
        if is_ours {
            // SAFETY: the region is of this space and covers the bytes. Before the device lets a
            // deregistration return it takes the message away, under the lock that we hold.
            unsafe { process::scatter(data, address, length) };
        }
        is_ours
    }

    /// The device holds this only for a few system calls.
    #[inline]
    fn lock_messages(&self) {
        while self.cq.consumed.placing.acquire(BY_POLLER) == Err(BY_DEVICE)
            && !self.context.vitals.is_dead()
        {
            std::thread::yield_now();
        }
    }

    /// Returns how many completions it passed on.
    #[inline]
    fn take(&self, space: u32, limit: usize, sink: &mut impl FnMut(Completion)) -> Result<usize> {
        loop {
            let (mut locked, mut is_foreign) = (false, false);
            let taken = self.cq.take(&self.context.arena, limit, |cqe, data| {
                if cqe.inline_length.get() != 0 {
                    if !std::mem::replace(&mut locked, true) {
                        self.lock_messages();
                    }
                    is_foreign = !self.place(cqe, data, space);
                }
                if !is_foreign {
                    sink(cqe.load());
                }
                !is_foreign
            });
            if locked {
                self.cq.consumed.placing.release();
            }
            match taken {
                Ok(0) if is_foreign => self.context.kernel.place_messages(self.handle)?,
                Ok(taken) => return Ok(taken),
                Err(Unmapped) => self.map_new_subrings()?,
            }
        }
    }

    #[cold]
    fn map_new_subrings(&self) -> Result<()> {
        let before = self.context.arena.segments();
        self.context.extend()?;
        require!(
            self.context.arena.segments() > before || self.cq.is_mapped(&self.context.arena),
            EIO,
            "the CQ's shared memory was overwritten"
        );
        Ok(())
    }
}

pub struct Completions(pub Arc<SharedCq>);

impl CompletionRing for Completions {
    #[inline]
    fn take(&mut self, limit: usize, mut sink: impl FnMut(Completion)) -> Result<()> {
        let cq = &*self.0;
        // What has completed is still handed over after the device's death.
        let space = cq.context.space();
        let known = *space.as_ref().unwrap_or(&0);
        let mut taken = 0;
        for is_first in [true, false] {
            taken += cq.take(known, limit - taken, &mut sink)?;
            if !is_first || taken == limit || known == 0 || !cq.deferred.any() {
                break;
            }
            cq.deferred.run(known, Occasion::Poll);
        }
        if taken != 0 {
            cq.put_off_yield();
            return Ok(());
        }
        if cq.should_yield() {
            cq.give_way();
        }
        space.map(drop)
    }

    fn is_full(&self) -> bool {
        self.0.cq.count(&self.0.context.arena) >= self.0.capacity()
    }

    fn purge(&mut self, qp_num: u32) {
        let cq = &*self.0;
        if !cq.cq.is_mapped(&cq.context.arena) {
            // If this fails, so does the next poll.
            let _ = cq.context.extend();
        }
        cq.lock_messages();
        cq.cq.purge(&cq.context.arena, qp_num);
        cq.cq.consumed.placing.release();
    }

    fn resize(&mut self, handle: u32, entries: u32) -> Result<u32> {
        self.0.context.kernel.resize_cq::<()>(handle, entries)?;
        Ok(self.0.capacity())
    }
}

impl DriverCq for Arc<SharedCq> {
    fn is_empty(&self) -> bool {
        let arena = &self.context.arena;
        self.cq.is_idle(arena) || self.cq.count(arena) == 0 && self.cq.is_mapped(arena)
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.polls.store(self.polls().wrapping_add(1), Relaxed);
        self.cq.is_idle(&self.context.arena)
            && !self.should_yield()
            && !self.deferred.any()
            && self.context.is_ready()
    }

    fn arm(&self, _handle: u32, solicited_only: bool) -> Result<()> {
        let space = self.context.space()?;
        self.cq.notify.arm(solicited_only);
        if self.deferred.any() {
            self.deferred.run(space, Occasion::Sleep);
        }
        Ok(())
    }

    fn destroy_hidden(&self) -> Result<[u32; 2]> {
        Ok([0; 2])
    }
}
