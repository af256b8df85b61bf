//! The way into the direct device: `ferroce run` preloads this library, which answers for
//! `/dev/infiniband` and the RDMA folders of `/sys`.
//!
//! It runs in every process of a job, on any thread, in signal handlers and after `fork`. So it
//! has no lock, heap, thread or signal handler, and keeps no descriptor.

mod call;
mod cm;
mod errno;
mod event_reader;
mod file;
mod hooks;
mod launch;
mod next;
#[cfg(panic = "abort")]
#[path = "../../src/no_unwinding.rs"]
mod no_unwinding;
mod open;
mod path;
mod scratch;
mod settings;
mod space;
mod stack_path;
mod valgrind;
mod verbs;

#[used]
#[allow(unsafe_code)]
// SAFETY: the loader calls each pointer in this section as a C function.
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = prepare;

/// Does now whatever takes the loader's lock. A hook that is called sooner does its own part.
extern "C" fn prepare() {
    settings::get();
    hooks::find_originals();
    call::SINGLE_THREADED.address();
}
