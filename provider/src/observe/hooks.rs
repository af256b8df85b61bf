//! Takes the reports of the library that `ferroce check` preloads.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferroce_events::hooks::{ATTACH, Call, Observer};
use ferroce_events::{Event, MemoryChange};

use super::{amend, checks, record, tell};

const GRANULE: u64 = 1 << 14;
/// Lets `malloc` and `free` pass with no lock, where memory was never registered.
static MAY_BE_REGISTERED: [AtomicBool; 1 << 16] = [const { AtomicBool::new(false) }; _];

fn marks(range: &Range<u64>) -> impl Iterator<Item = &'static AtomicBool> {
    let granules = range.start / GRANULE..range.end.div_ceil(GRANULE);
    let count = MAY_BE_REGISTERED.len();
    (granules.take(count)).map(move |granule| &MAY_BE_REGISTERED[granule as usize % count])
}

pub fn report_changes_to(range: &Range<u64>) {
    marks(range).for_each(|mark| mark.store(true, Relaxed));
}

/// Called at each open, so that libraries that were loaded since the last are covered too.
#[allow(unsafe_code)]
pub fn attach() {
    if checks() {
        // SAFETY: a C string, and the signature that the symbol is declared with.
        let attach: Option<extern "C" fn(Observer)> =
            unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, ATTACH.as_ptr())) };
        attach.inspect(|attach| attach(observe));
    }
}

extern "C" fn observe(call: &Call) {
    let (change, start, length) = match *call {
        Call::Freeing(start, length) => (Some(MemoryChange::Freed), start, length),
        Call::Allocated(start, length) => (Some(MemoryChange::Allocated), start, length),
        Call::Unmapping(start, length) => (Some(MemoryChange::Unmapped), start, length),
        Call::Protecting(start, length) => (None, start, length),
        Call::Sleeping { channel } => return tell(Event::Sleeping { channel }),
        Call::Woken { cq } => return tell(Event::Woken { cq }),
        Call::Connected(qp, own, peer) => {
            let (own, peer) = (own.into(), peer.into());
            return tell(Event::Connected { qp, own, peer });
        }
    };
    let range = start..start.saturating_add(length);
    if range.is_empty() || !marks(&range).any(|mark| mark.load(Relaxed)) {
        return;
    }
    let Some(change) = change else {
        amend(|recorder| recorder.buffers.stop_reading(range));
        return;
    };
    if amend(|recorder| recorder.buffers.note(change, range.clone())) == Some(true) {
        record(|recorder| recorder.tell(&Event::Memory { change, range }));
    }
}
