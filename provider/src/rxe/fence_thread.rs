//! Lifts the fences that could deadlock, whatever the program does meanwhile: it may be asleep, or
//! wait on another CQ. The thread runs only while some QP has a read behind a fence.

use std::sync::Mutex;
use std::time::Duration;

use rustc_hash::FxHashMap;
use triomphe::Arc;

use super::send::SendState;
use super::wqe::SendQueue;
use crate::error::Result;
use crate::kernel::{self, Kernel};
use crate::ring::locked;

const INTERVAL: Duration = Duration::from_millis(10);

/// One for each context.
pub struct FenceThread {
    kernel: Kernel,
    /// By the QP's handle. The thread runs while there are any.
    queues: Mutex<FxHashMap<u32, (SendQueue, Arc<SendState>)>>,
}

impl FenceThread {
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            queues: Mutex::default(),
        }
    }

    #[cold]
    pub fn add(
        this: &Arc<Self>,
        handle: u32,
        queue: &SendQueue,
        state: &Arc<SendState>,
    ) -> Result<()> {
        let mut queues = locked(&this.queues);
        queues.try_reserve(1)?;
        if queues.is_empty() {
            let this = this.clone();
            kernel::spawn_thread("ferroce-fence", move || this.run())?;
        }
        queues.insert(handle, (queue.clone(), state.clone()));
        Ok(())
    }

    fn run(&self) {
        loop {
            std::thread::sleep(INTERVAL);
            let mut queues = locked(&self.queues);
            queues.retain(|&handle, (queue, state)| {
                let qp_is_destroyed = state.is_unique();
                if !qp_is_destroyed && state.fences.lift(queue) {
                    // The program may have closed the context, and a `write` could reach whatever
                    // file has its descriptor now.
                    let _ = self.kernel.ring_doorbell_by_ioctl(handle);
                }
                !qp_is_destroyed && state.fences.may_deadlock()
            });
            if queues.is_empty() {
                return;
            }
        }
    }
}
