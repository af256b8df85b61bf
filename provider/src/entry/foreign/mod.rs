//! Every cast of a pointer that C gave us.
//!
//! Values of the types here exist only as arguments from C. So each method may rely on what the
//! verbs interface promises of that argument, and checks what a mistaken program can get wrong.
#![allow(unsafe_code)]

mod pointers;
mod requests;

use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;

use triomphe::{Arc, OffsetArc};

pub use self::pointers::{FromC, Pointer};
pub use self::requests::{RecvWr, SendWr, binding, inline_data};
use crate::abi::libibverbs;
use crate::abi::sys::*;
use crate::control::context::Context;
use crate::driver::Driver;
use crate::error::Result;

/// The program's reference to one of our objects, which the call may or may not consume.
pub type Owned<T> = ManuallyDrop<OffsetArc<T>>;

/// An `ibv_context` of driver `D`. Our context's pointer follows it in memory.
#[repr(transparent)]
pub struct ContextArg<D>(*mut ibv_context, PhantomData<D>);

impl<D: Driver> ContextArg<D> {
    pub fn slot(context: *mut ibv_context) -> *mut Arc<Context<D>> {
        context.wrapping_add(1).cast()
    }

    pub fn pointer(&self) -> *mut ibv_context {
        self.0
    }
}

impl<D: Driver> Deref for ContextArg<D> {
    type Target = Arc<Context<D>>;

    fn deref(&self) -> &Self::Target {
        // SAFETY: libibverbs calls our ops only on contexts that `open` filled.
        unsafe { &*Self::slot(self.0) }
    }
}

/// An array whose length comes in another argument.
#[repr(transparent)]
pub struct ListArg<T>(*mut T);

impl<T> ListArg<T> {
    /// # Safety
    ///
    /// `count` is that other argument.
    pub unsafe fn get(&self, count: usize, name: &'static str) -> Result<&[T]> {
        // SAFETY: the program says that this many items are there.
        unsafe { list(self.0, count, name) }
    }
}

impl<T> ListArg<MaybeUninit<T>> {
    /// None if the pointer is null.
    ///
    /// # Safety
    ///
    /// `count` is that other argument.
    pub unsafe fn get_mut(&mut self, count: usize) -> Option<&mut [MaybeUninit<T>]> {
        // SAFETY: the program says that there is room for this many items.
        (!self.0.is_null()).then(|| unsafe { std::slice::from_raw_parts_mut(self.0, count) })
    }
}

/// # Safety
///
/// `start` is null, or `count` items lie there for as long as the result is used.
unsafe fn list<'a, T>(start: *const T, count: usize, name: &'static str) -> Result<&'a [T]> {
    if start.is_null() {
        require!(count == 0, EINVAL, "{name} is null");
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// A structure to fill. It has `SIZE` bytes in every release of the headers, and more in some.
#[repr(transparent)]
pub struct OutputArg<const SIZE: usize>(*mut u8);

impl<const SIZE: usize> OutputArg<SIZE> {
    /// Copies the first `SIZE` bytes of `value`.
    pub fn fill<T>(&self, value: &T) -> Result<()> {
        // SAFETY: the verbs interface promises that many.
        unsafe { self.fill_range(0, SIZE, value) }
    }

    /// Fills `size` bytes at `offset` with `value`, and then with zeros.
    ///
    /// # Safety
    ///
    /// The program's structure has these bytes.
    pub unsafe fn fill_range<T>(&self, offset: usize, size: usize, value: &T) -> Result<()> {
        require!(!self.0.is_null(), EINVAL, "the structure to fill is null");
        // SAFETY: the caller's promise. No more is read than a `T` has.
        unsafe {
            self.0.add(offset).write_bytes(0, size);
            self.0
                .add(offset)
                .copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        }
        Ok(())
    }
}

/// A structure through which C calls our functions.
///
/// # Safety
///
/// Any bytes are valid in it.
pub unsafe trait CallTable {}

// SAFETY: integers, raw pointers, and optional pointers to functions that are unsafe to call.
unsafe impl CallTable for ibv_cq_ex {}
// SAFETY: as above.
unsafe impl CallTable for libibverbs::Qp {}

/// Stores the address of one of our functions, unless the slot lies past the structure's end.
pub fn put(table: &mut impl CallTable, offset: usize, function: *const ()) {
    store(table, offset, function);
}

pub fn put_flags(table: &mut impl CallTable, offset: usize, flags: u32) {
    store(table, offset, flags);
}

/// `T` is a pointer or an integer.
fn store<S: CallTable, T>(table: &mut S, offset: usize, value: T) {
    if offset.saturating_add(size_of::<T>()) <= size_of::<S>() {
        let table = std::ptr::from_mut(table);
        // SAFETY: in bounds, `T` has no padding, and any bytes are valid there.
        unsafe { table.byte_add(offset).cast::<T>().write_unaligned(value) };
    }
}
