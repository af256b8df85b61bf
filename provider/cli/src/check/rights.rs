//! The access flags that a request needs.

use ferroce_abi::sys::*;
use ferroce_events::Request;

pub fn right_name(right: u32) -> &'static str {
    match right {
        IBV_ACCESS_LOCAL_WRITE => "IBV_ACCESS_LOCAL_WRITE",
        IBV_ACCESS_REMOTE_READ => "IBV_ACCESS_REMOTE_READ",
        IBV_ACCESS_REMOTE_ATOMIC => "IBV_ACCESS_REMOTE_ATOMIC",
        _ => "IBV_ACCESS_REMOTE_WRITE",
    }
}

/// What the peer has to allow a request that names its memory, and the name of that.
pub fn remote_right(request: &Request) -> (u32, &'static str) {
    let right = match request.opcode {
        Some(IBV_WR_RDMA_READ) => IBV_ACCESS_REMOTE_READ,
        _ if request.fills_buffers() => IBV_ACCESS_REMOTE_ATOMIC,
        _ => IBV_ACCESS_REMOTE_WRITE,
    };
    (right, right_name(right))
}
