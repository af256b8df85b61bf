//! A second table of ops, which a context gets at its open if somebody reads its events. Each op
//! tells `observe` what the program passes, and calls its plain twin. So the plain ones have no
//! instruction for this, and the layer exists once for all drivers.
//!
//! Every function here is called by C, with what the verbs interface promises for its arguments.
#![allow(unsafe_code)]

/// Defines ops that stand in front of the plain ones, which each body gets as a closure.
macro_rules! in_front {
    ($(fn $op:ident($($argument:ident: $type:ty),*) -> $result:ty
        where $object:ident |$plain:ident| $body:block)*) => {
        $(unsafe extern "C" fn $op($($argument: $type),*) -> $result {
            // SAFETY: the arguments are C's, and the plain op has this signature.
            unsafe {
                let op: unsafe extern "C" fn($($type),*) -> $result =
                    std::mem::transmute(super::plain($object).ops.$op);
                let $plain = move || op($($argument),*);
                $body
            }
        })*

        pub fn replace(ops: &mut crate::library::Ops<*const ()>) {
            $(ops.$op = $op as *const ();)*
        }
    };
}

mod batch;
mod control;
mod poll;
mod post;

use ferroce_events::{Event, Id, Sizes};

use super::foreign::ContextArg;
use crate::abi::libibverbs;
use crate::abi::sys::*;
use crate::control::cq::Cq;
use crate::driver::{CompletionRing, Driver, DriverCq};
use crate::library::{Library, Ops};
use crate::observe;

/// What the layer needs of a context's driver.
pub struct Plain {
    ops: Ops<*const ()>,
    cq_calls: ibv_cq_ex,
    qp_calls: libibverbs::Qp,
    library: &'static Library,
    cq_is_empty: unsafe fn(*mut ibv_cq) -> bool,
    cq_is_full: unsafe fn(*mut ibv_cq) -> bool,
}

/// After the `ibv_context`, and the pointer to our own.
pub const ROOM: usize = size_of::<Box<Plain>>();

fn slot(context: *mut ibv_context) -> *mut *mut Plain {
    context.wrapping_add(1).cast::<*mut Plain>().wrapping_add(1)
}

pub fn ops<D: Driver>() -> Ops<*const ()> {
    let mut ops = super::ops::<D>();
    if observe::is_on() {
        control::replace(&mut ops);
        post::replace(&mut ops);
        post::replace_lists(&mut ops);
        poll::replace(&mut ops);
    }
    ops
}

/// # Safety
///
/// `context` has just been opened with [`ops`] and [`ROOM`].
pub unsafe fn opened<D: Driver>(library: &'static Library, context: *mut ibv_context) {
    unsafe fn is_empty<D: Driver>(cq: *mut ibv_cq) -> bool {
        // SAFETY: it is called with the CQs of this context only.
        unsafe { &*cq.cast::<Cq<D>>() }
            .completions
            .driver
            .is_empty()
    }
    unsafe fn is_full<D: Driver>(cq: *mut ibv_cq) -> bool {
        // SAFETY: as above.
        let completions = &unsafe { &*cq.cast::<Cq<D>>() }.completions;
        !completions.driver.is_empty() && completions.with_ring(|ring| ring.is_full())
    }

    if !observe::is_on() {
        return;
    }
    let mut qp_calls = libibverbs::Qp::default();
    super::batch::fill_calls::<D>(&mut qp_calls, library.layout.qp_mask_offset);
    let plain = Box::new(Plain {
        ops: super::ops::<D>(),
        cq_calls: super::poll::extended_calls::<D>(),
        qp_calls,
        library,
        cq_is_empty: is_empty::<D>,
        cq_is_full: is_full::<D>,
    });
    // SAFETY: the caller's promise.
    let limits = unsafe {
        slot(context).write(Box::into_raw(plain));
        (*ContextArg::<D>::slot(context)).query_device()
    };
    let limits = limits.map_or(Sizes::default(), |attr| Sizes {
        wr: attr.orig_attr.max_qp_wr as u32,
        srq_wr: attr.orig_attr.max_srq_wr as u32,
        sge: attr.orig_attr.max_sge as u32,
        rd_atomic: attr.orig_attr.max_qp_rd_atom as u32,
        inline_data: 0,
    });
    observe::attach();
    observe::record(|recorder| {
        let context = id(context);
        recorder.opened(context);
        recorder.tell(&Event::Opened { context, limits });
    });
}

fn id<T>(object: *mut T) -> Id {
    object.addr() as Id
}

trait InContext {
    /// # Safety
    ///
    /// It is alive.
    unsafe fn context(self) -> *mut ibv_context;
}

impl InContext for *mut ibv_context {
    unsafe fn context(self) -> *mut ibv_context {
        self
    }
}

macro_rules! in_context {
    ($($object:ty),*) => {$(
        impl InContext for *mut $object {
            unsafe fn context(self) -> *mut ibv_context {
                // SAFETY: every verbs object starts with its context, which never changes.
                unsafe { *self.cast() }
            }
        }
    )*};
}
in_context!(ibv_pd, ibv_td, ibv_mr, ibv_mw, ibv_ah, ibv_srq);
in_context!(ibv_cq, ibv_cq_ex, ibv_qp, ibv_qp_ex);

/// # Safety
///
/// The object's context is open, and has this layer.
unsafe fn plain<'a>(object: impl InContext) -> &'a Plain {
    // SAFETY: the caller's promise.
    unsafe { &**slot(object.context()) }
}

/// Runs a call on a queue, so that another thread in its thread domain is noticed.
fn inside<T>(queue: Id, call: impl FnOnce() -> T) -> T {
    observe::enter(queue);
    let result = call();
    observe::leave(queue);
    result
}
