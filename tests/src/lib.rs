//! Boots QEMU guests that have a real RDMA kernel, and runs test cases in them.

mod case;
mod direct;
mod guest;
pub mod host;
mod machine;
mod qemu;
pub mod races;

pub use anyhow::{Context, Result, bail, ensure};
pub use case::{Case, Guests, Run};
pub use direct::Direct;
pub use guest::{Guest, Job, Output, Provider};
pub use machine::{Device, Image, Machine, Release, Setup};
