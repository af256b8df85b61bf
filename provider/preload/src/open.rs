//! Opening a device file, and starting the device if none is running.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};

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

pub fn open(kind: Kind, flags: c_int) -> Result<OwnedFd> {
    let (version, user, job) = (wire::VERSION, geteuid().as_raw(), settings::get().job);
    let device = file::address(format_args!("ferroce/device/{version}/{user}/{job:x}"))?;
    let mut starts = 0;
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
            Err(errno) if errno == Errno::AGAIN || errno == kind.gone() => call::pause(),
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
    net::connect(&socket, device)?;
    if space::peer(file)?.uid != geteuid().as_raw() {
        settings::log(
            "another user holds the direct device's address: use `ferroce run --private`",
        );
        return Err(Errno::ACCESS);
    }
    let request = match kind {
        Kind::Verbs => kind::OPEN_VERBS,
        Kind::Cm => kind::OPEN_CM,
    };
    call(file, request, &[], &mut [])?;
    ioctl_fionbio(&socket, flags & libc::O_NONBLOCK != 0)?;
    Ok(socket)
}
