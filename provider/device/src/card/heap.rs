//! Allocates records and rings in a context's arena.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use ferroce_engine::arena::{self, SEGMENTS, Shape, Shared};
use ferroce_engine::key::TABLE_END;
use ferroce_engine::{Arena, Record};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use rustc_hash::FxHashMap;

use crate::{Result, os};

const SMALLEST: u64 = 128;
/// A free block of this size or more gives its pages back. It is whole pages on every machine.
const PAGES: u64 = 64 << 10;

pub struct Heap {
    pub arena: triomphe::Arc<Arena>,
    pub file: OwnedFd,
    /// Where each segment's memory starts that was never used.
    tops: [Cell<u64>; SEGMENTS],
    /// By size, which is a power of two.
    free: RefCell<FxHashMap<u64, Vec<u64>>>,
    /// Freed, but perhaps still written by a turn that was revoked.
    retired: RefCell<Vec<Range<u64>>>,
}

/// Zeroed memory, which is freed when this is dropped.
pub struct Block {
    heap: Rc<Heap>,
    range: Range<u64>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.heap.retired.borrow_mut().push(self.range.clone());
    }
}

/// A block that holds a `T`.
pub struct Owned<T> {
    record: Record<T>,
    block: Block,
}

impl<T> Owned<T> {
    pub fn offset(&self) -> u64 {
        self.block.range.start
    }
}

impl<T: Shared> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.record
    }
}

/// A block that holds a ring. The device goes by this, not by the shape that clients can write.
pub struct RingBlock {
    block: Block,
    pub entries: u32,
    stride: u32,
}

impl RingBlock {
    pub fn describe(&self, shape: &Shape) {
        shape.offset.set(self.block.range.start);
        shape.mask.set(self.entries - 1);
        shape.stride.set(self.stride);
    }

    pub fn shape(&self) -> Shape {
        let shape = Shape::default();
        self.describe(&shape);
        shape
    }
}

impl Heap {
    pub fn new() -> Result<Self> {
        let file = os::shared_file(c"ferroce-context", arena::FIRST_SEGMENT)?;
        Ok(Self {
            arena: Arena::new(file.as_fd()).map_err(os::errno)?.into(),
            file,
            tops: std::array::from_fn(|number| arena::segment(number).start.max(TABLE_END).into()),
            free: RefCell::default(),
            retired: RefCell::default(),
        })
    }

    /// From the first segment with room. So a huge queue that its program could not map leaves the
    /// later, small ones where the program can.
    fn fresh(&self, size: u64) -> Result<u64> {
        for (number, top) in self.tops.iter().enumerate() {
            let (start, end) = (
                top.get().next_multiple_of(size.min(PAGES)),
                arena::segment(number).end,
            );
            if start + size > end {
                continue;
            }
            if number >= self.arena.segments() {
                nix::unistd::ftruncate(&self.file, end as i64).map_err(|_| Errno::ENOMEM)?;
                (self.arena.extend(self.file.as_fd(), number + 1)).map_err(|_| Errno::ENOMEM)?;
            }
            top.set(start + size);
            return Ok(start);
        }
        Err(Errno::ENOMEM)
    }

    fn block(self: &Rc<Self>, length: u64) -> Result<Block> {
        let size = length.next_power_of_two().max(SMALLEST);
        let reused = self.free.borrow_mut().get_mut(&size).and_then(Vec::pop);
        if let Some(start) = reused.filter(|_| size < PAGES) {
            let words = self
                .arena
                .words(start, size as usize / 8)
                .unwrap_or_default();
            words.iter().for_each(|word| word.set(0));
        }
        let start = reused.map_or_else(|| self.fresh(size), Ok)?;
        Ok(Block {
            heap: self.clone(),
            range: start..start + size,
        })
    }

    pub fn record<T: Shared>(self: &Rc<Self>) -> Result<Owned<T>> {
        let block = self.block(size_of::<T>() as u64)?;
        let record = Record::new(&self.arena, block.range.start).ok_or(Errno::ENOMEM)?;
        Ok(Owned { record, block })
    }

    /// A ring of at least `entries`, each a `T` and `data` bytes.
    pub fn ring<T>(self: &Rc<Self>, entries: u32, data: u32) -> Result<RingBlock> {
        let entries = entries.next_power_of_two();
        let stride = (size_of::<T>() as u32 + data).next_multiple_of(32);
        let stride = if stride > 32 {
            stride.next_multiple_of(64)
        } else {
            stride
        };
        let block = self.block(u64::from(entries) * u64::from(stride))?;
        Ok(RingBlock {
            block,
            entries,
            stride,
        })
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.borrow().is_empty()
    }

    /// Called when no turn can know of the retired blocks.
    pub fn reuse_retired(&self) {
        for range in self.retired.take() {
            let size = range.end - range.start;
            if size >= PAGES {
                self.discard(range.clone());
            }
            self.free
                .borrow_mut()
                .entry(size)
                .or_default()
                .push(range.start);
        }
    }

    fn discard(&self, range: Range<u64>) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(
            &self.file,
            flags,
            range.start as i64,
            (range.end - range.start) as i64,
        );
    }

    /// Gives back the memory of a closed context, which peers may go on mapping for a while.
    pub fn discard_all(&self) {
        self.discard(arena::KEYS..arena::segment(self.arena.segments() - 1).end);
    }
}
