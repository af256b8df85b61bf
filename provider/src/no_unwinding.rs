//! A release build aborts on a panic, so the unwinder that is linked in never has a frame to
//! find. This answers its one look-up, which would otherwise make the library need glibc 2.35.
#![allow(unsafe_code)]

// Spares every program the loading of libgcc_s, which only a panic's backtrace would use.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

extern "C" fn not_found() -> std::ffi::c_int {
    -1
}

std::arch::global_asm!(
    ".globl _dl_find_object",
    ".hidden _dl_find_object",
    ".set _dl_find_object, {not_found}",
    not_found = sym not_found,
);
