//! The part of an object that libibverbs and the program also read and write.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;

use libc::{pthread_cond_t, pthread_mutex_t};
use triomphe::{Arc, UniqueArc};

use crate::abi::libibverbs;
use crate::abi::sys::{ibv_ah, ibv_cq_ex, ibv_mw, ibv_pd, ibv_qp, ibv_srq};
use crate::error::Result;

/// C may use it at any time, so it is reached a field at a time, never by reference.
#[repr(transparent)]
pub struct Public<T>(UnsafeCell<T>);

// SAFETY: the verbs interface says who may touch which field when, and the methods below follow it.
unsafe impl<T> Send for Public<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Public<T> {}

impl<T> Public<T> {
    pub fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// The pointer by which C knows the object. `P` is `T`, or the structure that `T` starts with.
    pub fn pointer<P>(&self) -> *mut P {
        const { assert!(size_of::<P>() <= size_of::<T>()) };
        self.0.get().cast()
    }
}

macro_rules! handles {
    ($($public:ty: $($field:ident).+;)*) => {$(
        impl Public<$public> {
            /// The kernel's name for the object. Control verbs read it here each time, as other
            /// providers do, so one that the program has changed gets the kernel's error.
            pub fn handle(&self) -> u32 {
                // SAFETY: the program may not change the field while a verb uses the object.
                unsafe { (*self.0.get()).$($field).+ }
            }
        }
    )*};
}

handles! {
    ibv_pd: handle;
    ibv_mw: handle;
    ibv_ah: handle;
    ibv_cq_ex: handle;
    libibverbs::Mr: mr.handle;
    libibverbs::Qp: qp.qp_base.handle;
    libibverbs::Srq: srq.handle;
}

/// Waits until the program has acknowledged the events that the kernel reported for a destroyed
/// object, since until then it may still use the object's address.
macro_rules! await_acknowledgements {
    ($object:expr, $($counter:ident >= $reported:expr),+) => {
        // SAFETY: the object is alive, and libibverbs changes the counters under this mutex.
        unsafe {
            let mutex: *mut pthread_mutex_t = &raw mut (*$object).mutex;
            let condition: *mut pthread_cond_t = &raw mut (*$object).cond;
            libc::pthread_mutex_lock(mutex);
            let missing = 0 $(+ ($reported.wrapping_sub((*$object).$counter) as i32).max(0) as u32)+;
            if missing != 0 {
                crate::observe::unacknowledged($object.addr() as u64, missing);
            }
            while $($reported.wrapping_sub((*$object).$counter) as i32 > 0)||+ {
                libc::pthread_cond_wait(condition, mutex);
            }
            libc::pthread_mutex_unlock(mutex);
        }
    };
}

impl Public<ibv_cq_ex> {
    pub fn await_events(&self, [completion, asynchronous]: [u32; 2]) {
        let cq = self.0.get();
        await_acknowledgements!(
            cq,
            comp_events_completed >= completion,
            async_events_completed >= asynchronous
        );
    }

    /// Called under the CQ's lock.
    pub fn set_capacity(&self, capacity: u32) {
        // SAFETY: only a resize writes this field.
        unsafe { (*self.0.get()).cqe = capacity as i32 };
    }

    pub fn capacity(&self) -> i32 {
        // SAFETY: only a resize writes this field.
        unsafe { (*self.0.get()).cqe }
    }

    /// Called under the CQ's lock.
    pub fn set_current(&self, wr_id: u64, status: u32) {
        // SAFETY: these fields belong to the thread that is polling.
        unsafe {
            (*self.0.get()).wr_id = wr_id;
            (*self.0.get()).status = status;
        }
    }
}

impl Public<libibverbs::Qp> {
    pub fn await_events(&self, [reported, _]: [u32; 2]) {
        let qp = self.pointer::<ibv_qp>();
        await_acknowledgements!(qp, events_completed >= reported);
    }

    /// The `wr_id` and `wr_flags` that the program set for its next request.
    pub fn next_request(&self) -> (u64, u32) {
        // SAFETY: these fields belong to the thread that has the batch open.
        unsafe { ((*self.0.get()).qp.wr_id, (*self.0.get()).qp.wr_flags) }
    }

    /// The `qp_context` that the program keeps here.
    pub fn user_context(&self) -> *mut std::ffi::c_void {
        // SAFETY: a field that only the program changes.
        unsafe { (*self.pointer::<ibv_qp>()).qp_context }
    }
}

impl Public<libibverbs::Srq> {
    pub fn await_events(&self, [reported, _]: [u32; 2]) {
        let srq = self.pointer::<ibv_srq>();
        await_acknowledgements!(srq, events_completed >= reported);
    }
}

impl Public<ibv_mw> {
    pub fn get(&self) -> ibv_mw {
        // SAFETY: the program may not change a window while a verb uses it.
        unsafe { self.0.get().read() }
    }

    pub fn set_rkey(&self, rkey: u32) {
        // SAFETY: the program may not use a window's key while it binds it.
        unsafe { (*self.0.get()).rkey = rkey };
    }
}

impl Public<libibverbs::Mr> {
    pub fn set_registration(&self, handle: u32, lkey: u32, rkey: u32, access: u32) {
        let this = self.0.get();
        // SAFETY: the program may not use an MR while it re-registers it.
        unsafe {
            (
                (*this).mr.handle,
                (*this).mr.lkey,
                (*this).mr.rkey,
                (*this).access,
            ) = (handle, lkey, rkey, access)
        };
    }
}

/// Allocates an object, then builds it. So running out of memory leaves nothing to undo, and the
/// builder knows the address, which the kernel wants for its events.
pub fn build<T>(builder: impl FnOnce(u64) -> Result<T>) -> Result<Arc<T>> {
    let mut place = UniqueArc::<T>::try_new_uninit()?;
    let value = builder(place.as_mut_ptr().expose_provenance() as u64)?;
    place.write(value);
    // SAFETY: written on the line above.
    Ok(unsafe { UniqueArc::assume_init(place) }.shareable())
}
