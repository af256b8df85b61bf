//! This process's address space as the device reaches it: the guard page, and leave to trace.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::forget;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{
    AtomicBool, AtomicI32, AtomicPtr, AtomicU64, AtomicUsize, Ordering::SeqCst,
};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Result;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;
use rustix::process::{PTracer, Pid, getpid, set_ptracer};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::errno::last_errno;
use crate::scratch::Pages;
use crate::settings;

/// What is true of one process only. A forked child finds it zeroed.
#[repr(C)]
struct Process {
    guard: AtomicUsize,
    /// The device that asked for leave to trace.
    device: AtomicI32,
    /// Random, and in the name of each file that it opened. Zero until it opens one.
    id: AtomicU64,
    /// Whether a call is waiting for its reply on such a file.
    calling: AtomicBool,
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(null_mut());
/// The process in which the program has named a tracer of its own. Children do not inherit one.
static HAS_OWN_TRACER: AtomicI32 = AtomicI32::new(0);

fn existing() -> Option<&'static Process> {
    // SAFETY: null, or a page that is never unmapped and in which zeros are valid.
    unsafe { PROCESS.load(SeqCst).as_ref() }
}

fn process() -> Result<&'static Process> {
    loop {
        if let Some(process) = existing() {
            return Ok(process);
        }
        let page = Pages::new(page_size())?;
        // SAFETY: the page is ours, and only `Process` will be in it.
        unsafe { madvise(page.start(), page_size(), Advice::LinuxWipeOnFork)? };
        let stored = PROCESS.compare_exchange(null_mut(), page.start().cast(), SeqCst, SeqCst);
        if stored.is_ok() {
            forget(page);
        }
    }
}

/// Tells this process from all others, its children included.
pub fn id() -> Result<u64> {
    let id = &process()?.id;
    if id.load(SeqCst) == 0 {
        let _ = id.compare_exchange(0, random() | 1, SeqCst, SeqCst);
    }
    Ok(id.load(SeqCst))
}

/// The right to take a reply from a file that this process opened. One call at a time has it.
pub struct ReplyLock(&'static Process);

impl ReplyLock {
    /// Never waits.
    pub fn take(opener: u64) -> Option<Self> {
        let process = existing().filter(|it| opener != 0 && it.id.load(SeqCst) == opener)?;
        (!process.calling.swap(true, SeqCst)).then(|| Self(process))
    }
}

impl Drop for ReplyLock {
    fn drop(&mut self) {
        self.0.calling.store(false, SeqCst);
    }
}

/// The address for [`ferroce_wire::Request::guard`].
pub fn guard() -> Result<u64> {
    let process = process()?;
    if process.guard.load(SeqCst) == 0 {
        let page = page_at_random(std::ptr::from_ref(process).addr())?;
        // SAFETY: the page is ours, and no child uses it.
        unsafe { madvise(page.start(), page_size(), Advice::LinuxDontFork)? };
        let address = page.start().expose_provenance();
        if (process.guard.compare_exchange(0, address, SeqCst, SeqCst)).is_ok() {
            forget(page);
        }
    }
    Ok(process.guard.load(SeqCst) as u64)
}

/// Far from where other processes map anything, if it can be. ThreadSanitizer and small address
/// spaces leave no room there, so the second choice is somewhat below `usual`.
fn page_at_random(usual: usize) -> Result<Pages> {
    let (far, near) = ((1 << 45, 1 << 45), (usual - usual / 128, usual / 128));
    for (start, length) in [far; 4].into_iter().chain([near; 32]) {
        let address = (start + random() as usize % length.max(1)) & !(page_size() - 1);
        let hint: *mut c_void = without_provenance_mut(address);
        let page = Pages::near(hint, page_size())?;
        if page.start() == hint {
            return Ok(page);
        }
    }
    Pages::new(page_size())
}

/// Never waits. Where the kernel has no randomness yet, the time stands in.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = getrandom(&mut bytes, GetRandomFlags::NONBLOCK);
    let time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::from_ne_bytes(bytes) ^ (time.as_nanos() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The device's ids as this process sees them: its pid is zero from inside another namespace.
pub fn peer(socket: BorrowedFd) -> Result<libc::ucred> {
    let (pid, uid, gid) = (0, u32::MAX, u32::MAX);
    let mut peer = libc::ucred { pid, uid, gid };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the option is a `ucred`. rustix's own call cannot hold a pid of zero.
    let failed = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut length,
        )
    };
    if failed == 0 {
        Ok(peer)
    } else {
        Err(last_errno())
    }
}

/// Lets the device in. Returns this process's `mem` and `maps`, as far as they open.
pub fn share(socket: BorrowedFd) -> Result<[Option<OwnedFd>; 2]> {
    process()?.device.store(peer(socket)?.pid, SeqCst);
    grant();
    let open = |path, rights| fs::open(path, rights | OFlags::CLOEXEC, Mode::empty()).ok();
    Ok([
        // `/proc/self` has no memory once the main thread has ended.
        open(c"/proc/thread-self/mem", OFlags::RDWR),
        open(c"/proc/self/maps", OFlags::RDONLY),
    ])
}

/// Yama has one slot for a tracer, and the program's own choice keeps it.
fn grant() {
    let device = existing().and_then(|process| Pid::from_raw(process.device.load(SeqCst)));
    let tracer = match device {
        Some(_) if settings::get().any_tracer => PTracer::Any,
        Some(device) if HAS_OWN_TRACER.load(SeqCst) != getpid().as_raw_pid() => {
            PTracer::ProcessID(device)
        }
        _ => return,
    };
    // It fails where there is no Yama, and so no need.
    let _ = set_ptracer(tracer);
}

/// The program has named a tracer, or has withdrawn its choice.
pub fn tracer_changed(named: bool) {
    HAS_OWN_TRACER.store(if named { getpid().as_raw_pid() } else { 0 }, SeqCst);
    grant();
}
