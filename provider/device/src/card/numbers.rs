//! Numbers from a range, handed out in rotation so that a stale one stays wrong for long.

use std::ops::Range;

use nix::errno::Errno;
use rustc_hash::FxHashSet;

use crate::{Result, require};

pub struct Numbers {
    range: Range<u32>,
    next: u32,
    taken: FxHashSet<u32>,
}

impl Numbers {
    pub fn new(range: Range<u32>) -> Self {
        Self {
            next: range.start,
            range,
            taken: FxHashSet::default(),
        }
    }

    pub fn take(&mut self) -> Result<u32> {
        require(self.taken.len() < self.range.len(), Errno::ENOMEM)?;
        loop {
            let number = self.next;
            self.next = if number + 1 == self.range.end {
                self.range.start
            } else {
                number + 1
            };
            if self.taken.insert(number) {
                return Ok(number);
            }
        }
    }

    pub fn give_back(&mut self, number: u32) {
        self.taken.remove(&number);
    }
}
