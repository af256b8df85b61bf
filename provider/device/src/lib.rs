//! The direct device's process: the card and the kernel in one sequential loop.
//!
//! `server` reads the requests of open files, `uverbs` and `cm` decode them, and `card` has the
//! objects and executes what their programs leave to it. `os` has the system calls.

mod addresses;
mod card;
mod cm;
mod os;
mod server;
mod spin;
mod uverbs;

pub use addresses::Addresses;
pub use server::serve;

type Result<T> = nix::Result<T>;

/// Fails with an errno unless the condition holds.
fn require(condition: bool, errno: nix::errno::Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(errno) }
}
