//! One request to the device, and its reply.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_wire::{Reply, Request, attached, need};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::getpid;
use zerocopy::IntoBytes;

use crate::file::{File, Kind};
use crate::next::Next;
use crate::space::ReplyLock;
use crate::{space, valgrind};

/// The most pieces that a payload has.
pub const MAX_PARTS: usize = 33;
/// A CQ names two descriptors, and another thread's CQ can make the device ask for the first again.
const EXCHANGES: u32 = 1000;
/// After this many pauses at the head of a file, a reply is taken to be a dead caller's.
const PATIENCE: u32 = 2000;

/// Part of the caller's memory. Only the kernel reads it, so a bad address gives EFAULT.
pub type Part = libc::iovec;

pub fn part(address: usize, length: usize) -> Part {
    Part {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len: length,
    }
}

pub struct Answer {
    /// How much of the buffer was filled.
    pub length: usize,
    /// EMFILE if one was sent and there was no room for it.
    pub descriptor: Result<OwnedFd>,
}

/// What the device has asked for so far.
#[derive(Default)]
struct Needs {
    descriptor: Option<i32>,
    space: bool,
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// glibc has it from 2.32 on.
pub static SINGLE_THREADED: Next = Next::new("__libc_single_threaded\0");

/// False if that is not known.
fn is_single_threaded() -> bool {
    // SAFETY: it is a `char`, which libc changes only as the first thread makes a second.
    (SINGLE_THREADED.address()).is_some_and(|flag| unsafe { flag.cast::<u8>().read() } != 0)
}

/// Dropping a descriptor calls libc's `close`, which is a cancellation point. An ioctl is none.
pub fn uncancelled<T>(work: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: changes only this thread's state.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &raw mut state) };
    let result = work();
    // SAFETY: puts it back.
    unsafe { pthread_setcancelstate(state, &raw mut state) };
    result
}

pub fn call(file: File, kind: u32, payload: &[Part], buffer: &mut [u8]) -> Result<Answer> {
    let mut needs = Needs::default();
    for _ in 0..EXCHANGES {
        let (reply, answer) = match uncancelled(|| exchange(file, kind, payload, &needs, buffer)) {
            Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => return Err(file.kind.gone()),
            other => other?,
        };
        for _ in 0..reply.stale_signals {
            if peek(file, RecvFlags::DONTWAIT) == Ok(0) {
                discard(file);
            }
        }
        match reply.need {
            need::NOTHING => {
                return match reply.errno {
                    0 => Ok(answer),
                    errno @ 1..4096 => Err(Errno::from_raw_os_error(errno)),
                    _ => Err(Errno::PROTO),
                };
            }
            need::DESCRIPTOR if reply.descriptor < 0 => return Err(Errno::BADF),
            need::DESCRIPTOR => needs.descriptor = Some(reply.descriptor),
            need::SPACE if !needs.space => needs.space = true,
            _ => break,
        }
    }
    Err(Errno::PROTO)
}

fn exchange(
    file: File,
    kind: u32,
    payload: &[Part],
    needs: &Needs,
    buffer: &mut [u8],
) -> Result<(Reply, Answer)> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let guard = space::guard()?;
    let request = Request {
        kind,
        attached: if needs.space { attached::SPACE } else { 0 },
        // The guard tells apart the processes that share a file.
        tag: (guard << 16).wrapping_add(CALLS.fetch_add(1, Relaxed).into()) | 1 << 63,
        guard,
        pid: if needs.space {
            getpid().as_raw_pid() as u32
        } else {
            0
        },
        ..Default::default()
    };
    // SAFETY: the caller named it in this call. At worst it is closed, and the call fails.
    let named = (needs.descriptor).map(|number| unsafe { BorrowedFd::borrow_raw(number) });
    // If it is closed, one of our own could get its number.
    named.map(rustix::io::fcntl_getfd).transpose()?;
    let [mem, maps] = match needs.space {
        true => space::share(file.socket)?,
        false => [None, None],
    };
    let send = |reply: Option<BorrowedFd>| {
        let descriptors = [
            (attached::REPLY, reply),
            (attached::DESCRIPTOR, named),
            (attached::MEM, mem.as_ref().map(AsFd::as_fd)),
            (attached::MAPS, maps.as_ref().map(AsFd::as_fd)),
        ];
        send(file, request, payload, descriptors)
    };

