//! The system calls and raw copies of the direct path. All its `unsafe` is here.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::error::{Errno, Result};
use crate::kernel::Kernel;

/// A range of addresses, laid out as `struct iovec`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u64,
    pub length: u64,
}

impl Span {
    pub fn of<T: ?Sized>(memory: &T) -> Self {
        let start = std::ptr::from_ref(memory).cast::<u8>().expose_provenance() as u64;
        Self {
            start,
            length: size_of_val(memory) as u64,
        }
    }

    /// The part after `offset` bytes, cut to at most `length`.
    pub fn part(self, offset: u64, length: u64) -> Self {
        let offset = offset.min(self.length);
        Self {
            start: self.start.wrapping_add(offset),
            length: length.min(self.length - offset),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// Copies between this process and the one that has `thread`. The spans in `here` are ring
/// memory, or memory that the program registered with the right that the copy needs.
pub fn copy_across(
    thread: u32,
    direction: Direction,
    here: &[Span],
    there: &[Span],
) -> nix::Result<u64> {
    let call = match direction {
        Direction::ToPeer => libc::process_vm_writev,
        Direction::FromPeer => libc::process_vm_readv,
    };
    let (local, remote) = (here.as_ptr().cast(), there.as_ptr().cast());
    // SAFETY: a `Span` is an `iovec`, the kernel checks every address, and no Rust value other
    // than an atomic lives in the local ones.
    let copied = unsafe {
        call(
            thread as i32,
            local,
            here.len() as _,
            remote,
            there.len() as _,
            0,
        )
    };
    Errno::result(copied).map(|copied| copied as u64)
}

/// Copies as much as fits, within this process, between spans such as `copy_across` takes.
#[inline]
pub fn copy_here(to: Span, from: Span) {
    let length = to.length.min(from.length) as usize;
    // SAFETY: ring memory is mapped while it is borrowed, and a program that asks for the direct
    // path promises to keep its registered memory mapped.
    unsafe {
        let to = std::ptr::with_exposed_provenance_mut::<u8>(to.start as usize);
        to.copy_from(
            std::ptr::with_exposed_provenance(from.start as usize),
            length,
        );
    }
}

pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    // SAFETY: fills the array.
    Errno::result(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) })?;
    Ok(u64::from_ne_bytes(bytes))
}

/// A private page at an address that no other process is likely to have mapped.
pub struct RandomPage(usize);

impl RandomPage {
    /// A multiple of every page size.
    pub const ALIGNMENT: u64 = 1 << 16;

    pub fn holding(contents: [u64; 2]) -> Result<Self> {
        // Some aarch64 kernels have only 39 bits of address.
        for bits in [46, 46, 46, 38, 38, 38] {
            let wanted = ((random()? >> (64 - bits)) & !(Self::ALIGNMENT - 1)) as usize;
            let (rights, kind) = (
                libc::PROT_READ | libc::PROT_WRITE,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            );
            // SAFETY: without MAP_FIXED the address is a hint, and nothing is replaced.
            let start = unsafe {
                libc::mmap(
                    std::ptr::without_provenance_mut(wanted),
                    1,
                    rights,
                    kind,
                    -1,
                    0,
                )
            };
            require!(start != libc::MAP_FAILED, ENOMEM, "cannot map a page");
            let page = Self(start.expose_provenance());
            if page.0 == wanted {
                // SAFETY: the page is new, writable and ours. A child must not pass for us.
                unsafe {
                    start.cast::<[u64; 2]>().write(contents);
                    Errno::result(libc::madvise(start, 1, libc::MADV_DONTFORK))?;
                }
                return Ok(page);
            }
        }
        Err(error!(ENOMEM, "cannot map a page at a random address"))
    }

    pub fn address(&self) -> u64 {
        self.0 as u64
    }
}

impl Drop for RandomPage {
    fn drop(&mut self) {
        // SAFETY: the page is ours, and nothing refers to it.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.0), 1) };
    }
}

