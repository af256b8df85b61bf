//! Notices two threads inside calls on one thread domain, or on one single-threaded CQ.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferroce_events::{Event, Id, Stamp};
use rustc_hash::FxHashMap;

use super::{Recorder, amend, checks, record};

/// Until then, calls pay nothing for this.
static ANY_DOMAIN: AtomicBool = AtomicBool::new(false);

/// The thread that is inside each domain, and in how many calls and batches.
#[derive(Default)]
pub struct Domains(FxHashMap<Id, (Stamp, u32)>);

pub fn start_watching() {
    ANY_DOMAIN.store(checks(), Relaxed);
}

fn domain_of(recorder: &Recorder, id: Id) -> Option<Id> {
    Some(recorder.known(id)?.domain).filter(|&domain| domain != 0)
}

/// This thread begins a call, or a batch, on a queue.
pub fn enter(id: Id) {
    if ANY_DOMAIN.load(Relaxed) {
        record(|recorder| {
            let (domain, stamp) = (domain_of(recorder, id)?, recorder.stamp);
            match recorder.domains.0.entry(domain).or_insert((stamp, 0)) {
                (inside, calls) if inside.thread == stamp.thread => *calls += 1,
                &mut (other, _) => recorder.tell(&Event::Overlapped { id, other }),
            }
            Some(())
        });
    }
}

pub fn leave(id: Id) {
    if ANY_DOMAIN.load(Relaxed) {
        amend(|recorder| {
            let domain = domain_of(recorder, id)?;
            let (inside, calls) = recorder.domains.0.get_mut(&domain)?;
            *calls -= u32::from(inside.thread == recorder.stamp.thread);
            (*calls == 0).then(|| recorder.domains.0.remove(&domain))
        });
    }
}
