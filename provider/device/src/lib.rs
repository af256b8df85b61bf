//! The direct device's process: the card and the kernel in one sequential loop.

pub mod addresses;
pub mod cm;
