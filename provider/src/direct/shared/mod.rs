//! The shared format: what a context publishes, and the steps by which either side changes it.
//!
//! Another process may write anything here at any time. So whatever leads to an address is sealed,
//! every index is taken modulo its ring, and zeros mean "closed".

pub mod board;
pub mod front;
pub mod gate;
pub mod held;
pub mod keys;
pub mod record;
pub mod seal;

#[cfg(test)]
mod tests;

#[inline(always)]
fn pack(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
fn unpack(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
