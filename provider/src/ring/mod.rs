//! Memory shared with the kernel, the ordering of accesses to it, and the queues' locks.

mod lock;
mod memory;
#[cfg(test)]
mod models;
pub mod order;
mod owner;

pub use lock::{Lock, Sharing, locked};
pub use memory::{LocklessHeader, Mapping, OutputArray, Slot, Slots, View, from_word, to_word};

/// What `order` and `owner` are built from. The models build them again from loom's types.
mod sync {
    pub use std::hint::spin_loop;
    pub use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
    pub use std::thread::yield_now;
}

/// Moves the entries to `keep`, of the `count` that `slot` numbers, up against the newest one,
/// where the other side cannot be writing. Returns how many slots at the old end are then spare.
pub fn compact<'a, const MIN: usize>(
    count: u32,
    slot: impl Fn(u32) -> Slot<'a, MIN>,
    keep: impl Fn(Slot<'a, MIN>) -> bool,
) -> u32 {
    let mut spare = 0;
    for position in (0..count).rev() {
        if !keep(slot(position)) {
            spare += 1;
        } else if spare > 0 {
            slot(position + spare).copy_from(slot(position));
        }
    }
    spare
}
