//! A keyed hash, which tells what was published from garbage, forgery and a half-done change.

use std::hash::Hasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use siphasher::sip::SipHasher13;

/// A context's secret. It is kept in private memory, so only a process that may read and write
/// all of that memory anyway can make a seal.
#[derive(Clone, Copy)]
pub struct Secret(pub [u64; 2]);

impl Secret {
    /// For the part of the arena at `offset`, so that nothing passes in another part.
    #[inline]
    pub fn within(self, offset: u64) -> Self {
        Self([self.0[0], self.0[1] ^ offset])
    }

    /// `position` ties the words to their place in a ring, so that an old entry does not pass.
    #[inline]
    pub fn seal(self, position: u64, words: impl IntoIterator<Item = u64>) -> u64 {
        let mut hash = SipHasher13::new_with_keys(self.0[0], self.0[1]);
        hash.write_u64(position);
        words.into_iter().for_each(|word| hash.write_u64(word));
        hash.finish()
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
        self.load_sealed(from, position, from.first()?.load(Acquire))
    }

    /// The same, for a caller that has loaded the seal.
    #[inline]
    pub fn load_sealed<const N: usize>(
        self,
        from: &[AtomicU64],
        position: u64,
        seal: u64,
    ) -> Option<[u64; N]> {
        let words = from
            .get(1..)?
            .first_chunk::<N>()?
            .each_ref()
            .map(|word| word.load(Relaxed));
        (self.seal(position, words) == seal).then_some(words)
    }
}
