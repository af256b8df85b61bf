//! Numbers the call stacks from which the program calls us.
//!
//! Unwinding takes microseconds, so it is done once for each stack. It also shows where the return
//! addresses lie. A later call at the same depth that finds them all in place has the same stack.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use ferroce_events::{Event, Frame, Site};
use rustc_hash::FxHashMap;

use super::RECORDER;
use crate::ring::locked;

/// With ours, those of libibverbs and those of librdmacm.
const MOST_FRAMES: usize = 12;
const MOST_DEPTHS: usize = 4096;
const MOST_AT_ONE_DEPTH: usize = 64;
/// Above these bits a saved return address may carry a signature.
const ADDRESS_BITS: usize = (1 << 48) - 1;

struct Seen {
    site: Site,
    /// Places on this thread's stack, and the return address in each.
    slots: Vec<(usize, usize)>,
}

thread_local! {
    static BY_DEPTH: RefCell<FxHashMap<usize, Vec<Seen>>> = RefCell::default();
}

pub fn forget() {
    let _ = BY_DEPTH.try_with(RefCell::take);
}

#[inline(never)]
pub fn site() -> Site {
    let marker = 0_u8;
    let depth = std::ptr::from_ref(std::hint::black_box(&marker)).addr();
    let find = |seen: &RefCell<FxHashMap<usize, Vec<Seen>>>| {
        let seen = seen.borrow();
        let mut candidates = seen.get(&depth)?.iter().rev();
        // SAFETY: the places were on this thread's stack above this same depth, and each is read
        // only if the frames below it are the same as then.
        let in_place = |&(place, address)| unsafe { read(place) } == address;
        Some(candidates.find(|it| it.slots.iter().all(in_place))?.site)
    };
    match BY_DEPTH.try_with(find) {
        Ok(Some(site)) => site,
        // Not a tail call, so that the depth stays inside this frame.
        _ => std::hint::black_box(learn(depth)),
    }
}

/// # Safety
///
/// `place` is a word of this thread's stack.
unsafe fn read(place: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<usize>(place).read_volatile() }
}

#[cold]
#[inline(never)]
fn learn(depth: usize) -> Site {
    let frames = unwind(depth);
    let addresses: Vec<_> = frames.iter().map(|&(address, _)| address).collect();
    let known = locked(&RECORDER).sites.get(&addresses).copied();
    let site = known.unwrap_or_else(|| {
        // Outside our lock, which a thread that has the loader's may be waiting for.
        let frames = addresses.iter().filter_map(|&it| locate(it)).collect();
        let mut recorder = locked(&RECORDER);
        let next = recorder.sites.len() as Site + 1;
        let site = *recorder.sites.entry(addresses).or_insert(next);
        recorder.tell(&Event::Stack { site, frames });
        site
    });

    let mut floor = depth;
    let slot = |&(address, top): &(usize, usize)| {
        let words = std::mem::replace(&mut floor, top).div_ceil(8)..top / 8;
        // SAFETY: these are the words of the frame that returns to `address`.
        let mut slots = words.rev().map(|it| (it * 8, unsafe { read(it * 8) }));
        slots.find(|(_, word)| word & ADDRESS_BITS == address)
    };
    if let Some(slots) = frames.iter().map(slot).collect() {
        let _ = BY_DEPTH.try_with(|seen| {
            let mut seen = seen.borrow_mut();
            if seen.len() > MOST_DEPTHS {
                seen.clear();
            }
            let here = seen.entry(depth).or_default();
            if here.len() == MOST_AT_ONE_DEPTH {
                here.remove(0);
            }
            here.push(Seen { site, slots });
        });
    }
    site
}

type Step = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
type Register = unsafe extern "C" fn(*mut c_void) -> usize;

/// The system's, since the one that is linked into this library finds no frames.
struct Unwinder {
    backtrace: unsafe extern "C" fn(Step, *mut c_void) -> c_int,
    return_address: Register,
    stack_pointer: Register,
}

static UNWINDER: LazyLock<Option<Unwinder>> = LazyLock::new(|| {
    // SAFETY: C strings, and the signatures that the unwinding ABI gives these functions.
    unsafe {
        let library = libc::dlopen(c"libgcc_s.so.1".as_ptr(), libc::RTLD_NOW);
        let symbol = |name: &CStr| {
            let found = (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr()));
            found.filter(|address| !address.is_null())
        };
        Some(Unwinder {
            backtrace: std::mem::transmute_copy(&symbol(c"_Unwind_Backtrace")?),
            return_address: std::mem::transmute_copy(&symbol(c"_Unwind_GetIP")?),
            stack_pointer: std::mem::transmute_copy(&symbol(c"_Unwind_GetCFA")?),
        })
    }
});

/// The return address and the stack pointer of each frame above `depth`.
fn unwind(depth: usize) -> Vec<(usize, usize)> {
    struct Walk<'a>(&'a Unwinder, usize, Vec<(usize, usize)>);

    unsafe extern "C" fn step(frame: *mut c_void, walk: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes on our argument, with a frame of its own.
        let (Walk(unwinder, depth, frames), frame) = (unsafe { &mut *walk.cast::<Walk>() }, frame);
        // SAFETY: as above.
        let [address, top] =
            [unwinder.return_address, unwinder.stack_pointer].map(|get| unsafe { get(frame) });
        // A signal's or a coroutine's stack may be another mapping.
        let below = frames.last().map_or(*depth, |&(_, top)| top);
        let goes_on = address != 0 && top > below && top - below < 1 << 20;
        if goes_on {
            frames.push((address, top));
        }
        let is_ours = top <= *depth && frames.is_empty();
        (!is_ours && (!goes_on || frames.len() == MOST_FRAMES)).into()
    }

    UNWINDER.as_ref().map_or(Vec::new(), |unwinder| {
        let mut walk = Walk(unwinder, depth, Vec::new());
        // SAFETY: `step` gets the argument that it expects.
        unsafe { (unwinder.backtrace)(step, (&raw mut walk).cast()) };
        walk.2
    })
}

fn locate(address: usize) -> Option<Frame> {
    unsafe extern "C" fn visit(file: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader describes one file, and passes on our argument.
        let (file, (address, found)) =
            unsafe { (&*file, &mut *out.cast::<(u64, Option<Frame>)>()) };
        // SAFETY: as above.
        let headers = unsafe { std::slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into()) };
        let address = address.wrapping_sub(file.dlpi_addr);
        let holds = |it: &libc::Elf64_Phdr| {
            it.p_type == libc::PT_LOAD && address.wrapping_sub(it.p_vaddr) < it.p_memsz
        };
        if headers.iter().any(holds) {
            // SAFETY: as above.
            let file = OsStr::from_bytes(unsafe { CStr::from_ptr(file.dlpi_name) }.to_bytes());
            let file = file.into();
            *found = Some(Frame { file, address });
        }
        found.is_some().into()
    }

    let mut search = (address as u64, None::<Frame>);
    // SAFETY: `visit` gets the argument that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    let Frame { file, address } = search.1?;
    let file = match file.as_os_str().is_empty() {
        true => std::env::current_exe(),
        false => std::path::absolute(file),
    };
    // The encoding of events has only UTF-8.
    let file = file.ok()?.to_string_lossy().into_owned().into();
    Some(Frame { file, address })
}