    let (family, style) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    // A reply makes a file readable, which another thread would take for an `rdma_cm` event.
    let unwatched = file.kind == Kind::Verbs || is_single_threaded();
    let reply_lock = unwatched.then(|| ReplyLock::take(file.opener)).flatten();
    if reply_lock.is_none()
        && let Ok((ours, theirs)) = net::socketpair(family, style, SocketFlags::CLOEXEC, None)
    {
        match send(Some(theirs.as_fd())) {
            // This user has too many descriptors in flight.
            Err(Errno::TOOMANYREFS) => {}
            sent => {
                sent?;
                drop((theirs, mem, maps));
                // A child forked meanwhile holds the other end, so only the file shows a death.
                wait(&mut [
                    PollFd::new(&ours, PollFlags::IN),
                    PollFd::new(&file.socket, PollFlags::empty()),
                ]);
                return receive(ours.as_fd(), buffer);
            }
        }
    }
    send(None)?;
    drop((mem, maps));
    // A message wakes only one sleeper in `recv`, and `await_event` may be another.
    let sole_sleeper = reply_lock.is_some() && file.kind == Kind::Verbs;
    await_on_file(file, request.tag, sole_sleeper)?;
    let (reply, answer) = receive(file.socket, buffer)?;
    if reply.signal_follows != 0 && reply_lock.is_some() {
        // The file must be readable by the time the call returns. A child may take the signal.
        let limit = Timespec {
            tv_sec: 1,
            tv_nsec: 0,
        };
        let _ = retry_on_intr(|| {
            poll(
                &mut [PollFd::new(&file.socket, PollFlags::IN)],
                Some(&limit),
            )
        });
    }
    Ok((reply, answer))
}

fn send(
    file: File,
    mut request: Request,
    payload: &[Part],
    descriptors: [(u32, Option<BorrowedFd>); 4],
) -> Result<()> {
    let (mut passed, mut count) = ([file.socket; 4], 0);
    for (bit, descriptor) in descriptors {
        if let Some(descriptor) = descriptor {
            request.attached |= bit;
            passed[count] = descriptor;
            count += 1;
        }
    }
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if count > 0 {
        control.push(SendAncillaryMessage::ScmRights(&passed[..count]));
    }
    let mut parts = [IoSlice::new(request.as_bytes()); 1 + MAX_PARTS];
    let parts = parts.get_mut(..=payload.len()).ok_or(Errno::INVAL)?;
    for (slot, part) in parts[1..].iter_mut().zip(payload) {
        // SAFETY: an `IoSlice` is an `iovec`, and these go to the kernel unread.
        *slot = unsafe { std::mem::transmute::<Part, IoSlice>(*part) };
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    loop {
        // Output buffers travel too, and nobody has written to them yet.
        match valgrind::unchecked(|| net::sendmsg(file.socket, parts, &mut control, flags)) {
            Err(Errno::AGAIN) => wait(&mut [PollFd::new(&file.socket, PollFlags::OUT)]),
            Err(Errno::INTR) => {}
            sent => return sent.map(drop),
        }
    }
}

/// Takes a reply that has come. If none has, the device is dead.
fn receive(socket: BorrowedFd, buffer: &mut [u8]) -> Result<(Reply, Answer)> {
    let mut reply = Reply::default();
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let mut parts = [reply.as_mut_bytes(), buffer].map(IoSliceMut::new);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let message = net::recvmsg(socket, &mut parts, &mut control, flags).or(Err(Errno::PIPE))?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let length = (message.bytes.checked_sub(size_of::<Reply>())).ok_or(Errno::PIPE)?;
    if message.flags.contains(ReturnFlags::TRUNC) {
        return Err(Errno::NOSPC);
    }
    let descriptor = descriptor.ok_or(Errno::MFILE);
    Ok((reply, Answer { length, descriptor }))
}

/// Waits until the reply with this tag is at the head of the file.
fn await_on_file(file: File, tag: u64, sole_sleeper: bool) -> Result<()> {
    let (mut other, mut pauses) = (0, 0);
    let flags = if sole_sleeper {
        RecvFlags::empty()
    } else {
        RecvFlags::DONTWAIT
    };
    loop {
        match peek(file, flags) {
            Ok(head) if head == tag => return Ok(()),
            Ok(0) => discard(file),
            Ok(head) if head != other => (other, pauses) = (head, 0),
            Ok(_) if pauses == PATIENCE => discard(file),
            Ok(_) => {
                pauses += 1;
                pause();
            }
            Err(Errno::AGAIN) => wait(&mut [PollFd::new(&file.socket, PollFlags::IN)]),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
}

/// The tag of the message at the head of the file.
fn peek(file: File, flags: RecvFlags) -> Result<u64> {
    let mut head = Reply::default();
    match net::recv(file.socket, head.as_mut_bytes(), flags | RecvFlags::PEEK)? {
        (0, _) => Err(Errno::PIPE),
        _ => Ok(head.tag),
    }
}

fn discard(file: File) {
    let _ = net::recv(file.socket, &mut [0_u8; 1], RecvFlags::DONTWAIT);
}

/// Signals do not end it: the device acts on a request whether or not anyone waits.
fn wait(descriptors: &mut [PollFd]) {
    // A process that may have no descriptors may not poll either, and must look again and again.
    if retry_on_intr(|| poll(descriptors, None)).is_err() {
        pause();
    }
}

/// Sleeps for a millisecond.
pub fn pause() {
    let _ = rustix::thread::nanosleep(&Timespec {
        tv_sec: 0,
        tv_nsec: 1_000_000,
    });
}
