//! Has the kernel tell every program of the device's death, however it comes.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferroce_engine::arena::U32;

use crate::Result;

/// A `struct robust_list_head`, and its one entry.
static LIST: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

/// Makes `word` a robust futex that this thread holds until it exits.
pub fn hold(word: &'static U32) -> Result<()> {
    let [next, futex_offset, _pending, entry] = &LIST;
    let (head, entry_address) = (LIST.as_ptr().addr(), entry.as_ptr().addr());
    next.store(entry_address, Relaxed);
    entry.store(head, Relaxed);
    futex_offset.store(
        std::ptr::from_ref(word).addr().wrapping_sub(entry_address),
        Relaxed,
    );
    word.set(nix::unistd::gettid().as_raw() as u32);
    // SAFETY: the list and the word live for ever, and this thread uses no robust mutex of libc's.
    let result = unsafe {
        libc::syscall(
            libc::SYS_set_robust_list,
            LIST.as_ptr(),
            3 * size_of::<usize>(),
        )
    };
    nix::errno::Errno::result(result).map(drop)
}
