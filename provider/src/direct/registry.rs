//! How a QP is found by its number.
//!
//! Each QP holds a byte-range lock on the device file, within a window that its number selects.
//! The lock's start and length spell out where its record is. Such a lock belongs to the open
//! device, as the QP does: it ends with it, whatever happens to the process, and takes no file,
//! descriptor or answer from the peer.
//!
//! The window of QP 0, which is never an RC QP, has a shared lock for each context. By that one
//! an importer of the open device finds its opener.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nix::fcntl::{FcntlArg, fcntl};

use super::arena::{ALIGNMENT, errno};
use super::os::device_file;
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::locked;

const WINDOW_BITS: u32 = 42;
const DESCRIPTOR_BITS: u32 = 19;
const OPENERS: u32 = 0;
/// Higher numbers have no window, and rxe gives out none.
pub const QP_NUMBERS: u32 = 1 << (63 - WINDOW_BITS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Whereabouts {
    /// The context's helper thread, and the descriptor of its arena.
    pub thread: u32,
    pub descriptor: u32,
    pub record: u64,
}

pub struct Opener {
    pub process: u32,
    pub descriptor: u32,
    pub namespace: u64,
}

pub struct Registry {
    kernel: Kernel,
    /// The kernel does not show us our own locks.
    own: Mutex<BTreeMap<u32, Whereabouts>>,
}

impl Registry {
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            own: Mutex::default(),
        }
    }

    pub fn list(&self, qp_num: u32, at: Whereabouts) -> Result<()> {
        let lock = window(qp_num, libc::F_WRLCK)?;
        self.hold(lock, at.thread, at.descriptor, at.record / ALIGNMENT)?;
        locked(&self.own).insert(qp_num, at);
        Ok(())
    }

    pub fn unlist(&self, qp_num: u32) {
        if locked(&self.own).remove(&qp_num).is_some() {
            self.release(qp_num);
        }
    }

    pub fn list_opener(&self, opener: Opener) -> Result<()> {
        let lock = window(OPENERS, libc::F_RDLCK)?;
        self.hold(lock, opener.process, opener.descriptor, opener.namespace)
    }

    pub fn unlist_opener(&self) {
        self.release(OPENERS);
    }

    fn hold(&self, mut lock: libc::flock, thread: u32, descriptor: u32, length: u64) -> Result<()> {
        require!(
            descriptor >> DESCRIPTOR_BITS == 0,
            EMFILE,
            "the process has too many descriptors"
        );
        lock.l_start |= i64::from(thread) << DESCRIPTOR_BITS | i64::from(descriptor);
        lock.l_len = length as i64;
        fcntl(device_file(&self.kernel), FcntlArg::F_OFD_SETLK(&lock))?;
        Ok(())
    }

    fn release(&self, number: u32) {
        if let Ok(all) = window(number, libc::F_UNLCK) {
            // A lock that stayed would lead to something closed.
            let _ = fcntl(device_file(&self.kernel), FcntlArg::F_OFD_SETLK(&all));
        }
    }

    pub fn find(&self, qp_num: u32) -> Result<Whereabouts> {
        if let Some(&at) = locked(&self.own).get(&qp_num) {
            return Ok(at);
        }
        let mut lock = window(qp_num, libc::F_WRLCK)?;
        fcntl(device_file(&self.kernel), FcntlArg::F_OFD_GETLK(&mut lock))?;
        require!(
            qp_num != OPENERS && i32::from(lock.l_type) != libc::F_UNLCK,
            ENOENT,
            "the peer has not switched the direct path on, or has left it"
        );
        let (thread, descriptor) = spelled_by(lock.l_start as u64);
        Ok(Whereabouts {
            thread,
            descriptor,
            record: (lock.l_len as u64).saturating_mul(ALIGNMENT),
        })
    }
}

/// The context that opened this imported device, if it has the direct path on.
pub fn opener(kernel: &Kernel) -> Result<Option<Opener>> {
    let mut lock = window(OPENERS, libc::F_WRLCK)?;
    fcntl(device_file(kernel), FcntlArg::F_GETLK(&mut lock))?;
    if i32::from(lock.l_type) == libc::F_UNLCK {
        return Ok(None);
    }
    // Only this file says which locks belong to one open device. Each ends with its two bounds.
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", kernel.descriptor()));
    Ok(info.map_err(errno)?.lines().find_map(|line| {
        let mut words = line.strip_prefix("lock:")?.rsplit(' ').map(str::parse);
        let (last, start): (u64, u64) = (words.next()?.ok()?, words.next()?.ok()?);
        let (process, descriptor) = spelled_by(start);
        (start >> WINDOW_BITS == OPENERS.into()).then(|| Opener {
            process,
            descriptor,
            namespace: last.wrapping_sub(start).wrapping_add(1),
        })
    }))
}

/// The thread and the descriptor in a lock's start.
fn spelled_by(start: u64) -> (u32, u32) {
    let spelled = start % (1 << WINDOW_BITS);
    (
        (spelled >> DESCRIPTOR_BITS) as u32,
        (spelled % (1 << DESCRIPTOR_BITS)) as u32,
    )
}

fn window(qp_num: u32, kind: i32) -> Result<libc::flock> {
    require!(
        qp_num < QP_NUMBERS,
        ENOENT,
        "there is no QP {qp_num} on this device"
    );
    let (l_start, l_len) = (i64::from(qp_num) << WINDOW_BITS, 1 << WINDOW_BITS);
    Ok(libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start,
        l_len,
        l_pid: 0,
    })
}
