//! The classic calls that post.

use std::ffi::c_int;
use std::iter::successors;
use std::ptr::null_mut;

use ferroce_events::{Buffer, Id, Request};

use super::{id, inside};
use crate::abi::sys::*;
use crate::abi::verbs::WR_ATOMIC_WRITE;
use crate::observe::{self, Queue};
use crate::request::Opcodes;

/// Gives a request its buffers. A count that the queue would refuse means a list that is not there.
///
/// # Safety
///
/// The program gave this list and this count.
pub unsafe fn set_buffers(request: &mut Request, list: *const ibv_sge, count: usize, limit: u32) {
    request.buffers.clear();
    request.length = 0;
    let is_bufferless = (request.opcode).is_some_and(|it| Opcodes::BUFFERLESS.contains(it));
    if count <= limit as usize && !list.is_null() && !is_bufferless {
        // SAFETY: the caller's promise.
        let sges = unsafe { std::slice::from_raw_parts(list, count) };
        for &ibv_sge { addr, length, lkey } in sges.iter().filter(|sge| sge.length != 0) {
            let key = lkey;
            request.buffers.push(Buffer { addr, length, key });
            request.length += u64::from(length);
        }
    }
}

/// Gives a request whose data is known the peer's memory that it reaches.
pub fn set_remote(request: &mut Request, addr: u64, key: u32) {
    let is_atomic = (request.opcode).is_some_and(|it| Opcodes::ATOMICS.contains(it));
    let length = if is_atomic { 8 } else { request.length as u32 };
    request.remote = Some(Buffer { addr, length, key });
}

unsafe fn send(wr: &ibv_send_wr, queue: Queue) -> Request {
    const RDMA: Opcodes = Opcodes::WRITES.and(Opcodes::of(&[IBV_WR_RDMA_READ, WR_ATOMIC_WRITE]));
    let mut request = Request {
        wr_id: wr.wr_id,
        opcode: Some(wr.opcode),
        signalled: queue.signal_all || wr.send_flags & IBV_SEND_SIGNALED != 0,
        ..Default::default()
    };
    // SAFETY: the request is the program's, and its opcode says which member of the union is meant.
    unsafe {
        set_buffers(
            &mut request,
            wr.sg_list,
            wr.num_sge as usize,
            queue.max_send_sge,
        );
        if RDMA.contains(wr.opcode) {
            set_remote(&mut request, wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
        } else if Opcodes::ATOMICS.contains(wr.opcode) {
            set_remote(&mut request, wr.wr.atomic.remote_addr, wr.wr.atomic.rkey);
        }
    }
    if wr.send_flags & IBV_SEND_INLINE != 0 && Opcodes::OUTGOING.contains(wr.opcode) {
        request.buffers.clear();
    }
    request
}

unsafe fn receive(wr: &ibv_recv_wr, queue: Queue) -> Request {
    let mut request = Request {
        wr_id: wr.wr_id,
        signalled: true,
        ..Default::default()
    };
    // SAFETY: the request is the program's.
    unsafe {
        set_buffers(
            &mut request,
            wr.sg_list,
            wr.num_sge as usize,
            queue.max_recv_sge,
        )
    };
    request
}

trait Linked: Sized {
    const IS_SEND: bool;
    fn next(&self) -> *mut Self;
    unsafe fn describe(&self, queue: Queue) -> Request;
}

macro_rules! linked {
    ($($wr:ty: $describe:ident, $is_send:expr;)*) => {$(
        impl Linked for $wr {
            const IS_SEND: bool = $is_send;

            fn next(&self) -> *mut Self {
                self.next
            }

            unsafe fn describe(&self, queue: Queue) -> Request {
                // SAFETY: the request is the program's.
                unsafe { $describe(self, queue) }
            }
        }
    )*};
}
linked! {
    ibv_send_wr: send, true;
    ibv_recv_wr: receive, false;
}

/// A list that runs in a circle ends only when the queue refuses it.
const LONGEST_LIST: usize = 1 << 20;

/// `verb` posts the list, and writes the request that it refuses to `bad_wr`.
unsafe fn post<W: Linked>(
    queue: Id,
    list: *mut W,
    bad_wr: *mut *mut W,
    verb: impl FnOnce(*mut *mut W) -> c_int,
) -> c_int {
    // SAFETY: each link is null, or the next request of the program's list.
    let from = |first: *mut W| unsafe {
        successors(first.as_ref(), |wr| wr.next().as_ref()).take(LONGEST_LIST)
    };
    inside(queue, || {
        let told = observe::record(|recorder| {
            let known = recorder.known(queue)?.queue?;
            let tell = |wr: &&W| {
                // SAFETY: the request is the program's.
                let request = unsafe { wr.describe(known) };
                recorder.posting(Request { queue, ..request });
            };
            Some(from(list).inspect(tell).count())
        });
        let mut refused = null_mut();
        let errno = verb(&raw mut refused);
        if !bad_wr.is_null() {
            // SAFETY: the program gives this place for it.
            unsafe { bad_wr.write(refused) };
        }
        if errno != 0 && told.flatten().is_some() {
            let count = from(refused).count() as u32;
            observe::amend(|recorder| recorder.refused(queue, count, W::IS_SEND));
        }
        errno
    })
}

macro_rules! posts {
    ($($op:ident($queue:ty, $wr:ty);)*) => {
        $(unsafe extern "C" fn $op(queue: *mut $queue, list: *mut $wr, bad_wr: *mut *mut $wr) -> c_int {
            // SAFETY: the arguments are C's, and the plain op has this signature.
            unsafe {
                let op: unsafe extern "C" fn(*mut $queue, *mut $wr, *mut *mut $wr) -> c_int =
                    std::mem::transmute(super::plain(queue).ops.$op);
                post(id(queue), list, bad_wr, |bad_wr| op(queue, list, bad_wr))
            }
        })*

        pub fn replace_lists(ops: &mut crate::library::Ops<*const ()>) {
            $(ops.$op = $op as *const ();)*
        }
    };
}
posts! {
    post_send(ibv_qp, ibv_send_wr);
    post_recv(ibv_qp, ibv_recv_wr);
    post_srq_recv(ibv_srq, ibv_recv_wr);
}

/// Tells of requests that `verb` posts all or none of.
pub fn post_all(
    queue: Id,
    requests: impl Iterator<Item = Request>,
    verb: impl FnOnce() -> c_int,
) -> c_int {
    let count = observe::record(|recorder| {
        let signal_all = recorder.known(queue)?.queue?.signal_all;
        let tell = |mut request: Request| {
            (request.queue, request.signalled) = (queue, request.signalled | signal_all);
            recorder.posting(request);
        };
        Some(requests.map(tell).count() as u32)
    });
    let errno = verb();
    if let Some(count) = count.flatten().filter(|_| errno != 0) {
        observe::amend(|recorder| recorder.refused(queue, count, true));
    }
    errno
}

in_front! {
    fn bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int where mw |verb| {
        let request = Request {
            wr_id: (*bind).wr_id,
            opcode: Some(IBV_WR_BIND_MW),
            signalled: (*bind).send_flags & IBV_SEND_SIGNALED != 0,
            ..Default::default()
        };
        inside(id(qp), || post_all(id(qp), [request].into_iter(), verb))
    }
}
