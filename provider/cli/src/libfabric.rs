//! The one setting that a middleware needs, on any device that pins memory.
//!
//! UCX replaces `sbrk` as it is loaded, and Open MPI's hook on `brk` then never runs. So libfabric
//! is not told when the heap shrinks, and goes on using its registrations of pages that are gone.

use std::{env, process::Command};

/// Turns libfabric's cache of registrations off. Nothing else reads it.
pub const NO_CACHE: (&str, &str) = ("FI_MR_CACHE_MAX_COUNT", "0");

/// A user who has set the cache's size keeps it.
pub fn cache_is_at_default() -> bool {
    env::var_os(NO_CACHE.0).is_none_or(|size| size.is_empty())
}

/// Whether this machine's Open MPI loads both UCX's hooks and libfabric into every program.
pub fn open_mpi_is_affected() -> bool {
    let libraries = Command::new("ompi_info")
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .output();
    libraries.is_ok_and(|listed| {
        let listed = String::from_utf8_lossy(&listed.stdout);
        listed.contains("libucm.so") && listed.contains("libfabric.so")
    })
}
