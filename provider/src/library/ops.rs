//! The members of `struct verbs_context_ops` that we fill, and where libibverbs mirrors each.
//!
//! The structure is sorted by name, so members move whenever one is added, with or without a new
//! private ABI number. None has ever changed its signature.

use std::mem::offset_of;

use crate::abi::sys::{ibv_context, ibv_context_ops, verbs_context};

/// Longer than the library's structure, which has 94 members in rdma-core 65.
pub type Table = [*const (); 256];

/// Offsets from the `ibv_context`. A `verbs_context` ends with it, and grows at the front.
const OPS: isize = offset_of!(ibv_context, ops) as isize;
const EXTENDED: isize = -(offset_of!(verbs_context, context) as isize);

macro_rules! ops {
    (
        in_context: [$($classic:ident: $slot:ident),* $(,)?],
        in_verbs_context: [$($extended:ident),* $(,)?],
        private: [$($private:ident),* $(,)?] $(,)?
    ) => {
        #[derive(Default)]
        pub struct Ops<T> {
            $(pub $classic: T,)*
            $(pub $extended: T,)*
            $(pub $private: T,)*
        }

        impl<T: Copy> Ops<T> {
            pub fn list(&self) -> impl Iterator<Item = T> {
                [$(self.$classic,)* $(self.$extended,)* $(self.$private,)*].into_iter()
            }
        }

        impl Ops<Option<u8>> {
            /// `read` tells which op's value lies at an offset from the `ibv_context`.
            pub(super) fn from_mirrors(read: impl Fn(isize) -> Option<u8>) -> Self {
                Self {
                    $($classic: read(OPS + offset_of!(ibv_context_ops, $slot) as isize),)*
                    $($extended: read(EXTENDED + offset_of!(verbs_context, $extended) as isize),)*
                    ..Self::default()
                }
            }

            /// The error is the name of an op that was not found.
            pub(super) fn complete(self) -> Result<Ops<u8>, &'static str> {
                Ok(Ops {
                    $($classic: self.$classic.ok_or(stringify!($classic))?,)*
                    $($extended: self.$extended.ok_or(stringify!($extended))?,)*
                    $($private: self.$private.ok_or(stringify!($private))?,)*
                })
            }
        }
    };
}

ops! {
    in_context: [
        alloc_mw: alloc_mw, bind_mw: bind_mw, dealloc_mw: dealloc_mw,
        poll_cq: poll_cq, req_notify_cq: req_notify_cq,
        post_send: post_send, post_recv: post_recv, post_srq_recv: post_srq_recv,
        alloc_pd: _compat_alloc_pd, dealloc_pd: _compat_dealloc_pd,
        reg_mr: _compat_reg_mr, rereg_mr: _compat_rereg_mr, dereg_mr: _compat_dereg_mr,
        create_cq: _compat_create_cq, resize_cq: _compat_resize_cq, destroy_cq: _compat_destroy_cq,
        create_srq: _compat_create_srq, modify_srq: _compat_modify_srq,
        query_srq: _compat_query_srq, destroy_srq: _compat_destroy_srq,
        create_qp: _compat_create_qp, query_qp: _compat_query_qp,
        modify_qp: _compat_modify_qp, destroy_qp: _compat_destroy_qp,
        create_ah: _compat_create_ah, destroy_ah: _compat_destroy_ah,
        attach_mcast: _compat_attach_mcast, detach_mcast: _compat_detach_mcast,
        async_event: _compat_async_event,
    ],
    in_verbs_context: [
        advise_mr, alloc_parent_domain, alloc_td, dealloc_td, create_qp_ex, create_srq_ex,
        query_device_ex, query_rt_values,
    ],
    private: [create_cq_ex, free_context, query_port, import_pd, unimport_pd, import_mr, unimport_mr],
}

/// How far before the `ibv_context` the furthest mirror that we read lies.
pub const DEEPEST_MIRROR: usize =
    offset_of!(verbs_context, context) - offset_of!(verbs_context, advise_mr);
/// The mirror of `create_flow`, the op that comes after `create_cq_ex`.
pub const CREATE_FLOW: isize = EXTENDED + offset_of!(verbs_context, ibv_create_flow) as isize;

impl Ops<*const ()> {
    /// A null member leaves the library's own answer, which is EOPNOTSUPP.
    pub(super) fn table(&self, indices: &Ops<u8>) -> Table {
        let mut table = [std::ptr::null(); _];
        for (function, index) in self.list().zip(indices.list()) {
            table[usize::from(index)] = function;
        }
        table
    }
}
