//! What the machine has: interfaces, RDMA devices, kernel modules, files and processes.

pub mod device;
pub mod distribution;
pub mod driver;
mod files;
pub mod gid;
pub mod holders;
pub mod interface;
pub mod module;
mod netlink;
mod nldev;
mod process;
pub mod rtnetlink;

pub use files::*;
pub use process::*;
