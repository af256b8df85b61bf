//! The file that holds all that a context shares. It has no name, so it goes with its last user.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::sync::{Arc, Mutex};

use memmap2::MmapOptions;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

use super::os::Process;
use crate::error::{Errno, Error, Result};
use crate::ring::{Mapping, Slots, locked};

/// The number is the shared format's. Any change to `shared/` or to how it is used takes a new one.
const NAME: &str = "ferroce-direct-2";
/// Every part starts at a multiple of this, which is a multiple of every page size.
pub const ALIGNMENT: u64 = 1 << 16;

/// Where a header and the slots after it lie in an arena.
#[derive(Clone, Copy)]
pub struct Place {
    pub offset: u64,
    pub count: u32,
    pub stride: u32,
}

impl Place {
    fn length(self, head: usize) -> u64 {
        (u64::from(self.count) * u64::from(self.stride)).saturating_add(head as u64)
    }
}

pub struct Arena {
    pub descriptor: u32,
    pub process: Process,
    parts: Mutex<Parts>,
}

#[derive(Default)]
struct Parts {
    /// None once the context is closed.
    file: Option<File>,
    /// The end of each part that is in use, by its start.
    live: BTreeMap<u64, u64>,
    end: u64,
}

/// Gives a part's memory back when dropped. Its place is never used again, so a peer that still
/// has it mapped reads zeros and disturbs nothing.
pub struct Lease {
    arena: Arc<Arena>,
    pub place: Place,
}

impl Arena {
    pub fn new() -> Result<Arc<Self>> {
        let file = File::from(memfd_create(
            NAME,
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        file.set_permissions(Permissions::from_mode(0o600))
            .map_err(errno)?;
        // Were it to shrink, touching a mapping would raise SIGBUS.
        fcntl(
            &file,
            FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL),
        )?;
        let descriptor = file.as_raw_fd() as u32;
        let parts = Mutex::new(Parts {
            file: Some(file),
            ..Default::default()
        });
        Ok(Arc::new(Self {
            descriptor,
            process: Process::this(),
            parts,
        }))
    }

    pub fn close(&self) {
        let mut parts = locked(&self.parts);
        self.release(&parts, 0, parts.end);
        parts.file = None;
    }

    fn release(&self, parts: &Parts, start: u64, end: u64) {
        if let Some(file) = parts.file.as_ref().filter(|_| self.process.is_this()) {
            let [start, end] = [start, end].map(|edge| edge.next_multiple_of(ALIGNMENT) as i64);
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(file, punch, start, end - start);
        }
    }

    /// A new part, of zeros. The first one is at offset 0.
    pub fn lease<const HEAD: usize, const MIN: usize>(
        self: &Arc<Self>,
        count: u32,
        stride: u32,
    ) -> Result<(Slots<HEAD, MIN>, Lease)> {
        require!(
            self.process.is_this(),
            EPERM,
            "the device was opened before a fork"
        );
        let mut parts = locked(&self.parts);
        let place = Place {
            offset: parts.end.next_multiple_of(ALIGNMENT),
            count,
            stride,
        };
        let end = place.offset + place.length(HEAD);
        // Going past the limit would raise SIGXFSZ.
        require!(
            end <= getrlimit(Resource::RLIMIT_FSIZE)?.0,
            EFBIG,
            "`ulimit -f` is too low for shared memory"
        );
        let file = parts.file.as_ref().ok_or(Errno::EBADF)?;
        file.set_len(end).map_err(errno)?;
        let slots = map(file, place)?;
        parts.end = end;
        parts.live.insert(place.offset, end);
        Ok((
            slots,
            Lease {
                arena: self.clone(),
                place,
            },
        ))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut parts = locked(&self.arena.parts);
        parts.live.remove(&self.place.offset);
        // The whole gap, which also sweeps up pages that peers have touched since they were freed.
        let before = parts
            .live
            .range(..self.place.offset)
            .next_back()
            .map_or(0, |(_, &end)| end);
        let after = parts
            .live
            .range(self.place.offset..)
            .next()
            .map_or(parts.end, |(&start, _)| start);
        self.arena.release(&parts, before, after);
    }
}

/// Another context's arena, open for as long as it takes to map its parts.
pub struct PeerArena(File);

impl PeerArena {
    /// Anyone may have named the thread and the descriptor, so the file is examined before it is
    /// opened for use.
    pub fn open(thread: u32, descriptor: u32) -> Result<Self> {
        let unreachable = |error| {
            errno(error).explain(|errno| match errno {
                Errno::EACCES => {
                    Some("the peer belongs to another user, or is not dumpable".into())
                }
                _ => Some(format!("cannot open the peer's state: {errno}")),
            })
        };
        let mut options = File::options();
        let found = options
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(format!("/proc/{thread}/fd/{descriptor}"));
        let found = found.map_err(unreachable)?;
        let path = format!("/proc/self/fd/{}", found.as_raw_fd());
        let name = std::fs::read_link(&path).map_err(unreachable)?;
        require!(
            name.to_string_lossy().starts_with("/memfd:ferroce-direct-"),
            ENOENT,
            "the peer has ended"
        );
        require!(
            name == *format!("/memfd:{NAME} (deleted)"),
            EPROTO,
            "the peer shares its state in another format"
        );
        let owner = found.metadata().map_err(errno)?.uid();
        require!(
            owner == nix::unistd::geteuid().as_raw(),
            EPERM,
            "the peer belongs to another user"
        );
        let file = options
            .write(true)
            .custom_flags(0)
            .open(path)
            .map_err(unreachable)?;
        let seals = SealFlag::from_bits_retain(fcntl(&file, FcntlArg::F_GET_SEALS)?);
        require!(
            seals.contains(SealFlag::F_SEAL_SHRINK),
            EPROTO,
            "the peer's state is not sealed"
        );
        Ok(Self(file))
    }

    pub fn map<const HEAD: usize, const MIN: usize>(
        &self,
        place: Place,
    ) -> Result<Slots<HEAD, MIN>> {
        let size = self.0.metadata().map_err(errno)?.len();
        require!(
            place.offset.saturating_add(place.length(HEAD)) <= size,
            EPROTO,
            "the peer's state is cut short"
        );
        map(&self.0, place)
    }
}

fn map<const HEAD: usize, const MIN: usize>(file: &File, place: Place) -> Result<Slots<HEAD, MIN>> {
    require!(
        place.offset.is_multiple_of(ALIGNMENT),
        EPROTO,
        "the peer's state is misaligned"
    );
    let memory = MmapOptions::new()
        .offset(place.offset)
        .len(place.length(HEAD) as usize)
        .map_raw(file);
    Slots::new(
        Mapping::new(memory.map_err(errno)?)?,
        place.count,
        place.stride,
    )
}

pub fn errno(error: io::Error) -> Error {
    error
        .raw_os_error()
        .map_or(Errno::EINVAL, Errno::from_raw)
        .into()
}
