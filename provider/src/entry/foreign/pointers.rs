//! Pointers to verbs objects, as arguments and inside attribute structures.

use std::marker::PhantomData;
use std::ops::Deref;

use triomphe::{Arc, ArcBorrow};

use crate::abi::sys::*;
use crate::control::ah::Ah;
use crate::control::context::Context;
use crate::control::cq::Cq;
use crate::control::pd::{Pd, Td};
use crate::control::qp::Qp;
use crate::control::srq::Srq;
use crate::driver::{Address, Driver};
use crate::entry::given;
use crate::error::Result;

/// Null, or a live verbs object of any device. C may change some of its fields at any time, so no
/// reference to it is made.
#[repr(transparent)]
pub struct Pointer<'a, P>(*mut P, PhantomData<&'a P>);

impl<P> Pointer<'_, P> {
    /// # Safety
    ///
    /// `pointer` is null, or a verbs object that outlives the result.
    pub(super) unsafe fn new(pointer: *mut P) -> Self {
        Self(pointer, PhantomData)
    }
}

/// A structure as the program filled it in. Safe code can neither make one nor change its
/// pointers, so they are what the verbs interface says.
#[repr(transparent)]
pub struct FromC<T>(T);

impl<T> Deref for FromC<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

macro_rules! fields {
    ($($structure:ty { $($pointer:ident: $object:ty),* $(; $output:ident($field:ident): $type:ty)? })*) => {$(
        impl FromC<$structure> {
            $(pub fn $pointer(&self) -> Pointer<'_, $object> {
                Pointer(self.0.$pointer, PhantomData)
            })*

            $(pub fn $output(&mut self) -> &mut $type {
                &mut self.0.$field
            })?
        }
    )*};
}

fields! {
    ibv_qp_init_attr { send_cq: ibv_cq, recv_cq: ibv_cq, srq: ibv_srq; cap_mut(cap): ibv_qp_cap }
    ibv_qp_init_attr_ex { pd: ibv_pd }
    ibv_srq_init_attr_ex { pd: ibv_pd; attr_mut(attr): ibv_srq_attr }
    ibv_cq_init_attr_ex { channel: ibv_comp_channel, parent_domain: ibv_pd }
    ibv_parent_domain_init_attr { pd: ibv_pd, td: ibv_td }
    ibv_mw_bind_info { mr: ibv_mr }
}

impl FromC<ibv_qp_init_attr_ex> {
    pub fn classic(&mut self) -> &mut FromC<ibv_qp_init_attr> {
        // SAFETY: the extended structure starts with the fields of the classic one, and
        // libibverbs makes the same cast.
        unsafe { &mut *std::ptr::from_mut(self).cast() }
    }
}

impl FromC<ibv_mw_bind> {
    pub fn bind_info(&self) -> &FromC<ibv_mw_bind_info> {
        // SAFETY: `FromC` is transparent, and the field came from C with the rest.
        unsafe { &*std::ptr::from_ref(&self.0.bind_info).cast() }
    }
}

impl FromC<ibv_async_event> {
    /// The QP that the event says has failed.
    pub fn failed_qp<D: Driver>(&self) -> Option<&Qp<D>> {
        let fatal = matches!(
            self.event_type,
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR
        );
        // SAFETY: these events carry the QP's address, which is valid until they are acknowledged.
        fatal.then(|| unsafe { self.element.qp.cast::<Qp<D>>().as_ref() })?
    }

    /// libibverbs cannot be made to drop an event. So a repeat becomes one that asks nothing of
    /// the program, and is acknowledged in the same way.
    pub fn hide_repeated_last_wqe<D: Driver>(&mut self) {
        let last_wqe = self.event_type == IBV_EVENT_QP_LAST_WQE_REACHED;
        // SAFETY: both events carry the QP's address, which is valid until they are acknowledged.
        let qp = last_wqe.then(|| unsafe { self.element.qp.cast::<Qp<D>>().as_ref() });
        if qp.flatten().is_some_and(Qp::repeats_last_wqe) {
            self.0.event_type = IBV_EVENT_COMM_EST;
        }
    }

