//! `write` on an `rdma_cm` file.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferroce_abi::cm::{CreateId, Event, Header, MigrateId, SetOption, command, event};
use ferroce_wire::kind;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use crate::call::{call, part};
use crate::errno::last_errno;
use crate::file::File;
use crate::scratch::with_buffer;
use crate::{event_reader, settings};

/// More than any command or option needs.
const MAX_LENGTH: usize = 512;

/// Set once this process has looked at `rdma_cm`, as librdmacm does before its first command.
static IN_USE: AtomicBool = AtomicBool::new(false);

pub fn expect_commands() {
    IN_USE.store(true, Relaxed);
}

/// The bytes, if they have the shape of a command. This spares other writes a system call.
///
/// # Safety
///
/// These are the arguments of a `write`.
pub unsafe fn as_command<'a>(bytes: *const u8, length: usize) -> Option<&'a [u8]> {
    let sized = (size_of::<Header>()..=MAX_LENGTH).contains(&length) && length.is_multiple_of(4);
    if !IN_USE.load(Relaxed) || !sized || bytes.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    let written = unsafe { std::slice::from_raw_parts(bytes, length) };
    let (header, body) = Header::read_from_prefix(written).ok()?;
    (header.cmd < 256 && usize::from(header.r#in) == body.len()).then_some(written)
}

/// A cancelled thread unwinds through this, so nothing here has a destructor.
///
/// # Safety
///
/// The addresses in the command are null, or those of the caller's buffers.
pub unsafe fn write(file: File, written: &[u8]) -> Result<()> {
    let (header, body) = Header::read_from_prefix(written).or(Err(Errno::INVAL))?;
    let waits =
        header.cmd == command::GET_EVENT && !fcntl_getfl(file.socket)?.contains(OFlags::NONBLOCK);
    // SAFETY: the caller's promise.
    let submit = |kind| unsafe { submit(file, kind, &header, body, written) };
    if waits {
        event_reader::note(file);
    } else if header.cmd == command::DESTROY_ID
        && let Some(done) = event_reader::give_time(file, || submit(kind::WRITE_KEEPING_EVENTS))
    {
        return done;
    }
    loop {
        let result = match submit(kind::WRITE) {
            Err(Errno::AGAIN) if waits => match await_event(file) {
                // Its number may be another file's by now.
                Ok(()) if File::recognise(file.socket).is_none() => Err(Errno::BADF),
                Ok(()) => continue,
                failed => failed,
            },
            Ok(()) if header.cmd == command::MIGRATE_ID => refresh_old_file(body),
            done => done,
        };
        return match result {
            Err(errno) if waits && errno != Errno::INTR => Err(outlast_close(file, errno)),
            done => done,
        };
    }
}

/// The kernel's wait goes on when another thread closes the file, and `rping` relies on that as it
/// exits. Ours is several system calls, of which the later ones fail.
fn outlast_close(file: File, errno: Errno) -> Errno {
    if File::recognise(file.socket).is_some() {
        return errno;
    }
    // SAFETY: it takes nothing. It is a cancellation point, as the kernel's wait is.
    unsafe { libc::pause() };
    Errno::INTR
}

/// The file that an id has left must not stay readable for the events that went with it. Any
/// call on it, even one that is refused, brings it up to date.
fn refresh_old_file(body: &[u8]) -> Result<()> {
    let (migration, _) = MigrateId::read_from_prefix(body).or(Err(Errno::INVAL))?;
    // SAFETY: the caller named it in this call, and the device found it open.
    if let Some(old) = File::recognise(unsafe { BorrowedFd::borrow_raw(migration.fd) }) {
        let _ = call(old, kind::WRITE, &[], &mut []);
    }
    Ok(())
}

/// # Safety
///
/// As for [`write`].
unsafe fn submit(
    file: File,
    kind: u32,
    header: &Header,
    body: &[u8],
    written: &[u8],
) -> Result<()> {
    let option = match SetOption::read_from_prefix(body) {
        Ok((option, _)) if header.cmd == command::SET_OPTION => part(
            option.optval as usize,
            MAX_LENGTH.min(option.optlen as usize),
        ),
        _ => part(0, 0),
    };
    let parts = [
        part(written.as_ptr().expose_provenance(), written.len()),
        option,
    ];
    with_buffer(header.out.into(), |buffer| {
        let length = call(file, kind, &parts, buffer)?.length;
        let reply = &buffer[..length];
        if reply.is_empty() {
            return Ok(());
        }
        if header.cmd == command::GET_EVENT {
            explain(reply);
        }
        let response: *mut u8 = with_exposed_provenance_mut(response(header, body)?);
        // SAFETY: the caller's promise, and the reply is no longer than the command allows.
        unsafe { response.copy_from(reply.as_ptr(), reply.len()) };
        Ok(())
    })
}

/// Where the reply belongs, for a command that has one.
fn response(header: &Header, body: &[u8]) -> Result<usize> {
    let offset = match header.cmd {
        command::CREATE_ID => offset_of!(CreateId, response),
        _ => 0,
    };
    let address = field::<usize>(body, offset).ok_or(Errno::INVAL)?;
    (address != 0).then_some(address).ok_or(Errno::FAULT)
}

fn field<T: FromBytes>(bytes: &[u8], offset: usize) -> Option<T> {
    Some(T::read_from_prefix(bytes.get(offset..)?).ok()?.0)
}

fn explain(reply: &[u8]) {
    if field(reply, offset_of!(Event, event)) == Some(event::ADDR_ERROR) {
        settings::log(
            "rdma_resolve_addr: the direct device reaches only this host's own addresses; \
             for another host use a kernel device (`ferroce run --kernel`)",
        );
    }
}

/// Sleeps as the kernel's own wait does. libc's `recv` is a cancellation point, and unlike `poll`
/// it goes on after a signal whose handler has `SA_RESTART`.
fn await_event(file: File) -> Result<()> {
    let (socket, mut byte) = (file.socket.as_raw_fd(), 0_u8);
    // SAFETY: there is room for the one byte.
    match unsafe { libc::recv(socket, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
        // The next request reports a dead device.
        -1 if last_errno() != Errno::CONNRESET => Err(last_errno()),
        _ => Ok(()),
    }
}
