//! A context's record of its memory regions, against which an SGE can be checked.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::abi::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_ON_DEMAND};
use crate::abi::verbs::Sge;
use crate::error::{Errno, Result};
use crate::kernel::{self, Region};
use crate::request::Wqe;
use crate::ring::locked;

pub struct Regions {
    by_lkey: Mutex<FxHashMap<u32, Region>>,
    /// Another process registers memory in this context too, so an unknown lkey may be valid.
    incomplete: AtomicBool,
}

/// Why the device would refuse an SGE.
#[derive(Clone, Copy)]
pub enum KeyFault {
    Unknown,
    OtherPd(Region),
    OutOfRange(Region),
    ReadOnly(Region),
}

/// The regions as the requests of one PD may use them.
#[derive(Clone, Copy)]
pub struct LocalKeys<'a> {
    regions: &'a Regions,
    pd: u32,
}

impl Regions {
    pub fn new(imported: bool) -> Self {
        Self {
            by_lkey: Mutex::default(),
            incomplete: imported.into(),
        }
    }

    pub fn insert(&self, lkey: u32, region: Region) -> Result<()> {
        let mut regions = locked(&self.by_lkey);
        regions.try_reserve(1)?;
        regions.insert(lkey, region);
        Ok(())
    }

    pub fn remove(&self, lkey: u32) -> Option<Region> {
        locked(&self.by_lkey).remove(&lkey)
    }

    /// The kernel has a region that is not recorded here.
    pub fn mark_incomplete(&self) {
        self.incomplete.store(true, Relaxed);
    }

    /// Copies the start of what `sge` names, whatever its PD.
    pub fn read(&self, sge: Sge, buffer: &mut [u8]) -> Result<()> {
        let region = locked(&self.by_lkey).get(&sge.lkey).copied();
        let keys = self.of_pd(region.ok_or(Errno::EINVAL)?.pd);
        kernel::read_own_memory(keys.check(sge, false).or(Err(Errno::EINVAL))?, buffer)
    }

    pub fn of_pd(&self, pd: u32) -> LocalKeys<'_> {
        LocalKeys { regions: self, pd }
    }
}

impl LocalKeys<'_> {
    pub fn region(self, lkey: u32) -> Option<Region> {
        locked(&self.regions.by_lkey).get(&lkey).copied()
    }

    /// Gives the address in this process of the SGE's first byte.
    pub fn check(self, sge: Sge, is_written: bool) -> std::result::Result<u64, KeyFault> {
        let region = self.region(sge.lkey).ok_or(KeyFault::Unknown)?;
        let offset = (sge.addr.checked_sub(region.iova))
            .filter(|offset| offset.saturating_add(sge.length.into()) <= region.length);
        match offset {
            _ if region.pd != self.pd => Err(KeyFault::OtherPd(region)),
            None => Err(KeyFault::OutOfRange(region)),
            _ if is_written && region.access & IBV_ACCESS_LOCAL_WRITE == 0 => {
                Err(KeyFault::ReadOnly(region))
            }
            Some(offset) => Ok(region.addr.wrapping_add(offset)),
        }
    }

    /// The first of a request's SGEs that is certain to be refused.
    pub fn first_fault(self, wqe: &Wqe) -> Option<(Sge, KeyFault)> {
        wqe.buffers().find_map(
            |sge| match self.check(sge, wqe.fills_its_buffers()).err()? {
                KeyFault::Unknown if self.regions.incomplete.load(Relaxed) => None,
                fault => Some((sge, fault)),
            },
        )
    }

    /// Whether the device is certain to reach all of a request's buffers.
    pub fn all_valid(self, wqe: &Wqe) -> bool {
        let is_pinned = |region: Region| region.access & IBV_ACCESS_ON_DEMAND == 0;
        wqe.buffers().all(|sge| {
            self.check(sge, wqe.fills_its_buffers()).is_ok()
                && self.region(sge.lkey).is_some_and(is_pinned)
        })
    }
}
