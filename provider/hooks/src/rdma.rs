//! The calls of libibverbs and librdmacm that never reach a provider.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::net::Ipv4Addr;
use std::ptr::NonNull;

use ferroce_abi::sys::{IBV_TRANSPORT_IWARP, ibv_comp_channel, ibv_context};
use ferroce_events::hooks::{Address, Call};
use libc::{sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::next::Next;
use crate::{function_of, tell};

fn original(next: &Next, library: &CStr, name: &CStr) -> Option<NonNull<c_void>> {
    next.address()
        .or_else(|| NonNull::new(function_of(library, name)))
}

/// A thread may be cancelled inside it, so this frame holds nothing to drop.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut usize,
    cq_context: *mut c_void,
) -> c_int {
    static NEXT: Next = Next::new("ibv_get_cq_event\0");
    type Function = unsafe extern "C" fn(*mut ibv_comp_channel, *mut usize, *mut c_void) -> c_int;
    let Some(function) = original(&NEXT, c"libibverbs.so.1", c"ibv_get_cq_event") else {
        return -1;
    };
    tell(Call::Sleeping {
        channel: channel.addr() as u64,
    });
    // SAFETY: the arguments are passed on, and a success has filled in `cq`.
    unsafe {
        let result = transmute::<NonNull<c_void>, Function>(function)(channel, cq, cq_context);
        let cq = if result == 0 { *cq as u64 } else { 0 };
        tell(Call::Woken { cq });
        result
    }
}

/// The start of `struct rdma_cm_id`.
#[repr(C)]
struct CmId {
    verbs: *const ibv_context,
    channel: usize,
    context: usize,
    qp: usize,
    source: sockaddr_storage,
    destination: sockaddr_storage,
}

/// The start of `struct rdma_cm_event`.
#[repr(C)]
struct CmEvent {
    id: *const CmId,
    listen_id: usize,
    event: c_int,
}

const RDMA_CM_EVENT_ESTABLISHED: c_int = 9;

fn address(stored: &sockaddr_storage) -> Address {
    // SAFETY: the storage is large and aligned enough for both, and holds integers only.
    let (v4, v6) = unsafe {
        let stored = std::ptr::from_ref(stored);
        (
            *stored.cast::<sockaddr_in>(),
            *stored.cast::<sockaddr_in6>(),
        )
    };
    let ip = match stored.ss_family.into() {
        libc::AF_INET => Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr))
            .to_ipv6_mapped()
            .octets(),
        _ => v6.sin6_addr.s6_addr,
    };
    let port = u16::from_be(v4.sin_port);
    Address { ip, port }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_cm_event(channel: *mut c_void, out: *mut *const CmEvent) -> c_int {
    static NEXT: Next = Next::new("rdma_get_cm_event\0");
    type Function = unsafe extern "C" fn(*mut c_void, *mut *const CmEvent) -> c_int;
    let Some(function) = original(&NEXT, c"librdmacm.so.1", c"rdma_get_cm_event") else {
        return -1;
    };
    // SAFETY: the arguments are passed on. A success gives an event, whose id lives until the
    // program acknowledges it, and has a device once it is connected.
    unsafe {
        let result = transmute::<NonNull<c_void>, Function>(function)(channel, out);
        if result == 0 && (**out).event == RDMA_CM_EVENT_ESTABLISHED {
            let id = &*(**out).id;
            if id.qp != 0 && (*(*id.verbs).device).transport_type == IBV_TRANSPORT_IWARP {
                let (own, peer) = (address(&id.source), address(&id.destination));
                tell(Call::Connected(id.qp as u64, own, peer));
            }
        }
        result
    }
}
