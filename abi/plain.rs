//! The types that may be handed to the kernel, or read from a ring, as bytes.
#![allow(unsafe_code)]

use super::{rxe, siw, sys, verbs};

/// # Safety
///
/// The type has no padding, and any bytes are a valid value of it.
pub unsafe trait Plain: Sized {}

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

macro_rules! plain {
    ($($name:ty),* $(,)?) => {$(
        // SAFETY: integers only, and the kernel's ABI names all its padding as fields.
        unsafe impl Plain for $name {}
    )*};
}

plain! {
    (), u8, u32, u64,
    verbs::Sge, verbs::Completion, verbs::PortResponse,
    rxe::MapInfo, rxe::SrqResponse, rxe::AddressVector, rxe::SendHead, rxe::RemoteOperands,
    rxe::AtomicOperands, rxe::FlushOperands, rxe::WindowOperands, rxe::DatagramOperands,
    rxe::Progress, rxe::Transfer,
    siw::CqResponse, siw::QpResponse, siw::SrqResponse, siw::EntryControl, siw::CompletionControl,
    sys::ib_uverbs_query_device, sys::ib_uverbs_query_device_resp,
    sys::ib_uverbs_ex_query_device, sys::ib_uverbs_ex_query_device_resp,
    sys::ib_uverbs_alloc_pd, sys::ib_uverbs_alloc_pd_resp,
    sys::ib_uverbs_reg_mr, sys::ib_uverbs_reg_mr_resp,
    sys::ib_uverbs_rereg_mr, sys::ib_uverbs_rereg_mr_resp,
    sys::ib_uverbs_alloc_mw, sys::ib_uverbs_alloc_mw_resp,
    sys::ib_uverbs_create_ah, sys::ib_uverbs_create_ah_resp,
    sys::ib_uverbs_resize_cq, sys::ib_uverbs_resize_cq_resp, sys::ib_uverbs_req_notify_cq,
    sys::ib_uverbs_qp_cap, sys::ib_uverbs_modify_qp,
    sys::ib_uverbs_query_qp, sys::ib_uverbs_query_qp_resp,
    sys::ib_uverbs_post_send, sys::ib_uverbs_post_send_resp, sys::ib_uverbs_attach_mcast,
    sys::ib_uverbs_modify_srq, sys::ib_uverbs_query_srq, sys::ib_uverbs_query_srq_resp,
}
