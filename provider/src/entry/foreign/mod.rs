//! Every cast of a pointer that C gave us.
//!
//! Values of the types here exist only as arguments from C. So each method may rely on what the
//! verbs interface promises of that argument, and checks what a mistaken program can get wrong.
#![allow(unsafe_code)]

mod requests;

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;

use triomphe::{Arc, ArcBorrow, OffsetArc};

pub use self::requests::{RecvWr, SendWr, address, binding, inline_data};
use super::given;
use crate::abi::sys::*;
use crate::control::context::{Context, EventFd};
use crate::control::cq::Cq;
use crate::control::pd::{Pd, Td};
use crate::control::qp::Qp;
use crate::control::srq::Srq;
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

/// Only an imported context has to name its event descriptor, since it is not the first one.
pub fn event_fd<D: Driver>(context: &Context<D>) -> EventFd {
    // SAFETY: the context is open, and libibverbs set the field when it opened it.
    context
        .imported
        .then(|| unsafe { (*context.public()).async_fd })
}

/// A pointer, inside an attribute structure, to an object that may be another device's.
pub trait Handle: Sized {
    fn context(&self) -> *mut ibv_context;
}

macro_rules! handles {
    ($($name:ty),*) => {$(
        impl Handle for $name {
            fn context(&self) -> *mut ibv_context {
                self.context
            }
        }
    )*};
}
handles!(ibv_pd, ibv_td, ibv_cq, ibv_srq, ibv_comp_channel);

/// Names the object of ours that begins with the public structure `P`.
///
/// # Safety
///
/// Every `P` whose context belongs to driver `D` is the start of a counted `Self`.
pub unsafe trait Behind<D, P> {}

// SAFETY: these are the only objects that the ops of a context of `D` return, for each type.
unsafe impl<D> Behind<D, ibv_pd> for Pd<D> {}
// SAFETY: as above.
unsafe impl<D> Behind<D, ibv_td> for Td {}
// SAFETY: as above.
unsafe impl<D: Driver> Behind<D, ibv_cq> for Cq<D> {}
// SAFETY: as above.
unsafe impl<D: Driver> Behind<D, ibv_srq> for Srq<D> {}

/// `pointer` is null, or a live verbs object that the program passed in `field`.
fn of_context<'a, D: Driver, P: Handle>(
    context: &Context<D>,
    pointer: *mut P,
    field: &'static str,
) -> Result<Option<&'a P>> {
    // SAFETY: see above.
    let public = unsafe { pointer.as_ref() };
    require!(
        public.is_none_or(|it| it.context() == context.public()),
        EINVAL,
        "{field} belongs to another context"
    );
    Ok(public)
}

pub fn optional_object<D: Driver, P: Handle, T: Behind<D, P>>(
    context: &Context<D>,
    pointer: *mut P,
    field: &'static str,
) -> Result<Option<Arc<T>>> {
    // SAFETY: it is this context's, so it is the start of a `T` that the program holds.
    Ok(of_context(context, pointer, field)?
        .map(|_| unsafe { ArcBorrow::from_ptr(pointer.cast::<T>()) }.clone_arc()))
}

pub fn object<D: Driver, P: Handle, T: Behind<D, P>>(
    context: &Context<D>,
    pointer: *mut P,
    field: &'static str,
) -> Result<Arc<T>> {
    given(optional_object(context, pointer, field)?, field)
}

pub fn channel_fd<D: Driver>(
    context: &Context<D>,
    channel: *mut ibv_comp_channel,
) -> Result<Option<i32>> {
    Ok(of_context(context, channel, "channel")?.map(|channel| channel.fd))
}

/// The QP that an asynchronous event says has failed.
pub fn failed_qp<D: Driver>(event: &ibv_async_event) -> Option<&Qp<D>> {
    let fatal = matches!(
        event.event_type,
        IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR
    );
    // SAFETY: these events carry the QP's address, which stays valid until they are acknowledged.
    fatal
        .then(|| unsafe { event.element.qp.cast::<Qp<D>>().as_ref() })
        .flatten()
}

/// The CQ that an asynchronous event says has overflowed.
pub fn overflowed_cq<D: Driver>(event: &ibv_async_event) -> Option<&Cq<D>> {
    // SAFETY: this event carries the CQ's address, which stays valid until it is acknowledged.
    (event.event_type == IBV_EVENT_CQ_ERR)
        .then(|| unsafe { event.element.cq.cast::<Cq<D>>().as_ref() })
        .flatten()
}

/// An array whose length comes in another argument.
#[repr(transparent)]
pub struct ListArg<T>(*mut T);

impl<T> ListArg<T> {
    /// `count` is that other argument, which the caller has checked against a limit.
    #[inline(always)]
    pub fn get<'a>(&self, count: usize, name: &'static str) -> Result<&'a [T]> {
        if self.0.is_null() {
            require!(count == 0, EINVAL, "{name} is null");
            return Ok(&[]);
        }
        // SAFETY: the program says that this many items are there.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }
}

impl<T> ListArg<MaybeUninit<T>> {
    /// None if the pointer is null.
    #[inline(always)]
    pub fn get_mut(&mut self, count: usize) -> Option<&mut [MaybeUninit<T>]> {
        // SAFETY: the program says that there is room for this many items.
        (!self.0.is_null()).then(|| unsafe { std::slice::from_raw_parts_mut(self.0, count) })
    }
}

/// A structure to fill, which the program may have compiled with another size than ours.
#[repr(transparent)]
pub struct OutputArg(*mut u8);

impl OutputArg {
    /// Fills `size` bytes at `offset`, which the caller knows to be there: `value`, then zeros.
    pub fn fill<T>(&self, offset: usize, size: usize, value: &T) -> Result<()> {
        require!(!self.0.is_null(), EINVAL, "the structure to fill is null");
        // SAFETY: see above.
        unsafe {
            self.0.add(offset).write_bytes(0, size);
            self.0
                .add(offset)
                .copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        }
        Ok(())
    }
}

/// Stores the address of one of our functions, or a flag, in a structure that C will read.
pub fn put<S, T>(structure: &mut S, offset: usize, value: T) {
    if offset + size_of::<T>() <= size_of::<S>() {
        // SAFETY: in bounds. The structures are C's, and any bytes are valid in them.
        unsafe {
            std::ptr::from_mut(structure)
                .cast::<c_void>()
                .byte_add(offset)
                .cast::<T>()
                .write_unaligned(value)
        };
    }
}

/// `ibv_bind_mw` finds the provider by the window, so the QP may be anyone's.
pub fn qp_of_window<'a, D: Driver>(qp: *mut ibv_qp, mw: &ibv_mw) -> Result<Option<&'a Qp<D>>> {
    // SAFETY: null, or a live QP; and one of the window's context is one of ours.
    unsafe {
        require!(
            qp.is_null() || (*qp).context == mw.context,
            EINVAL,
            "qp belongs to another context"
        );
        Ok(qp.cast::<Qp<D>>().as_ref())
    }
}
