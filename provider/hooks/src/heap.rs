//! The allocator's calls. Only glibc's blocks are told of: other allocators have further ways in,
//! so a block of theirs could be in use again and still count as freed.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferroce_events::hooks::Call;

use crate::next::Next;
use crate::{function_of, tell};

type Block = *mut c_void;

static IS_TELLING: AtomicBool = AtomicBool::new(false);

macro_rules! originals {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty, else $failure:expr;)*) => {
        #[allow(non_upper_case_globals)]
        mod next {
            use super::Next;
            $(pub static $name: Next = Next::new(concat!(stringify!($name), "\0"));)*
            pub static ALL: &[&Next] = &[$(&$name),*];
        }

        mod original {
            use super::*;
            $(pub unsafe fn $name($($argument: $type),*) -> $result {
                // SAFETY: the function of this name has this signature.
                find(&next::$name).map_or($failure, |function| unsafe {
                    transmute::<NonNull<c_void>, unsafe extern "C" fn($($type),*) -> $result>(function)($($argument),*)
                })
            })*
        }
    };
}

originals! {
    malloc(size: usize) -> Block, else null_mut();
    calloc(count: usize, size: usize) -> Block, else null_mut();
    realloc(block: Block, size: usize) -> Block, else null_mut();
    memalign(alignment: usize, size: usize) -> Block, else null_mut();
    aligned_alloc(alignment: usize, size: usize) -> Block, else null_mut();
    posix_memalign(out: *mut Block, alignment: usize, size: usize) -> c_int, else libc::ENOMEM;
    valloc(size: usize) -> Block, else null_mut();
    pvalloc(size: usize) -> Block, else null_mut();
    free(block: Block) -> (), else ();
}

/// The first call comes before the program has threads, and finds every original. An older
/// `dlsym` allocates meanwhile, and copes with a failure.
fn find(function: &Next) -> Option<NonNull<c_void>> {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    static FOUND: AtomicBool = AtomicBool::new(false);
    if !FOUND.load(Relaxed) {
        if BEGUN.swap(true, Relaxed) {
            return None;
        }
        next::ALL.iter().for_each(|next| _ = next.address());
        FOUND.store(true, Relaxed);
    }
    function.address()
}

pub fn start() {
    let glibcs = NonNull::new(function_of(c"libc.so.6", c"free"));
    IS_TELLING.store(find(&next::free) == glibcs, Relaxed);
}

unsafe fn got(block: Block) -> Block {
    if IS_TELLING.load(Relaxed) && !block.is_null() {
        // SAFETY: it is a live block of glibc's.
        let size = unsafe { libc::malloc_usable_size(block) };
        tell(Call::Allocated(block.addr() as u64, size as u64));
    }
    block
}

/// What freeing a block does to its memory.
unsafe fn loss(block: Block) -> Option<Call> {
    /// In the word before a block: it has a mapping of its own, which goes with it.
    const IS_MMAPPED: usize = 2;
    (IS_TELLING.load(Relaxed) && !block.is_null()).then(|| {
        // SAFETY: it is a live block of glibc's.
        let (size, word) = unsafe {
            (
                libc::malloc_usable_size(block),
                *block.cast::<usize>().sub(1),
            )
        };
        let call = if word & IS_MMAPPED != 0 {
            Call::Unmapping
        } else {
            Call::Freeing
        };
        call(block.addr() as u64, size as u64)
    })
}

macro_rules! allocators {
    ($($name:ident($($argument:ident),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: usize),*) -> Block {
            // SAFETY: the arguments are passed on.
            unsafe { got(original::$name($($argument),*)) }
        }
    )*};
}

allocators! {
    malloc(size);
    calloc(count, size);
    memalign(alignment, size);
    aligned_alloc(alignment, size);
    valloc(size);
    pvalloc(size);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: *mut Block, alignment: usize, size: usize) -> c_int {
    // SAFETY: the arguments are passed on, and a success has filled in `out`.
    unsafe {
        let errno = original::posix_memalign(out, alignment, size);
        if errno == 0 {
            got(*out);
        }
        errno
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: Block) {
    // SAFETY: the argument is passed on.
    unsafe {
        if let Some(call) = loss(block) {
            tell(call);
        }
        original::free(block);
    }
}

/// Whether the block moves is known too late to stop a read of it, so it always counts as freed,
/// as it does in C.
#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: Block, size: usize) -> Block {
    // SAFETY: the arguments are passed on, and a failure leaves the old block alive.
    unsafe {
        if let Some(Call::Freeing(start, length) | Call::Unmapping(start, length)) = loss(block) {
            tell(Call::Freeing(start, length));
        }
        let new = original::realloc(block, size);
        got(if new.is_null() && size != 0 {
            block
        } else {
            new
        });
        new
    }
}