/// Sleeps while the shared `word` is zero.
pub fn sleep_on(word: &AtomicU32, timeout: Option<Duration>) {
    let timeout = timeout.map(nix::sys::time::TimeSpec::from_duration);
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |time| {
        std::ptr::from_ref::<libc::timespec>(time.as_ref())
    });
    // SAFETY: both pointers are valid for the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, 0, timeout) };
}

pub fn wake(word: &AtomicU32) {
    // SAFETY: the kernel uses only the address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}

/// Runs `work` with this thread's id in `word`. If the process dies or execs meanwhile, the kernel
/// takes the id out, as it does from a robust mutex. The thread must use no such mutex afterwards.
pub fn while_alive(word: &AtomicU32, work: impl FnOnce()) -> Result<()> {
    let set_list = |head: *const c_void| {
        // SAFETY: the kernel reads the list only when the thread ends, and tolerates a null one.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_set_robust_list, head, size_of::<[usize; 3]>())
        })
    };
    // A `robust_list_head` (first entry, offset from an entry to its word, pending entry), and
    // its one entry. Both are private, so that a peer cannot redirect the kernel.
    let list: [Cell<usize>; 4] = Default::default();
    let [head, entry] = [&list[0], &list[3]].map(|cell| cell.as_ptr().expose_provenance());
    list[0].set(entry);
    list[1].set(word.as_ptr().addr().wrapping_sub(entry));
    list[3].set(head);
    set_list(list.as_ptr().cast())?;
    word.store(this_thread(), Relaxed);
    work();
    word.store(0, Relaxed);
    set_list(std::ptr::null()).map(drop).map_err(Into::into)
}

static FORKS: AtomicU32 = AtomicU32::new(0);
/// The threads that are forking, in the upper half, and those in `between_forks`, in the lower.
static AT_WORK: AtomicU32 = AtomicU32::new(0);
const FORKING: u32 = 1 << 16;

/// Runs `work` while no thread forks, so that a child inherits none of its locks held.
pub fn between_forks<T>(work: impl FnOnce() -> T) -> T {
    while AT_WORK
        .fetch_update(SeqCst, SeqCst, |count| {
            (count < FORKING).then_some(count + 1)
        })
        .is_err()
    {
        std::thread::sleep(Duration::from_micros(100));
    }
    let result = work();
    AT_WORK.fetch_sub(1, SeqCst);
    result
}

extern "C" fn before_fork() {
    AT_WORK.fetch_add(FORKING, SeqCst);
    while !AT_WORK.load(SeqCst).is_multiple_of(FORKING) {
        std::thread::yield_now();
    }
}

extern "C" fn after_fork_in_parent() {
    AT_WORK.fetch_sub(FORKING, SeqCst);
}

extern "C" fn after_fork_in_child() {
    AT_WORK.store(0, SeqCst);
    FORKS.fetch_add(1, Relaxed);
}

/// Tells a process from the children that inherit its memory, without a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    pub fn this() -> Self {
        static COUNTING: Once = Once::new();
        COUNTING.call_once(|| {
            // SAFETY: the handlers use only atomics, and libibverbs never unloads us.
            unsafe {
                libc::pthread_atfork(
                    Some(before_fork),
                    Some(after_fork_in_parent),
                    Some(after_fork_in_child),
                );
            }
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_this(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

#[inline]
pub fn this_thread() -> u32 {
    thread_local!(static KNOWN: Cell<Option<(Process, u32)>> = const { Cell::new(None) });
    match KNOWN.get() {
        Some((process, id)) if process.is_this() => id,
        _ => {
            let id = nix::unistd::gettid().as_raw() as u32;
            KNOWN.set(Some((Process::this(), id)));
            id
        }
    }
}

/// Lets every process of this user reach our memory, where Yama's scope is 1.
pub fn allow_any_tracer() -> nix::Result<()> {
    // SAFETY: takes integers only.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) })
        .map(drop)
}

pub fn device_file(kernel: &Kernel) -> BorrowedFd<'_> {
    // SAFETY: libibverbs keeps the descriptor open until the context closes, and by then the
    // direct path has let go of every QP.
    unsafe { BorrowedFd::borrow_raw(kernel.descriptor()) }
}
