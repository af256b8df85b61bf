//! The direct device's shared memory, and the engine that executes requests in it.
//!
//! Each context has an [`Arena`], which its program, the device's process and its peers map. A
//! request is executed by whoever gets there first, in a *turn*: see [`execute`]. Any of them may
//! be stopped or killed at any instruction, or may have written garbage. So nothing here waits for
//! a peer or panics, and every offset and index is checked. `docs/direct-protocol.md` has the argument.

pub mod arena;
pub mod atomics;
pub mod cq;
pub mod execute;
pub mod key;
pub mod methods;
#[cfg(test)]
mod models;
pub mod plan;
pub mod qp;
mod records;
pub mod requester;
pub mod responder;
pub mod sync;
pub mod turn_slot;
pub mod vitals;

pub use arena::{Arena, Record};

/// What `sync` is built from. The models build it again from loom's types.
mod atomic {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
}
