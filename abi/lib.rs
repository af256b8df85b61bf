//! What others define: libibverbs, the uverbs interface, and the rxe and siw rings.

pub mod cm;
pub mod libibverbs;
pub mod names;
mod plain;
pub mod rxe;
pub mod siw;
pub mod transitions;
pub mod verbs;

pub use plain::Plain;

/// The build host's public headers, as bindgen reads them.
#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    use libc::{pthread_cond_t, pthread_mutex_t, timespec};
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
