//! What the command and the preload agree on.
//!
//! The command lays out a folder with the preload, [`COMMAND`], and the `sys` and `dev` trees that
//! stand in for the kernel's. The preload finds the rest beside the name that it was loaded by.

/// The link to the `ferroce` command.
pub const COMMAND: &str = "ferroce";
/// Runs the device on the listening socket that is its standard input.
pub const SUBCOMMAND: &core::ffi::CStr = c"direct-device";
/// Programs meet on one device if they have the same value here, or none.
pub const TOKEN_VARIABLE: &core::ffi::CStr = c"FERROCE_DIRECT_JOB";
/// Names a file that takes the device's own messages.
pub const LOG_VARIABLE: &core::ffi::CStr = c"FERROCE_DIRECT_LOG";
/// The major and minor numbers of `uverbs0`.
pub const VERBS_NUMBER: (u32, u32) = (231, 192);
/// The same for `rdma_cm`.
pub const CM_NUMBER: (u32, u32) = (10, 121);
