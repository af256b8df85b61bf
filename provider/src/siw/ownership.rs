//! The word that says whose an entry is. Every ring of `siw` has it at the same offset.

use crate::abi::siw::CONTROL;
use crate::ring::Slot;
use crate::ring::order::Ownership;

pub fn ownership<const SIZE: usize>(entry: Slot<'_, SIZE>) -> Ownership<'_> {
    Ownership(entry.word::<CONTROL>())
}