    /// The CQ that the event says has overflowed.
    pub fn overflowed_cq<D: Driver>(&self) -> Option<&Cq<D>> {
        let overflowed = self.event_type == IBV_EVENT_CQ_ERR;
        // SAFETY: this event carries the CQ's address, which is valid until it is acknowledged.
        overflowed.then(|| unsafe { self.element.cq.cast::<Cq<D>>().as_ref() })?
    }
}

/// Names the object of ours that begins with the public structure `P`.
///
/// # Safety
///
/// `P` starts with its context, and if that is of driver `D`, `P` is the start of a counted `Self`.
pub unsafe trait StartsWith<D, P> {}

// SAFETY: these are the only objects that the ops of a context of `D` return, for each type.
unsafe impl<D> StartsWith<D, ibv_pd> for Pd<D> {}
// SAFETY: as above.
unsafe impl<D> StartsWith<D, ibv_td> for Td {}
// SAFETY: as above.
unsafe impl<D: Driver> StartsWith<D, ibv_cq> for Cq<D> {}
// SAFETY: as above.
unsafe impl<D: Driver> StartsWith<D, ibv_srq> for Srq<D> {}
// SAFETY: as above.
unsafe impl<D: Driver> StartsWith<D, ibv_qp> for Qp<D> {}

impl<P> Pointer<'_, P> {
    /// False if it is null.
    fn is_in<D: Driver>(&self, context: &Context<D>, field: &'static str) -> Result<bool> {
        // SAFETY: every verbs object starts with its context, which never changes.
        let owner = unsafe { self.0.cast::<*mut ibv_context>().as_ref() };
        require!(
            owner.is_none_or(|&owner| owner == context.public()),
            EINVAL,
            "{field} belongs to another context"
        );
        Ok(owner.is_some())
    }

    pub fn optional_object<D: Driver, T: StartsWith<D, P>>(
        &self,
        context: &Context<D>,
        field: &'static str,
    ) -> Result<Option<Arc<T>>> {
        // SAFETY: it is this context's, so it is the start of a `T` that the program holds.
        let object = || unsafe { ArcBorrow::from_ptr(self.0.cast::<T>()) }.clone_arc();
        Ok(self.is_in(context, field)?.then(object))
    }

    pub fn object<D: Driver, T: StartsWith<D, P>>(
        &self,
        context: &Context<D>,
        field: &'static str,
    ) -> Result<Arc<T>> {
        given(self.optional_object(context, field)?, field)
    }
}

impl Pointer<'_, ibv_comp_channel> {
    pub fn fd<D: Driver>(&self, context: &Context<D>) -> Result<Option<i32>> {
        // SAFETY: it is not null, and this field never changes.
        Ok(self
            .is_in(context, "channel")?
            .then(|| unsafe { (*self.0).fd }))
    }
}

impl Pointer<'_, ibv_mr> {
    pub fn lkey(&self) -> Option<u32> {
        // SAFETY: it is not null, and the program may not re-register an MR that it is using.
        (!self.0.is_null()).then(|| unsafe { (*self.0).lkey })
    }
}

impl<'a> Pointer<'a, ibv_ah> {
    /// Where a datagram goes. The address handle must be of the QP's device.
    pub fn address<D: Driver>(&self, context: &Context<D>) -> Result<&'a Address> {
        require!(
            !self.0.is_null(),
            EINVAL,
            "the UD send's address handle (ah) is null"
        );
        // SAFETY: a live address handle has a live context. One device has one provider and one
        // kernel driver, whose handles all start alike.
        unsafe {
            let owner = (*self.0).context;
            require!(
                owner == context.public() || (*owner).device == (*context.public()).device,
                EINVAL,
                "the address handle belongs to another device"
            );
            Ok(&(*self.0.cast::<Ah<D>>()).address)
        }
    }
}
