//! Starts the device's process where the program cannot see it.
//!
//! Our child sends no SIGCHLD and is hidden from `wait` and from tracers. It would lose that by
//! `execve`, so it only makes the grandchild that becomes the device, and ends. Both borrow this
//! thread's memory while it sleeps, as after `vfork`, so the cost does not grow with the program.
//! The device itself drops the rest of what it inherits.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;
use std::ptr::{from_ref, null};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use ferroce_wire::launch::{COMMAND, SUBCOMMAND};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::errno::last_errno;
use crate::scratch::Pages;
use crate::stack_path::Path;
use crate::{settings, valgrind};

const STACK: usize = 64 << 10;

type Main = extern "C" fn(*mut c_void) -> c_int;

unsafe extern "C" {
    /// `clone` by its other name: sanitizers intercept the first, and take it for a fork.
    fn __clone(main: Main, stack: *mut c_void, flags: c_int, argument: *mut c_void, ...) -> c_int;
}

struct Launch<'a> {
    address: &'a SocketAddrUnix,
    command: Path,
    /// Of the child or the grandchild.
    errno: AtomicI32,
}

impl Launch<'_> {
    fn fail(&self, errno: Errno) -> c_int {
        self.errno.store(errno.raw_os_error(), Relaxed);
        0
    }

    /// Runs `main` in a new process, and returns once that has ended or called `execve`.
    fn spawn(&self, main: Main) -> Result<Pid> {
        let mut stack = Pages::new(STACK)?;
        let top = stack.bytes().as_mut_ptr_range().end;
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_UNTRACED;
        // SAFETY: the stack and `self` outlive the process's use of them, since we sleep until then.
        let pid = unsafe { __clone(main, top.cast(), flags, from_ref(self).cast_mut().cast()) };
        Pid::from_raw(pid.max(0)).ok_or_else(last_errno)
    }
}

/// Returns once the device listens. EADDRINUSE means that somebody else was first.
pub fn start(address: &SocketAddrUnix) -> Result<()> {
    let launch = Launch {
        address,
        command: Path::join(&[settings::get().folder, b"/", COMMAND.as_bytes()])?,
        errno: AtomicI32::new(0),
    };
    // The program's handlers must not run in processes that share its memory.
    let mask = set_signal_mask(u64::MAX);
    let started = launch.spawn(child).map(reap);
    set_signal_mask(mask);
    match launch.errno.into_inner() {
        0 => started,
        errno => Err(Errno::from_raw_os_error(errno)),
    }
}

extern "C" fn child(launch: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes itself.
    let launch = unsafe { &*launch.cast::<Launch>() };
    let _ = process::setsid();
    match launch.spawn(grandchild) {
        Ok(failed) if launch.errno.load(Relaxed) != 0 => reap(failed),
        Ok(_) => {}
        Err(errno) => return launch.fail(errno),
    }
    0
}

extern "C" fn grandchild(launch: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes itself.
    let launch = unsafe { &*launch.cast::<Launch>() };
    let listening = listen(launch.address);
    if valgrind::is_running() {
        // There the child is a whole fork, whose exit would print a second report.
        let _ = process::getppid().map(|child| process::kill_process(child, Signal::KILL));
    }
    if let Err(errno) = listening {
        return launch.fail(errno);
    }
    let arguments = [c"ferroce".as_ptr(), SUBCOMMAND.as_ptr(), null()];
    let variable = settings::get().device_variable.as_ref();
    let environment = [variable.map_or(null(), Path::as_ptr), null()];
    // SAFETY: a C string, and two lists of them that end with null.
    unsafe {
        libc::syscall(
            libc::SYS_execve,
            launch.command.as_ptr(),
            arguments.as_ptr(),
            environment.as_ptr(),
        )
    };
    launch.fail(last_errno())
}

/// Makes the listener standard input. It is never among the program's descriptors, where a
/// `fork` on another thread would keep it open after the device has gone.
fn listen(address: &SocketAddrUnix) -> Result<()> {
    for stream in 0..3 {
        // SAFETY: this process has its own copy of the descriptors, and runs nothing that uses them.
        unsafe { libc::syscall(libc::SYS_close, stream) };
    }
    let listener = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
    net::bind(&listener, address)?;
    net::listen(&listener, libc::SOMAXCONN)?;
    let _standard_input = listener.into_raw_fd();
    Ok(())
}

fn reap(child: Pid) {
    let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
    let _ = retry_on_intr(|| process::waitpid(Some(child), any_kind));
}

/// Returns the old mask. libc's own call would leave its cancellation signal open.
fn set_signal_mask(mask: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: both sets have the size that is passed.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            &raw const mask,
            &raw mut old,
            size_of::<u64>(),
        )
    };
    old
}
