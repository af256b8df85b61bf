//! An open direct device: its shared memory, and that of the peers which it reaches.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use ferroce_engine::arena::{Page, Shared};
use ferroce_engine::methods::{Created, VITALS};
use ferroce_engine::vitals::Vitals;
use ferroce_engine::{Arena, Record};
use rustc_hash::FxHashMap;
use triomphe::Arc;

use super::process::SpaceId;
use crate::error::{Error, Result};
use crate::kernel::{self, Kernel};
use crate::ring::locked;

pub struct DirectContext {
    pub kernel: Kernel,
    pub vitals: Page<Vitals>,
    pub arena: Arc<Arena>,
    /// The device's number for the context.
    pub id: u32,
    serial: u64,
    space: SpaceId,
    /// By serial. Routes share these, so that mappings grow with peers and not with QPs.
    peers: Mutex<FxHashMap<u64, Arc<Arena>>>,
}

/// Keeps no descriptor, since programs close those that they do not know.
fn map<T>(
    kernel: Kernel,
    serial: u64,
    map: impl FnOnce(BorrowedFd<'_>, usize) -> io::Result<T>,
) -> Result<T> {
    let (file, segments) = kernel.open_arena(serial)?;
    let mapped = map(file.as_fd(), segments);
    kernel::close(file);
    mapped.map_err(|cause| {
        error!(
            ENOMEM,
            "cannot map the direct device's queues ({cause}); see `ulimit -v`"
        )
    })
}

/// For a record or a ring in a segment that could not be mapped.
pub fn unmapped() -> Error {
    error!(
        ENOMEM,
        "cannot map the direct device's queues; see `ulimit -v`"
    )
}

fn map_arena(kernel: Kernel, serial: u64) -> Result<Arc<Arena>> {
    let arena = map(kernel, serial, |file, segments| {
        let arena = Arena::new(file)?;
        arena.extend(file, segments).map(|()| arena)
    })?;
    Ok(Arc::try_new(arena)?)
}

impl DirectContext {
    pub fn open(kernel: Kernel) -> Result<Self> {
        let (identity, space) = (kernel.identify()?, SpaceId::new()?);
        space.word().set(identity.space);
        Ok(Self {
            kernel,
            vitals: map(kernel, VITALS, |file, _| Page::new(file, false))?,
            arena: map_arena(kernel, identity.arena)?,
            id: identity.context,
            serial: identity.arena,
            space,
            peers: Mutex::default(),
        })
    }

    /// False if [`Self::space`] has something to do or to report.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.space.word().get() != 0 && !self.vitals.is_dead()
    }

    /// The device's number for this address space. A forked child introduces itself here, so that
    /// shared regions serve it after its parent has gone.
    #[inline]
    pub fn space(&self) -> Result<u32> {
        if !self.is_ready() {
            self.identify()?;
        }
        Ok(self.space.word().get())
    }

    #[cold]
    fn identify(&self) -> Result<()> {
        require!(
            !self.vitals.is_dead(),
            EIO,
            "the direct device's process has died; close the device and open it again"
        );
        self.space.word().set(self.kernel.identify()?.space);
        Ok(())
    }

    /// Maps the segments that the device has added to this context's arena.
    pub fn extend(&self) -> Result<()> {
        map(self.kernel, self.serial, |file, segments| {
            self.arena.extend(file, segments)
        })
    }

    /// The arena with this serial, of which at least `segments` are mapped.
    pub fn arena_of(&self, serial: u64, segments: u64) -> Result<Arc<Arena>> {
        let arena = if serial == self.serial {
            self.arena.clone()
        } else {
            self.peer(serial)?
        };
        if (arena.segments() as u64) < segments {
            map(self.kernel, serial, |file, segments| {
                arena.extend(file, segments)
            })?;
        }
        Ok(arena)
    }

    fn peer(&self, serial: u64) -> Result<Arc<Arena>> {
        let mut peers = locked(&self.peers);
        if let Some(arena) = peers.get(&serial) {
            return Ok(arena.clone());
        }
        peers.retain(|_, arena| !arena.is_unique());
        peers.try_reserve(1)?;
        let arena = map_arena(self.kernel, serial)?;
        peers.insert(serial, arena.clone());
        Ok(arena)
    }

    pub fn own_arena(&self, segments: u64) -> Result<Arc<Arena>> {
        self.arena_of(self.serial, segments)
    }

    /// The record of an object that the device has just created.
    pub fn record<T: Shared>(&self, created: Created) -> Result<Record<T>> {
        // A segment that cannot be mapped fails only the objects that lie in it.
        let _ = self.own_arena(created.segments);
        Record::new(&self.arena, created.record).ok_or_else(unmapped)
    }
}
