//! Opening and closing a device file, and starting the device if none is running.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferroce_wire::{self as wire, kind};
use rustix::io::{Errno, Result, ioctl_fionbio};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::call::{self, call};
use crate::file::{self, File, Kind};
use crate::{launch, settings, space};

/// Each but the first few waits a millisecond for somebody else's device to start or to exit.
const ATTEMPTS: u32 = 10_000;
/// A device of ours that exits unused this often cannot run here.
const STARTS: u32 = 5;
/// One that is exiting hangs up once. One that does so this often has no descriptor left.
const HANG_UPS: u32 = 20;

/// Spares the `close` of other processes a system call.
static HAS_OPENED: AtomicBool = AtomicBool::new(false);

pub fn open(kind: Kind, flags: c_int) -> Result<OwnedFd> {
    let (version, user, job) = (wire::VERSION, geteuid().as_raw(), settings::get().job);
    let device = file::address(format_args!("ferroce/device/{version}/{user}/{job:x}"))?;
    let (mut starts, mut hang_ups) = (0, 0);
    HAS_OPENED.store(true, Relaxed);
    for _ in 0..ATTEMPTS {
        match connect(&device, kind, flags) {
            Err(Errno::CONNREFUSED) if starts == STARTS => break,
            Err(Errno::CONNREFUSED) => match launch::start(&device) {
                Ok(()) => starts += 1,
                Err(Errno::ADDRINUSE) => call::pause(),
                Err(errno) => {
                    settings::log("cannot start the direct device: `ferroce doctor` says why");
                    return Err(errno);
                }
            },
            Err(Errno::AGAIN) => call::pause(),
            Err(errno) if errno == kind.gone() && hang_ups == HANG_UPS => {
                settings::log("the direct device has too many open files; see `ulimit -Hn`");
                return Err(Errno::NFILE);
            }
            Err(errno) if errno == kind.gone() => {
                hang_ups += 1;
                call::pause();
            }
            done => return done,
        }
    }
    settings::log("the direct device does not answer: `ferroce doctor` says why");
    Err(Errno::NODEV)
}

fn connect(device: &SocketAddrUnix, kind: Kind, flags: c_int) -> Result<OwnedFd> {
    // Until its owner is known, a full backlog must not hold us.
    let mut options = SocketFlags::NONBLOCK;
    options.set(SocketFlags::CLOEXEC, flags & libc::O_CLOEXEC != 0);
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, options, None)?;
    let file = File::mark(socket.as_fd(), kind)?;
    greet(file, device)?;
    ioctl_fionbio(&socket, flags & libc::O_NONBLOCK != 0)?;
    Ok(socket)
}

fn greet(file: File, device: &SocketAddrUnix) -> Result<()> {
    net::connect(file.socket, device)?;
    if space::peer(file.socket)?.uid != geteuid().as_raw() {
        settings::log(
            "another user holds the direct device's address: use `ferroce run --private`",
        );
        return Err(Errno::ACCESS);
    }
    let request = match file.kind {
        Kind::Verbs => kind::OPEN_VERBS,
        Kind::Cm => kind::OPEN_CM,
    };
    call(file, request, &[], &mut []).map(drop)
}

/// The address of the device, if `file` gives an open `uverbs0`.
pub fn device_behind<'a>(file: impl FnOnce() -> Option<File<'a>>) -> Option<SocketAddrUnix> {
    let file = HAS_OPENED
        .load(Relaxed)
        .then(file)?
        .filter(|file| file.kind == Kind::Verbs)?;
    net::getpeername(file.socket).ok()??.try_into().ok()
}

/// The kernel destroys a context inside its last `close`, and the program may then free its
/// buffers. The device has done the same by the time it answers a later connection.
pub fn await_release(device: &SocketAddrUnix) {
    let options = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    call::uncancelled(|| {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, options, None).ok()?;
        greet(
            File {
                socket: socket.as_fd(),
                kind: Kind::Verbs,
                opener: space::id().ok()?,
            },
            device,
        )
        .ok()
    });
}
