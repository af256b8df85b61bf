//! The pieces of memory that a turn copies between.

use std::ops::Range;

use crate::arena::{U32, U64};
use crate::key::Span;

const PIECES: usize = 256;
/// In place of a region's key: the piece is in an arena, at its address in this process.
pub const NO_REGION: u32 = 0;

#[repr(C)]
pub struct Pieces {
    /// Each is a `struct iovec`, which the kernel reads from here. So the device can spoil the copy
    /// of a thread that was stopped just before its system call. The first is kept for the guard.
    pub iovecs: [[U64; 2]; PIECES],
    pub regions: [U32; PIECES],
}

impl Pieces {
    /// Makes a copy that has yet to start fail with EINVAL.
    pub fn spoil(&self) {
        self.iovecs[0][1].set(u64::MAX);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub address: u64,
    pub length: u32,
    pub region: u32,
}

impl From<Span<'_>> for Piece {
    #[inline]
    fn from(span: Span<'_>) -> Self {
        Self {
            address: span.address,
            length: span.length,
            region: span.key.region.get(),
        }
    }
}

impl Piece {
    /// The part of this piece, which starts at byte `start` of its message, that lies in `wanted`.
    #[inline]
    pub fn within(self, start: u64, wanted: &Range<u32>) -> Option<Self> {
        let from = start.max(wanted.start.into());
        let to = (start + u64::from(self.length)).min(wanted.end.into());
        (from < to).then(|| Self {
            address: self.address.wrapping_add(from - start),
            length: (to - from) as u32,
            region: self.region,
        })
    }
}

/// One end of a copy, as it is being planned. The newest piece stays here until `close`, so that a
/// copy of the list is a point to go back to.
#[derive(Clone, Copy)]
pub struct List<'a> {
    pieces: &'a Pieces,
    count: usize,
    newest: Option<Piece>,
}

impl<'a> List<'a> {
    #[inline]
    pub fn new(pieces: &'a Pieces) -> Self {
        Self {
            pieces,
            count: 1,
            newest: None,
        }
    }

    /// Whether any one request still fits.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.count + crate::qp::MAX_SGE as usize + 3 <= PIECES
    }

    #[inline]
    pub fn close(&mut self) {
        let (pieces, index) = (self.pieces, self.count);
        if let (Some(piece), Some([base, length]), Some(region)) = (
            self.newest.take(),
            pieces.iovecs.get(index),
            pieces.regions.get(index),
        ) {
            base.set(piece.address);
            length.set(piece.length.into());
            region.set(piece.region);
            self.count += 1;
        }
    }

    #[inline]
    pub fn push(&mut self, piece: Piece) {
        self.close();
        self.newest = Some(piece);
    }

    /// The kernel looks up the pages of each remote piece, which costs more than a short copy.
    #[inline]
    pub fn push_or_join(&mut self, piece: Piece) {
        match &mut self.newest {
            Some(newest)
                if newest.region == piece.region
                    && newest.address.wrapping_add(newest.length.into()) == piece.address =>
            {
                newest.length = newest.length.saturating_add(piece.length);
            }
            _ => self.push(piece),
        }
    }

    /// Has the last `length` bytes copied on their own, after the rest.
    #[inline]
    pub fn split_off(&mut self, length: u32) {
        if let Some(newest) = self.newest.as_mut().filter(|it| it.length > length) {
            newest.length -= length;
            let (address, region) = (
                newest.address.wrapping_add(newest.length.into()),
                newest.region,
            );
            self.push(Piece {
                address,
                length,
                region,
            });
        }
    }

    /// The closed list, with the guard's place first.
    #[inline]
    pub fn iovecs(&self) -> &'a [[U64; 2]] {
        self.pieces.iovecs.get(..self.count).unwrap_or_default()
    }

    /// The closed list.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + 'a {
        let all = self.iovecs().iter().zip(&self.pieces.regions).skip(1);
        all.map(|([base, length], region)| Piece {
            address: base.get(),
            length: length.get() as u32,
            region: region.get(),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToResponder,
    FromResponder,
}

/// A copy between two lists of `length` bytes each.
pub struct Plan<'a> {
    pub direction: Direction,
    pub local: List<'a>,
    pub remote: List<'a>,
    pub length: u32,
}
