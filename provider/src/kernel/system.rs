//! The system calls that are not uverbs commands.

use std::io::{self, IoSliceMut};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::time::{ClockId, clock_gettime};

use super::Kernel;
use crate::error::{Errno, Error, Result};
use crate::ring::Mapping;

impl Kernel {
    /// Maps the ring that the driver offers at `offset`.
    pub fn map<const HEAD: usize>(self, offset: u64, length: usize) -> Result<Mapping<HEAD>> {
        Mapping::new(self.map_raw((offset, length))?)
    }

    /// Maps a QP's send ring, and its receive ring if it has one.
    pub fn map_qp<const HEAD: usize>(
        self,
        sends: (u64, usize),
        receives: Option<(u64, usize)>,
    ) -> Result<(Mapping<HEAD>, Option<Mapping<HEAD>>)> {
        Mapping::pair(
            self.map_raw(sends)?,
            receives.map(|ring| self.map_raw(ring)).transpose()?,
        )
    }

    fn map_raw(self, (offset, length): (u64, usize)) -> Result<MmapRaw> {
        let memory = MmapOptions::new()
            .offset(offset)
            .len(length)
            .map_raw(self.fd);
        memory.map_err(|error| mapping_error(&error, length))
    }
}

/// Finds out, by trying, whether the process may have one more mapping of this length.
pub fn can_map(length: usize) -> Result<()> {
    let trial = MmapOptions::new().len(length).no_reserve_swap().map_anon();
    trial
        .map(drop)
        .map_err(|error| mapping_error(&error, length))
}

fn mapping_error(error: &io::Error, length: usize) -> Error {
    Error::new(
        error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw),
        || {
            format!(
                "cannot map a ring of {length} bytes; see `ulimit -v` and `sysctl vm.max_map_count`"
            )
        },
    )
}

/// The running kernel's major and minor version, or zeros if it does not say.
pub fn release() -> (u32, u32) {
    let name = nix::sys::utsname::uname();
    let release = name
        .as_ref()
        .ok()
        .and_then(|name| name.release().to_str())
        .unwrap_or_default();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|n| n.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// A clock's reading in nanoseconds.
pub fn now(clock: ClockId) -> u64 {
    clock_gettime(clock).map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}

/// Nanoseconds on a monotonic clock that ticks every few milliseconds, and is cheap to read.
pub fn coarse_now() -> u64 {
    now(ClockId::CLOCK_MONOTONIC_COARSE)
}

/// Neither waits nor lets the thread be cancelled, as libc's `poll` would.
#[allow(unsafe_code)]
pub fn is_readable(fd: RawFd) -> bool {
    let mut entry = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    let mut timeout = [0_i64; 2];
    // SAFETY: one `pollfd` and a `timespec`, which outlive the call, and no signal mask.
    unsafe {
        libc::syscall(
            libc::SYS_ppoll,
            &raw mut entry,
            1_usize,
            &raw mut timeout,
            0_usize,
            0_usize,
        )
    };
    entry.revents & libc::POLLIN != 0
}

/// Unlike `std::thread::sleep`, this is no point at which `pthread_cancel` ends a thread.
#[allow(unsafe_code)]
pub fn sleep(duration: std::time::Duration) {
    let mut left = *nix::sys::time::TimeSpec::from(duration).as_ref();
    let left = &raw mut left;
    // SAFETY: the kernel reads the time from `left`, and writes there what a signal cut off.
    while Errno::result(unsafe { libc::syscall(libc::SYS_nanosleep, left, left) })
        == Err(Errno::EINTR)
    {}
}

/// How many of the machine's tasks run or wait for a processor, the caller among them.
#[allow(unsafe_code)]
pub fn runnable_tasks() -> Option<u32> {
    let (path, flags) = (c"/proc/loadavg".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
    let mut line = [0u8; 128];
    // SAFETY: the path is a C string, the kernel fills at most `line`, and the descriptor is ours.
    // libc's wrappers of these calls are cancellation points.
    unsafe {
        let file =
            Errno::result(libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path, flags)).ok()?;
        libc::syscall(libc::SYS_read, file, line.as_mut_ptr(), line.len());
        super::close(OwnedFd::from_raw_fd(file as RawFd));
    }
    // As in "0.20 0.18 0.12 1/80 11206".
    str::from_utf8(&line)
        .ok()?
        .split([' ', '/'])
        .nth(3)?
        .parse()
        .ok()
}

/// None if there is no limit.
pub fn locked_memory_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (limit != libc::RLIM_INFINITY).then_some(limit)
}

/// Reads memory that may no longer be mapped, which is then an error and not a crash.
pub fn read_own_memory(address: u64, buffer: &mut [u8]) -> Result<()> {
    let source = RemoteIoVec {
        base: address as usize,
        len: buffer.len(),
    };
    let read = process_vm_readv(
        nix::unistd::Pid::this(),
        &mut [IoSliceMut::new(buffer)],
        &[source],
    );
    require!(
        read == Ok(source.len),
        EINVAL,
        "cannot read the buffer at {address:#x}"
    );
    Ok(())
}
