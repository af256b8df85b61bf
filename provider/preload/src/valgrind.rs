//! Valgrind's client requests: instructions that do nothing on a real processor.
#![allow(unsafe_code)]

const RUNNING_ON_VALGRIND: usize = 0x1001;
const CHANGE_ERR_DISABLEMENT: usize = 0x1801;

pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0) != 0
}

/// Runs `work` with this thread's errors unreported.
pub fn unchecked<T>(work: impl FnOnce() -> T) -> T {
    request(CHANGE_ERR_DISABLEMENT, 1);
    let result = work();
    request(CHANGE_ERR_DISABLEMENT, usize::MAX);
    result
}

fn request(code: usize, argument: usize) -> usize {
    let words = [code, argument, 0, 0, 0, 0];
    let mut answer = 0;
    // SAFETY: the rotations add up to whole turns. Valgrind only reads `words`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") answer, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") words.as_ptr(), inout("x3") answer, options(nostack),
        );
    }
    answer
}
