//! A context's memory regions, by key. One that finds no room here is served by the kernel.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::seal::Secret;
use super::{front, pack, unpack};
use crate::abi::sys::{IBV_ACCESS_ON_DEMAND, IBV_ACCESS_ZERO_BASED};
use crate::abi::verbs::Sge;
use crate::direct::os::Span;
use crate::kernel::Region;
use crate::ring::Slots;

pub const ENTRIES: u32 = 4096;
/// A word for the key, which is zero in a free entry, then a seal and four sealed words.
pub const ENTRY: usize = 48;
const PROBES: u32 = 8;
/// Added to the key's word once the region takes no new requests.
const LEAVING: u64 = 1 << 32;

pub struct Keys {
    slots: Slots<{ front::HEAD }, ENTRY>,
    secret: Secret,
}

/// The entry that was last checked. While its seal stays the same it need not be checked again.
#[derive(Default)]
pub struct Known(Option<(u32, u64, [u64; 4])>);

impl Keys {
    pub fn new(slots: Slots<{ front::HEAD }, ENTRY>, secret: Secret) -> Self {
        Self { slots, secret }
    }

    /// The first entry in which `key` may be whose key word is `wanted`. rxe numbers its regions
    /// in turn, in the upper 24 bits of their keys.
    #[inline]
    fn find(&self, key: u32, wanted: impl Fn(u64) -> bool) -> Option<(&AtomicU64, &[AtomicU64])> {
        (0..PROBES)
            .map(|probe| self.slots.slot((key >> 8) + probe))
            .map(|entry| (entry.word::<0>(), entry.words::<8>()))
            .find(|(word, _)| wanted(word.load(SeqCst)))
    }

    /// For the owner, one thread at a time. An rxe region's two keys are equal.
    pub fn add(&self, key: u32, region: &Region) {
        let ordinary = region.access & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_ZERO_BASED) == 0;
        if let (true, Some((word, rest))) = (ordinary, self.find(key, |word| word == 0)) {
            let Region {
                pd,
                addr,
                length,
                iova,
                access,
            } = *region;
            self.secret
                .store(rest, key.into(), [pack(pd, access), iova, length, addr]);
            word.store(key.into(), SeqCst);
        }
    }

    pub fn has(&self, key: u32) -> bool {
        self.find(key, |word| word as u32 == key).is_some()
    }

    /// From now on the region takes no new requests. For the owner or an importer.
    pub fn turn_away(&self, key: u32) {
        let (taken, leaving) = (u64::from(key), LEAVING | u64::from(key));
        if let Some((word, _)) = self.find(key, |word| word == taken) {
            let _ = word.compare_exchange(taken, leaving, SeqCst, SeqCst);
        }
    }

    /// The keys that have been turned away, and not yet removed.
    pub fn leaving(&self) -> impl Iterator<Item = u32> {
        (0..ENTRIES)
            .map(|index| self.slots.slot(index).word::<0>().load(SeqCst))
            .filter_map(|word| (word >> 32 == LEAVING >> 32).then_some(word as u32))
    }

    /// Turns new requests away, runs `settle`, and forgets the region. For the owner.
    pub fn remove(&self, key: u32, settle: impl FnOnce()) {
        self.turn_away(key);
        // Also if the entry is not found: it may have been there until garbage replaced it.
        settle();
        if let Some((word, rest)) = self.find(key, |word| word as u32 == key) {
            rest.iter().for_each(|word| word.store(0, Relaxed));
            word.store(0, SeqCst);
        }
    }

    /// The memory that a new request names, if the kernel would allow it.
    #[inline]
    pub fn resolve(&self, known: &mut Known, pd: u32, rights: u32, range: Sge) -> Option<Span> {
        self.check(known, pd, rights, range, 0)
    }

    /// The same for a message that was accepted earlier, and has yet to be put in its place.
    #[inline]
    pub fn resolve_accepted(
        &self,
        known: &mut Known,
        pd: u32,
        rights: u32,
        range: Sge,
    ) -> Option<Span> {
        self.check(known, pd, rights, range, LEAVING)
    }

    #[inline]
    fn check(
        &self,
        known: &mut Known,
        pd: u32,
        rights: u32,
        range: Sge,
        ignored: u64,
    ) -> Option<Span> {
        let (_, rest) = self.find(range.lkey, |word| word & !ignored == range.lkey.into())?;
        let seal = rest.first()?.load(Acquire);
        let [terms, iova, size, addr] = match known.0 {
            Some((key, known_seal, words)) if (key, known_seal) == (range.lkey, seal) => words,
            _ => {
                let words = self.secret.load_sealed(rest, range.lkey.into(), seal)?;
                known.0 = Some((range.lkey, seal, words));
                words
            }
        };
        let ((region_pd, access), length) = (unpack(terms), u64::from(range.length));
        let offset = range.addr.checked_sub(iova)?;
        let allowed =
            region_pd == pd && access & rights == rights && offset.checked_add(length)? <= size;
        allowed.then(|| Span {
            start: addr.wrapping_add(offset),
            length,
        })
    }
}
