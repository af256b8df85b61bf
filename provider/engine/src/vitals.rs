//! The page that the device writes and every program only reads.

use crate::arena::{U32, U64};

pub const GIDS: usize = 256;

#[repr(C)]
pub struct Vitals {
    /// The word of a robust futex that the device holds, and that the kernel marks at its death.
    pub life: U32,
    pub gids: [[U64; 2]; GIDS],
}

impl Vitals {
    #[inline]
    pub fn is_dead(&self) -> bool {
        self.life.get() & libc::FUTEX_OWNER_DIED != 0
    }

    #[inline]
    pub fn gid(&self, index: u8) -> [u8; 16] {
        let [low, high] = &self.gids[usize::from(index)];
        (u128::from(low.get()) | u128::from(high.get()) << 64).to_le_bytes()
    }

    pub fn set_gid(&self, index: u8, gid: [u8; 16]) {
        let ([low, high], gid) = (&self.gids[usize::from(index)], u128::from_le_bytes(gid));
        low.set(gid as u64);
        high.set((gid >> 64) as u64);
    }
}
