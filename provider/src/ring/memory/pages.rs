//! The owner of mapped memory.

use std::sync::LazyLock;

use memmap2::MmapRaw;
use nix::unistd::{SysconfVar, sysconf};

/// One mapping, or the two of a QP. Those mostly lie side by side, and one system call, with one
/// flush of the TLB, then unmaps both.
pub struct Pages(pub Option<MmapRaw>, pub Option<MmapRaw>);

impl Drop for Pages {
    fn drop(&mut self) {
        static PAGE: LazyLock<nix::Result<Option<i64>>> =
            LazyLock::new(|| sysconf(SysconfVar::PAGE_SIZE));
        let (Some(upper), Some(lower), Ok(Some(page))) = (&self.0, &self.1, *PAGE) else {
            return;
        };
        let span = lower.len().next_multiple_of(page as usize);
        if lower.as_ptr().wrapping_add(span) != upper.as_ptr() {
            return;
        }
        // SAFETY: the range is the two mappings and nothing else, and their last user is gone.
        if unsafe { libc::munmap(lower.as_mut_ptr().cast(), span + upper.len()) } == 0 {
            std::mem::forget((self.0.take(), self.1.take()));
        }
    }
}
