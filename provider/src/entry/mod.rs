//! Every function that C calls: convert, call, convert back.
//!
//! Parameters are declared as the Rust types that have their C layout (`&T` and `Option<&T>` for
//! pointers, and those in `foreign`), so most of these functions need no `unsafe`.

mod batch;
mod cq;
mod device;
mod domain;
mod foreign;
mod memory;
mod observed;
mod open;
mod poll;
mod post;
mod qp;
mod srq;

use std::ffi::c_int;
use std::fmt::Display;

pub use open::register;
use triomphe::{Arc, OffsetArc};

use self::foreign::Owned;
use crate::driver::Driver;
use crate::error::Result;
use crate::library::Ops;
use crate::observe;

/// Every verb that we serve. The `ibv_wr_*` and extended poll calls are in `batch` and `poll`.
fn ops<D: Driver>() -> Ops<*const ()> {
    macro_rules! table {
        ($($module:ident: [$($op:ident),*],)*) => { Ops { $($($op: $module::$op::<D> as *const (),)*)* } };
    }
    table! {
        open: [free_context],
        device: [query_device_ex, query_port, query_rt_values, async_event],
        domain: [alloc_pd, dealloc_pd, import_pd, unimport_pd, alloc_td, dealloc_td, alloc_parent_domain],
        memory: [reg_mr, rereg_mr, dereg_mr, import_mr, unimport_mr, advise_mr],
        memory: [alloc_mw, dealloc_mw, create_ah, destroy_ah],
        cq: [create_cq, create_cq_ex, req_notify_cq, resize_cq, destroy_cq],
        qp: [create_qp, create_qp_ex, modify_qp, query_qp, destroy_qp, attach_mcast, detach_mcast],
        srq: [create_srq, create_srq_ex, modify_srq, query_srq, destroy_srq],
        post: [post_send, post_recv, post_srq_recv, bind_mw],
        poll: [poll_cq],
    }
}

/// Ends a verb that returns 0 or an errno.
fn status(verb: &str, subject: &dyn Display, result: Result<()>) -> c_int {
    let errno = result.map_or_else(|error| error.report(verb, subject), |()| 0);
    observe::verb(verb, subject, errno);
    errno
}

/// Ends a verb that returns a new object, or null with `errno` set.
fn created<T: Display>(
    verb: &str,
    owner: &dyn Display,
    result: Result<Arc<T>>,
) -> Option<OffsetArc<T>> {
    let failed = |error| status(verb, owner, Err(error));
    let object = result.map_err(failed).ok()?;
    observe::verb(verb, &format_args!("{owner}: {}", *object), 0);
    Some(Arc::into_raw_offset(object))
}

/// Runs a verb that gives up the program's reference to an object, unless it fails.
fn destroyed<T: Display>(
    verb: &str,
    object: Owned<T>,
    destroy: impl FnOnce(&Arc<T>) -> Result<()>,
) -> c_int {
    let errno = status(verb, &**object, object.with_arc(destroy));
    if errno == 0 {
        drop(Owned::into_inner(object));
    }
    errno
}

/// A pointer argument that must not be null.
fn given<T>(argument: Option<T>, name: &'static str) -> Result<T> {
    argument.ok_or_else(|| error!(EINVAL, "{name} is null"))
}
