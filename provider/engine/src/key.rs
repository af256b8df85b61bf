//! The keys of a context's regions and windows.

use ferroce_abi::sys::IBV_ACCESS_LOCAL_WRITE;

use crate::arena::{Arena, KEYS, U32, U64};
use crate::sync::Published;

/// A key is an index below this, and a low byte that tells its uses apart.
pub const COUNT: u32 = 1 << 19;
/// Where the table ends, and the device allocates records and rings.
pub const TABLE_END: u64 = KEYS + COUNT as u64 * size_of::<Key>() as u64;

/// A window's key, which is no local key.
pub const WINDOW: u32 = 1;
/// The memory is mapped shared, so it is the same in a child.
pub const SHARED: u32 = 2;
/// The device has mapped it too, and copies with no system call.
pub const MAPPED: u32 = 4;
/// None of it is mapped shared.
pub const PRIVATE: u32 = 8;

pub const MANY_CQS: u32 = u32::MAX;

/// The device changes one only after it has cleared `key` and revoked every turn.
#[repr(C, align(64))]
pub struct Key {
    /// Zero while the entry is not valid.
    pub key: Published,
    pub pd: U32,
    pub access: U32,
    pub flags: U32,
    /// The address space that registered the region.
    pub space: U32,
    /// The region's own key, which differs for a window.
    pub region: U32,
    /// The QP to which a type 2 window is bound, or zero.
    pub qp_num: U32,
    /// Where messages for this region may wait: zero, one more than a CQ's handle, or [`MANY_CQS`].
    pub message_cq: Published,
    pub iova: U64,
    pub length: U64,
    pub address: U64,
}

/// Bytes that a key covers, by their address in the registrar's process.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub key: &'a Key,
    pub address: u64,
    pub length: u32,
}

impl Arena {
    #[inline]
    pub fn key_entry(&self, key: u32) -> Option<&Key> {
        let index = Some(key >> 8).filter(|&index| index < COUNT)?;
        self.get(KEYS + u64::from(index) * size_of::<Key>() as u64)
    }

    /// None unless the key is valid in `pd`, has all of `rights`, and covers the range.
    #[inline]
    pub fn translate(
        &self,
        key: u32,
        pd: u32,
        rights: u32,
        iova: u64,
        length: u32,
    ) -> Option<Span<'_>> {
        let entry = self.key_entry(key)?;
        let valid = key != 0 && entry.key.get() == key;
        let offset = iova.checked_sub(entry.iova.get())?;
        let allowed = valid
            && entry.pd.get() == pd
            && entry.access.get() & rights == rights
            && offset.checked_add(length.into())? <= entry.length.get();
        allowed.then(|| Span {
            key: entry,
            address: entry.address.get().wrapping_add(offset),
            length,
        })
    }

    /// The same for at most `wanted` bytes of an SGE, which is given as its two words. As on a card,
    /// the part of a receive that no message reaches may lie outside its region.
    #[inline]
    pub fn translate_sge(
        &self,
        [iova, rest]: &[U64; 2],
        pd: u32,
        writing: bool,
        wanted: u32,
    ) -> Option<Span<'_>> {
        let rights = if writing { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let (key, length) = ((rest.get() >> 32) as u32, wanted.min(rest.get() as u32));
        self.translate(key, pd, rights, iova.get(), length)
            .filter(|span| span.key.flags.get() & WINDOW == 0)
    }
}

impl Key {
    /// Notes that a message for this region is about to wait in a CQE.
    #[inline]
    pub fn note_message_in(&self, cq_handle: u32) {
        let (known, mark) = (self.message_cq.get(), cq_handle.wrapping_add(1));
        if known != mark && known != MANY_CQS && !self.message_cq.replace(0, mark) {
            self.message_cq.set(MANY_CQS);
        }
    }
}
