//! Where the hot functions lie. One that crosses a page takes half as long again under QEMU, in
//! which much Soft-RoCE runs, and any change to the library would decide anew which ones do.

/// Keeps the enclosing function, of up to `2^LOG2` bytes, within one page.
#[inline(always)]
#[allow(unsafe_code)]
pub fn keep_on_one_page<const LOG2: u32>() {
    // SAFETY: no instruction. It aligns the function's own section, with the padding at its end.
    unsafe {
        std::arch::asm!(
            ".subsection 1",
            ".p2align {}",
            ".previous",
            const LOG2,
            options(nomem, nostack, preserves_flags)
        );
    }
}
