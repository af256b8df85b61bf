//! The calls that take pages away.
//!
//! These hooks are not exported. Open MPI and UCX keep their registration caches right by writing
//! over the code of whichever `munmap` the loader finds first. Were that ours, they would miss
//! libc's own calls, and send stale data. So the callers' linkage tables are changed instead.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use ferroce_events::hooks::Call;
use plt_rs::DynamicLibrary;

use crate::next::Next;
use crate::tell;

fn page_size() -> usize {
    // SAFETY: takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The kernel refuses an address that is not a page's.
fn losing(call: fn(u64, u64) -> Call, start: usize, length: usize) {
    if start.is_multiple_of(page_size())
        && let Some(length) = length.checked_next_multiple_of(page_size())
    {
        tell(call(start as u64, length as u64));
    }
}

macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty $before:block)*) => {
        fn hooks() -> [(&'static CStr, &'static Next, *mut c_void); [$(stringify!($name)),*].len()] {
            [$({
                const NAME: &str = concat!(stringify!($name), "\0");
                static NEXT: Next = Next::new(NAME);
                unsafe extern "C" fn hook($($argument: $type),*) -> $result {
                    $before
                    // SAFETY: it is installed only if there is an original, of this signature.
                    unsafe {
                        transmute::<NonNull<c_void>, unsafe extern "C" fn($($type),*) -> $result>(
                            NEXT.address().unwrap_unchecked(),
                        )($($argument),*)
                    }
                }
                (CStr::from_bytes_with_nul(NAME.as_bytes()).unwrap_or_default(), &NEXT, hook as _)
            }),*]
        }
    };
}

fn mapping(start: usize, length: usize, flags: c_int) {
    if flags & libc::MAP_FIXED != 0 {
        losing(Call::Unmapping, start, length);
    }
}

hooks! {
    munmap(start: usize, length: usize) -> c_int {
        losing(Call::Unmapping, start, length);
    }
    mmap(start: usize, length: usize, protection: c_int, flags: c_int, fd: c_int, offset: i64) -> usize {
        mapping(start, length, flags);
    }
    mmap64(start: usize, length: usize, protection: c_int, flags: c_int, fd: c_int, offset: i64) -> usize {
        mapping(start, length, flags);
    }
    // The pages may well stay where they are.
    mremap(start: usize, length: usize, new_length: usize, flags: c_int, target: usize) -> usize {
        losing(Call::Protecting, start, length);
    }
    madvise(start: usize, length: usize, advice: c_int) -> c_int {
        if matches!(advice, libc::MADV_DONTNEED | libc::MADV_REMOVE) {
            losing(Call::Unmapping, start, length);
        }
    }
    mprotect(start: usize, length: usize, protection: c_int) -> c_int {
        if protection & libc::PROT_READ == 0 {
            losing(Call::Protecting, start, length);
        }
    }
}

/// The base of the loaded file that holds an address, or null.
fn file_of(address: *const c_void) -> *mut c_void {
    // SAFETY: `Dl_info` is four pointers, which `dladdr` fills or leaves.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        info.dli_fbase
    }
}

/// Leads the calls of every loaded file to the hooks, unless somebody else has taken them.
pub fn redirect() {
    let files = plt_rs::collect_modules().into_iter();
    let files: Vec<_> = files.flat_map(DynamicLibrary::initialize).collect();
    for (name, next, hook) in hooks() {
        let original = next.address().map_or(null_mut(), NonNull::as_ptr);
        // SAFETY: a C string.
        let first = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        if original.is_null() || original != first {
            continue;
        }
        for file in &files {
            let Some(entry) = file.try_find_function(&name.to_string_lossy()) else {
                continue;
            };
            let slot: *mut *mut c_void =
                std::ptr::with_exposed_provenance_mut(file.base_addr() + entry.r_offset as usize);
            let owner = file_of(slot.cast());
            // SAFETY: the loader has stored a pointer there. The page stays writable, since lazy
            // binding may need that.
            unsafe {
                let is_unbound = file_of(*slot) == owner;
                let page = slot.map_addr(|address| address & !(page_size() - 1));
                if (*slot == original || is_unbound)
                    && owner != file_of(hook)
                    && libc::mprotect(page.cast(), page_size(), libc::PROT_READ | libc::PROT_WRITE)
                        == 0
                {
                    AtomicPtr::from_ptr(slot).store(hook, Relaxed);
                }
            }
        }
    }
}
