//! The `ibv_wr_*` calls. A batch's requests are told of together, at `ibv_wr_complete`.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::{offset_of, transmute};

use ferroce_events::{Id, Request};

use super::post::{post_all, set_buffers, set_remote};
use super::{id, plain};
use crate::abi::libibverbs::{self, QP_WR_ATOMIC_WRITE, QP_WR_FLUSH};
use crate::abi::sys::*;
use crate::abi::verbs::{WR_ATOMIC_WRITE, WR_FLUSH};
use crate::entry::foreign::put;
use crate::observe;

thread_local! {
    /// The requests of this thread's open batches, of which there may be one for each QP.
    static DRAFTS: RefCell<Vec<Request>> = const { RefCell::new(Vec::new()) };
}

fn drafts<T>(work: impl FnOnce(&mut Vec<Request>) -> T) -> Option<T> {
    let work = |drafts: &RefCell<_>| Some(work(&mut *drafts.try_borrow_mut().ok()?));
    DRAFTS.try_with(work).ok().flatten()
}

unsafe fn add(qp: *mut ibv_qp_ex, opcode: u32, remote: Option<(u32, u64)>) {
    // SAFETY: these fields belong to the thread that has the batch open.
    let (wr_id, flags) = unsafe { ((*qp).wr_id, (*qp).wr_flags) };
    let mut request = Request {
        queue: id(qp),
        wr_id,
        opcode: Some(opcode),
        signalled: flags & IBV_SEND_SIGNALED != 0,
        length: if opcode == WR_ATOMIC_WRITE { 8 } else { 0 },
        ..Default::default()
    };
    remote.inspect(|&(rkey, addr)| set_remote(&mut request, addr, rkey));
    drafts(|drafts| drafts.push(request));
}

/// Gives data to the batch's last request.
fn amend(qp: Id, set_data: impl FnOnce(&mut Request)) {
    drafts(|drafts| {
        let request = drafts.iter_mut().rfind(|request| request.queue == qp)?;
        set_data(request);
        let remote = request.remote?;
        set_remote(request, remote.addr, remote.key);
        Some(())
    });
}

fn set_inline(qp: Id, length: u64) {
    amend(qp, |request| {
        request.buffers.clear();
        request.length = length;
    });
}

fn max_sge(qp: Id) -> u32 {
    let queue = observe::amend(|recorder| recorder.known(qp)?.queue);
    queue.flatten().map_or(0, |queue| queue.max_send_sge)
}

/// Defines calls that run their body and then the plain call at the same offset.
macro_rules! calls {
    ($($call:ident $(at $offset:ident)? ($qp:ident $(, $argument:ident: $type:ty)*) $body:expr;)*) => {
        $(unsafe extern "C" fn $call($qp: *mut ibv_qp_ex $(, $argument: $type)*) {
            // SAFETY: the arguments are C's, and the plain call has this signature.
            unsafe {
                $body;
                let call: unsafe extern "C" fn(*mut ibv_qp_ex $(, $type)*) =
                    transmute(plain_call($qp, calls!(@offset $call $($offset)?)));
                call($qp $(, $argument)*);
            }
        })*

        /// The library's `ibv_qp_ex` ends at `mask_offset`.
        pub fn replace_calls(qp: &mut libibverbs::Qp, mask_offset: usize) {
            put(qp, offset_of!(ibv_qp_ex, wr_complete), wr_complete as *const ());
            $(if calls!(@offset $call $($offset)?) < mask_offset {
                put(qp, calls!(@offset $call $($offset)?), $call as *const ());
            })*
        }
    };
    (@offset $call:ident) => { offset_of!(ibv_qp_ex, $call) };
    (@offset $call:ident $offset:ident) => { $offset };
}

unsafe fn plain_call(qp: *mut ibv_qp_ex, offset: usize) -> *const () {
    // SAFETY: the QP is alive, and the offset is that of a call.
    unsafe { *(&raw const plain(qp).qp_calls).byte_add(offset).cast() }
}

calls! {
    wr_start(qp) observe::enter(id(qp));
    wr_abort(qp) {
        drafts(|drafts| drafts.retain(|request| request.queue != id(qp)));
        observe::leave(id(qp));
    };
    wr_send(qp) add(qp, IBV_WR_SEND, None);
    wr_send_imm(qp, immediate: u32) add(qp, IBV_WR_SEND_WITH_IMM, None);
    wr_send_inv(qp, rkey: u32) add(qp, IBV_WR_SEND_WITH_INV, None);
    wr_local_inv(qp, rkey: u32) add(qp, IBV_WR_LOCAL_INV, None);
    wr_bind_mw(qp, mw: *mut c_void, rkey: u32, info: *mut c_void) add(qp, IBV_WR_BIND_MW, None);
    wr_rdma_read(qp, rkey: u32, addr: u64) add(qp, IBV_WR_RDMA_READ, Some((rkey, addr)));
    wr_rdma_write(qp, rkey: u32, addr: u64) add(qp, IBV_WR_RDMA_WRITE, Some((rkey, addr)));
    wr_rdma_write_imm(qp, rkey: u32, addr: u64, immediate: u32)
        add(qp, IBV_WR_RDMA_WRITE_WITH_IMM, Some((rkey, addr)));
    wr_atomic_cmp_swp(qp, rkey: u32, addr: u64, compare: u64, swap: u64)
        add(qp, IBV_WR_ATOMIC_CMP_AND_SWP, Some((rkey, addr)));
    wr_atomic_fetch_add(qp, rkey: u32, addr: u64, addend: u64)
        add(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, Some((rkey, addr)));
    wr_atomic_write at QP_WR_ATOMIC_WRITE(qp, rkey: u32, addr: u64, value: *mut c_void)
        add(qp, WR_ATOMIC_WRITE, Some((rkey, addr)));
    wr_flush at QP_WR_FLUSH(qp, rkey: u32, addr: u64, length: u64, placement: u8, level: u8)
        add(qp, WR_FLUSH, None);
    wr_set_sge(qp, lkey: u32, addr: u64, length: u32)
        amend(id(qp), |request| set_buffers(request, &ibv_sge { addr, length, lkey }, 1, 1));
    wr_set_sge_list(qp, count: usize, list: *const ibv_sge)
        amend(id(qp), |request| set_buffers(request, list, count, max_sge(id(qp))));
    wr_set_inline_data(qp, addr: *mut c_void, length: usize) set_inline(id(qp), length as u64);
    wr_set_inline_data_list(qp, count: usize, list: *const ibv_data_buf) {
        // Only the trace's length depends on these, so a longer list is cut short.
        let count = if list.is_null() { 0 } else { count.min(max_sge(id(qp)) as usize) };
        let lengths = (0..count).map(|at| (*list.add(at)).length as u64);
        set_inline(id(qp), lengths.fold(0, u64::saturating_add));
    };
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the argument is C's, and the plain call has this signature.
    let complete = || unsafe {
        let call: unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int =
            transmute(plain_call(qp, offset_of!(ibv_qp_ex, wr_complete)));
        call(qp)
    };
    let errno = drafts(|drafts| {
        let requests = drafts.extract_if(.., |request| request.queue == id(qp));
        post_all(id(qp), requests, complete)
    });
    observe::leave(id(qp));
    errno.unwrap_or_else(complete)
}
