//! The device's own mapping of a file that a program has mapped shared and registered.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Relaxed, Release},
    fence,
};

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::maps::Mapping;

/// A copy met a page that its file no longer has.
static FAULTED: AtomicBool = AtomicBool::new(false);
/// The start and the length of the two mappings that a copy is between.
static COPYING: [[AtomicUsize; 2]; 2] = [const { [const { AtomicUsize::new(0) }; 2] }; 2];

pub struct FileMapping(MmapRaw);

impl FileMapping {
    /// Maps `length` bytes of what process `pid` has at `address`, within `mapping`. None unless
    /// the file can be opened again, by its path or by a descriptor of that process.
    pub fn reopen(pid: i32, mapping: &Mapping, address: u64, length: u64) -> Option<Self> {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten();
        let descriptors = descriptors.filter_map(|entry| Some(entry.ok()?.path()));
        let is_it = |it: fs::Metadata| {
            it.is_file() && (it.dev(), it.ino()) == (mapping.device, mapping.inode)
        };
        let mut paths = std::iter::once(mapping.path.clone()).chain(descriptors);
        let path: PathBuf = paths.find(|path| fs::metadata(path).is_ok_and(is_it))?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        file.metadata().is_ok_and(is_it).then_some(())?;
        let offset = mapping.offset.checked_add(address - mapping.range.start)?;
        let memory = MmapOptions::new()
            .offset(offset)
            .len(length as usize)
            .map_raw(&file);
        memory.ok().map(Self)
    }

    /// Where byte `offset` is in this process.
    pub fn address(&self, offset: u64) -> u64 {
        self.0.as_ptr().addr() as u64 + offset
    }

    /// Stores after whatever was copied before. False if a range is wrong or a file has shrunk, and
    /// then neither mapping may be used again.
    pub fn copy(from: (&Self, u64), to: (&Self, u64), length: u32) -> bool {
        let start = |(mapping, offset): (&Self, u64), [base, size]: &[AtomicUsize; 2]| {
            base.store(mapping.0.as_ptr().addr(), Relaxed);
            size.store(mapping.0.len(), Relaxed);
            (offset.checked_add(length.into())? <= mapping.0.len() as u64)
                .then(|| mapping.0.as_mut_ptr().wrapping_add(offset as usize))
        };
        let (Some(from), Some(to)) = (start(from, &COPYING[0]), start(to, &COPYING[1])) else {
            return false;
        };
        fence(Release);
        // SAFETY: both ranges are mapped, no reference to them exists, and a missing page is
        // replaced by `on_bus_error`.
        unsafe { to.copy_from(from, length as usize) };
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        let faulted = FAULTED.load(Relaxed);
        FAULTED.store(false, Relaxed);
        !faulted
    }
}

/// Puts private memory in place of the mapping that faulted, so that the copy can end.
extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`. The range that is replaced is a whole
    // `FileMapping`'s, to which no reference exists.
    unsafe {
        let (address, page) = (
            (*info).si_addr().addr(),
            libc::sysconf(libc::_SC_PAGESIZE) as usize,
        );
        for [base, size] in &COPYING {
            let (start, end) = (base.load(Relaxed), base.load(Relaxed) + size.load(Relaxed));
            let (first, flags) = (
                start / page * page,
                libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            );
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            if (start..end).contains(&address)
                && libc::mmap(first as *mut c_void, end - first, rights, flags, -1, 0)
                    != libc::MAP_FAILED
            {
                return FAULTED.store(true, Relaxed);
            }
        }
        libc::abort();
    }
}

/// Keeps a client that truncates a registered file from ending the device.
pub fn survive_truncation() -> nix::Result<()> {
    let action = SigAction::new(
        SigHandler::SigAction(on_bus_error),
        SaFlags::empty(),
        SigSet::empty(),
    );
    // SAFETY: the handler makes only calls that are safe in one.
    unsafe { sigaction(Signal::SIGBUS, &action) }.map(drop)
}
