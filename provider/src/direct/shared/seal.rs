//! A keyed checksum, which tells what was published from garbage and from a half-done change.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A context's secret. It is kept in private memory, so only a process that may read and write
/// all of that memory anyway can make a seal.
#[derive(Clone, Copy)]
pub struct Secret(pub u64);

impl Secret {
    /// `position` ties the words to their place in a ring, so that an old entry does not pass.
    #[inline]
    pub fn seal(self, position: u64, words: impl IntoIterator<Item = u64>) -> u64 {
        let mix = |state: u64, word: u64| {
            let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
            (product as u64 ^ (product >> 64) as u64).wrapping_add(self.0)
        };
        words.into_iter().fold(mix(self.0, position), mix)
    }

    /// Stores the seal in the first word of `to`, and `words` after it.
    #[inline]
    pub fn store<const N: usize>(self, to: &[AtomicU64], position: u64, words: [u64; N]) {
        let Some((seal, rest)) = to.split_first() else {
            return;
        };
        rest.iter()
            .zip(words)
            .for_each(|(to, word)| to.store(word, Relaxed));
        seal.store(self.seal(position, words), Release);
    }

    #[inline]
    pub fn load<const N: usize>(self, from: &[AtomicU64], position: u64) -> Option<[u64; N]> {
        let (seal, rest) = from.split_first()?;
        let seal = seal.load(Acquire);
        let words = rest
            .first_chunk::<N>()?
            .each_ref()
            .map(|word| word.load(Relaxed));
        (self.seal(position, words) == seal).then_some(words)
    }
}
