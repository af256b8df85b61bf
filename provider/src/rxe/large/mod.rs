//! CQs larger than the kernel's, which hold 32,767 entries.
//!
//! A large CQ is one or more of the kernel's, its *shards*, and a backlog in our own memory. Each
//! work queue completes on one shard, so its completions keep their order. No shard overflows,
//! whether or not the program polls or even runs:
//!
//! - A shard's work queues have at most `BUDGET` slots between them.
//! - Once in each lap of its ring a work queue calls `make_room`, after which no shard holds more
//!   than `HIGH_WATER`. Until its next call it can complete what it holds, and one lap more.
//!
//! A shard is *overloaded* if one queue is deeper than the budget, or if its QPs were created before
//! the CQ was resized. While there is such a shard, a thread makes room as well. No thread can keep
//! up with the flush of a deep queue, so a QP's own queue is throttled too.

mod link;
mod throttle;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use triomphe::Arc;

pub use self::link::{Pacer, ShardLink};
use self::throttle::Throttle;
use super::cqe::CqRing;
use super::queue::Queue;
use super::shards::BUDGET;
use super::shared_cq::SharedCq;
use crate::error::Result;
use crate::kernel;
use crate::ring::locked;

/// To fill a shard in this time would take fourteen million completions a second.
const DRAIN_INTERVAL: Duration = Duration::from_millis(2);
const LONGEST_FLUSH: Duration = Duration::from_secs(1);

/// The large CQs of one context.
#[derive(Default)]
pub struct LargeCqs {
    /// Spares programs that have none the lock.
    any: AtomicBool,
    /// Locked before any throttle, and that before any CQ's shards.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cqs: Vec<Arc<SharedCq>>,
    throttles: Vec<Arc<Throttle>>,
    has_thread: bool,
}

impl State {
    fn is_overloaded(&self) -> bool {
        (self.cqs.iter()).any(|cq| locked(&cq.shards).is_overloaded())
    }
}

impl LargeCqs {
    pub fn make_room(&self) {
        if self.any.load(Relaxed) {
            let state = locked(&self.state);
            for cq in &state.cqs {
                locked(&cq.shards).make_room(&cq.reader);
            }
            state.throttles.iter().for_each(|throttle| throttle.renew());
        }
    }

    /// A flush fills a shard much faster than traffic does, so the thread that asked for it helps.
    pub fn make_room_until(&self, is_flushed: impl Fn() -> bool) {
        if !self.any.load(Relaxed) || !locked(&self.state).has_thread {
            return;
        }
        let start = Instant::now();
        while !is_flushed() && start.elapsed() < LONGEST_FLUSH {
            self.make_room();
            std::thread::yield_now();
        }
        self.make_room();
    }

    /// Makes a CQ large, or larger. `ring` is the kernel's largest.
    pub fn add(this: &Arc<Self>, cq: &Arc<SharedCq>, ring: &CqRing, capacity: u32) -> Result<()> {
        let mut state = locked(&this.state);
        let mut shards = locked(&cq.shards);
        if !shards.is_large() {
            state.cqs.try_reserve(1)?;
            state.cqs.push(cq.clone());
            this.any.store(true, Relaxed);
        }
        shards.make_large(ring, capacity);
        drop((shards, state));
        Self::start_thread_if_overloaded(this)
    }

    pub fn remove(&self, cq: &Arc<SharedCq>) {
        if self.any.load(Relaxed) {
            let mut state = locked(&self.state);
            state.cqs.retain(|other| !Arc::ptr_eq(other, cq));
            self.any.store(!state.cqs.is_empty(), Relaxed);
        }
    }

    /// None if the queue needs no throttle.
    pub fn throttle<const FIXED: usize>(
        &self,
        link: &ShardLink,
        queue: &Queue<FIXED>,
        qp_handle: u32,
    ) -> Result<Option<Arc<Throttle>>> {
        if u64::from(queue.capacity()) <= BUDGET || !locked(&link.cq.shards).is_large() {
            return Ok(None);
        }
        let ring = Queue::new(queue.mapping().clone())?;
        let throttle = Arc::try_new(Throttle::new(ring, link.cq.clone(), qp_handle)?)?;
        let throttles = &mut locked(&self.state).throttles;
        throttles.try_reserve(1)?;
        throttles.push(throttle.clone());
        Ok(Some(throttle))
    }

    pub fn remove_throttle(&self, throttle: &Arc<Throttle>) {
        (locked(&self.state).throttles).retain(|other| !Arc::ptr_eq(other, throttle));
    }

    pub fn with_throttles_paused<R>(&self, work: impl FnOnce() -> R) -> R {
        let _state = locked(&self.state);
        work()
    }

    pub fn start_thread_if_overloaded(this: &Arc<Self>) -> Result<()> {
        if !this.any.load(Relaxed) {
            return Ok(());
        }
        let mut state = locked(&this.state);
        if !state.has_thread && state.is_overloaded() {
            let this = this.clone();
            kernel::spawn_thread("ferroce-cq", move || this.drain_while_overloaded())?;
            state.has_thread = true;
        }
        Ok(())
    }

    fn drain_while_overloaded(&self) {
        loop {
            self.make_room();
            std::thread::sleep(DRAIN_INTERVAL);
            let mut state = locked(&self.state);
            state.has_thread = state.is_overloaded();
            if !state.has_thread {
                return;
            }
        }
    }
}
