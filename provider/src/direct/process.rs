//! This process as the direct device's executor: who it is, and its copies.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use ferroce_engine::arena::{U32, U64, address_of, copy_short};
use ferroce_engine::plan::{Direction, Plan};
use memmap2::{MmapOptions, MmapRaw};

use crate::error::{Errno, Result};

/// The number by which the device knows this address space. A forked child finds it zero.
pub struct SpaceId(MmapRaw);

impl SpaceId {
    pub fn new() -> Result<Self> {
        let page = MmapOptions::new().len(size_of::<U32>()).map_anon();
        let page = MmapRaw::from(page.or(Err(Errno::ENOMEM))?);
        // SAFETY: the page is ours, and zeros are valid in it.
        Errno::result(unsafe {
            libc::madvise(page.as_mut_ptr().cast(), page.len(), libc::MADV_WIPEONFORK)
        })?;
        Ok(Self(page))
    }

    #[inline]
    pub fn word(&self) -> &U32 {
        // SAFETY: the page lives as long as `self`, and holds only this atomic.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// The calling thread's id, which libc knows and the kernel encodes in the thread's clock. A system
/// call would add to every copy, and a thread-local's first use can abort for want of memory.
pub fn thread_id() -> u32 {
    let mut clock = 0;
    // SAFETY: the thread is alive, and the place is a `clockid_t`.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
    !(clock >> 3) as u32
}

/// How often another task has been given this thread's processor.
pub fn preemptions() -> i64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the structure is the call's own, and zeros are valid in it.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw
    }
}

/// Makes a turn's copy, and returns how many bytes that was with the guard's.
///
/// # Safety
///
/// The local pieces are in an arena, or in regions that this address space has registered.
pub unsafe fn copy(pid: u32, plan: &Plan<'_>) -> nix::Result<usize> {
    let call = match plan.direction {
        Direction::ToResponder => libc::SYS_process_vm_writev,
        Direction::FromResponder => libc::SYS_process_vm_readv,
    };
    let (local, remote) = (plan.local.iovecs(), plan.remote.iovecs());
    // SAFETY: both lists are `iovec`s, and the program gave their memory to the device.
    let copied = unsafe {
        libc::syscall(
            call,
            pid,
            local.as_ptr(),
            local.len(),
            remote.as_ptr(),
            remote.len(),
            0_usize,
        )
    };
    Errno::result(copied).map(|copied| copied as usize)
}

/// Copies `length` bytes from `address` to byte `at` of `words`, if they fit.
///
/// # Safety
///
/// The bytes are in an arena, or in a region that this address space has registered.
#[inline]
pub unsafe fn gather(address: u64, length: usize, words: &[U64], at: usize) {
    if at.saturating_add(length) <= size_of_val(words) {
        let to = with_exposed_provenance_mut::<u8>(address_of(words) as usize + at);
        // SAFETY: the caller's promise, and atomics may be written through a shared reference.
        unsafe { copy_short(with_exposed_provenance(address as usize), to, length) };
    }
}

/// Copies the first `length` bytes of `words` to `address`.
///
/// # Safety
///
/// Those bytes are in a region that this address space has registered for writing.
#[inline]
pub unsafe fn scatter(words: &[U64], address: u64, length: usize) {
    let to = with_exposed_provenance_mut::<u8>(address as usize);
    // SAFETY: the caller's promise.
    unsafe { copy_short(words.as_ptr().cast(), to, length.min(size_of_val(words))) };
}

#[cfg(test)]
#[test]
fn a_threads_id_is_the_kernels() {
    let check = || assert_eq!(thread_id(), nix::unistd::gettid().as_raw() as u32);
    check();
    std::thread::spawn(check).join().unwrap();
}
