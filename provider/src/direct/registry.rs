//! How a QP is found by its number.
//!
//! Each QP holds a byte-range lock on the device file, within a window that its number selects.
//! The lock's start and length spell out where its record is. Such a lock belongs to the open
//! device, as the QP does: it ends with it, whatever happens to the process, and takes no file,
//! descriptor or answer from the peer.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nix::fcntl::{FcntlArg, fcntl};

use super::arena::ALIGNMENT;
use super::os::device_file;
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::locked;

const WINDOW_BITS: u32 = 42;
const DESCRIPTOR_BITS: u32 = 19;
/// Higher numbers have no window, and rxe gives out none.
pub const QP_NUMBERS: u32 = 1 << (63 - WINDOW_BITS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Whereabouts {
    /// The context's helper thread, and the descriptor of its arena.
    pub thread: u32,
    pub descriptor: u32,
    pub record: u64,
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
        require!(
            at.descriptor >> DESCRIPTOR_BITS == 0,
            EMFILE,
            "the process has too many descriptors"
        );
        let mut lock = window(qp_num, libc::F_WRLCK)?;
        lock.l_start |= i64::from(at.thread) << DESCRIPTOR_BITS | i64::from(at.descriptor);
        lock.l_len = (at.record / ALIGNMENT) as i64;
        fcntl(device_file(&self.kernel), FcntlArg::F_OFD_SETLK(&lock))?;
        locked(&self.own).insert(qp_num, at);
        Ok(())
    }

    pub fn unlist(&self, qp_num: u32) {
        if let (Some(_), Ok(all)) = (
            locked(&self.own).remove(&qp_num),
            window(qp_num, libc::F_UNLCK),
        ) {
            // A lock that stayed would lead to a closed record.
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
            i32::from(lock.l_type) != libc::F_UNLCK,
            ENOENT,
            "the peer has not switched the direct path on, or has left it"
        );
        let spelled = lock.l_start as u64 % (1 << WINDOW_BITS);
        Ok(Whereabouts {
            thread: (spelled >> DESCRIPTOR_BITS) as u32,
            descriptor: (spelled % (1 << DESCRIPTOR_BITS)) as u32,
            record: (lock.l_len as u64).saturating_mul(ALIGNMENT),
        })
    }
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
