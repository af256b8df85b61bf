//! Deregistering through a context that imported the device. The region's key is in the arena of
//! the context that opened it, which may belong to another process.

use super::arena::PeerArena;
use super::home::pid_namespace;
use super::registry;
use super::shared::front::{Front, LOOK_AT_KEYS};
use super::shared::seal::Secret;
use super::wait;
use crate::error::{Errno, Result};
use crate::kernel::Kernel;

/// Takes a region off the direct path for good. After EBUSY it must not be deregistered.
pub fn withdraw_region(kernel: Kernel, key: u32) -> Result<()> {
    withdraw(kernel, key).map_err(|error| {
        error!(
            EBUSY,
            "the MR is on its owner's direct path: {}; deregister it there",
            error.cause()
        )
    })
}

fn withdraw(kernel: Kernel, key: u32) -> Result<()> {
    let Some(opener) = registry::opener(&kernel)? else {
        return Ok(());
    };
    require!(
        opener.namespace == pid_namespace()?,
        EXDEV,
        "the owner is in another pid namespace"
    );
    let front = match PeerArena::open(opener.process, opener.descriptor) {
        // It has died, and no copy reaches it.
        Err(error) if error.errno == Errno::ENOENT => return Ok(()),
        arena => Front(arena?.map(Front::PLACE)?),
    };
    // Whether a key is in use is not sealed.
    let keys = front.keys(Secret([0; 2]));
    keys.turn_away(key);
    // With no helper thread there is no QP, and so no copy under way.
    let settled = || !keys.has(key) || !front.has_helper();
    if !settled() {
        front.ring(LOOK_AT_KEYS);
    }
    require!(
        wait::until(wait::LONG, settled),
        ETIMEDOUT,
        "the owner is stopped"
    );
    Ok(())
}
