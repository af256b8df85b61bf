//! What the direct device needs of the kernel, which a container or a seccomp filter may forbid.

use anyhow::{Result, anyhow};
use nix::{
    sys::{
        memfd::{MFdFlags, memfd_create},
        socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socket},
        uio::{RemoteIoVec, process_vm_readv},
    },
    unistd::getpid,
};
use std::{fs::File, io::IoSliceMut, os::fd::AsRawFd};

pub const FIX: &str = "allow that, or run programs in a guest: ferroce sandbox -- CMD";

/// Fails with the first thing that is forbidden.
pub fn check() -> Result<()> {
    let needs = |what: &str, outcome: nix::Result<()>| {
        outcome.map_err(|errno| anyhow!("the direct device needs {what}, and gets {errno}"))
    };
    needs("abstract Unix sockets", abstract_socket())?;
    let memory = memfd_create(c"ferroce", MFdFlags::MFD_ALLOW_SEALING);
    needs("memfd_create", memory.map(drop))?;
    let mem = File::options()
        .read(true)
        .write(true)
        .open("/proc/self/mem");
    match mem {
        Ok(_) => Ok(()),
        Err(_) => needs(
            "either a writable /proc/self/mem or process_vm_readv",
            copy_between_processes(),
        ),
    }
}

fn abstract_socket() -> nix::Result<()> {
    let socket = socket(
        AddressFamily::Unix,
        SockType::SeqPacket,
        SockFlag::empty(),
        None,
    )?;
    // The kernel picks an abstract name.
    bind(socket.as_raw_fd(), &UnixAddr::new_unnamed())
}

/// The call that moves data quickly. Without it the device goes through `/proc/PID/mem`.
pub fn copy_between_processes() -> nix::Result<()> {
    let byte = 0_u8;
    let from = RemoteIoVec {
        base: (&raw const byte).expose_provenance(),
        len: 1,
    };
    process_vm_readv(getpid(), &mut [IoSliceMut::new(&mut [0])], &[from]).map(drop)
}
