//! A client's address space, which the device reads and writes.

use std::cell::Cell;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use super::maps::{self, Mapping};
use super::thread::threads_of;

pub struct Space {
    pub id: u32,
    /// Zero if the process is outside our pid namespace.
    pub pid: i32,
    /// Every copy starts at this page, which no other address space has.
    pub guard: u64,
    /// Whether it sees the same process ids as we do.
    pub shares_pids: bool,
    /// A live thread. The first one may end before the others, and its id then leads nowhere.
    thread: Cell<i32>,
    /// For when policy forbids `process_vm_writev`. The process opened them itself.
    mem: Option<File>,
    maps: Option<File>,
    gone: Cell<bool>,
}

impl Space {
    pub fn new(
        id: u32,
        pid: i32,
        shares_pids: bool,
        guard: u64,
        mem: Option<File>,
        maps: Option<File>,
    ) -> Self {
        Self {
            id,
            pid,
            guard,
            shares_pids,
            thread: pid.into(),
            mem,
            maps,
            gone: false.into(),
        }
    }

    pub fn own() -> Self {
        let guard = std::ptr::from_mut(Box::leak(Box::new(0_u8))).expose_provenance() as u64;
        let mem = File::options()
            .read(true)
            .write(true)
            .open("/proc/self/mem")
            .ok();
        Self::new(0, std::process::id() as i32, true, guard, mem, None)
    }

    pub fn thread(&self) -> i32 {
        self.thread.get()
    }

    /// Whether a copy has found that the process has exited or replaced its program.
    pub fn is_gone(&self) -> bool {
        self.gone.get()
    }

    pub fn is_alive(&self) -> bool {
        self.read(&[], &mut []);
        !self.is_gone()
    }

    /// Whether the device may copy at all.
    pub fn is_reachable(&self) -> bool {
        self.mem.is_some() || self.read(&[self.guard_piece()], &mut [0]) == 1
    }

    /// The mappings that cover `range`, up to its first hole. None if they cannot be read.
    pub fn mappings(&self, range: Range<u64>) -> Option<Vec<Mapping>> {
        let passed = (self.maps.as_ref()).and_then(|file| maps::covering(file, range.clone()));
        let through = |thread| {
            maps::covering(
                &File::open(format!("/proc/{thread}/maps")).ok()?,
                range.clone(),
            )
        };
        passed.or_else(|| threads_of(self.pid).find_map(through))
    }

    fn guard_piece(&self) -> RemoteIoVec {
        RemoteIoVec {
            base: self.guard as usize,
            len: 1,
        }
    }

    /// Runs a copy whose first byte is the guard's. None if `mem` has to serve instead.
    fn guarded(
        &self,
        remote: &[RemoteIoVec],
        mut copy: impl FnMut(Pid, &[RemoteIoVec]) -> nix::Result<usize>,
    ) -> Option<usize> {
        if self.is_gone() {
            return Some(0);
        }
        let remote = [&[self.guard_piece()], remote].concat();
        let mut others = std::iter::once(self.pid).flat_map(threads_of);
        let mut result = Err(Errno::EPERM);
        if self.pid != 0 {
            result = copy(Pid::from_raw(self.thread()), &remote);
        }
        while result == Err(Errno::ESRCH)
            && let Some(thread) = others.next()
        {
            self.thread.set(thread);
            result = copy(Pid::from_raw(thread), &remote);
        }
        match result {
            Ok(copied) => Some(copied.saturating_sub(1)),
            Err(Errno::ESRCH | Errno::EFAULT) => {
                self.gone.set(true);
                Some(0)
            }
            Err(_) => None,
        }
    }

    /// `mem`, if its address space lives.
    fn mem(&self) -> Option<&File> {
        let mem = self.mem.as_ref()?;
        self.gone.set(
            mem.read_at(&mut [0], self.guard)
                .is_ok_and(|length| length == 0),
        );
        (!self.is_gone()).then_some(mem)
    }

    /// `mem` ignores protection, as a debugger needs.
    fn allows(&self, piece: &RemoteIoVec, writing: bool) -> bool {
        let range = piece.base as u64..(piece.base as u64).saturating_add(piece.len as u64);
        let allows = |it: &Mapping| if writing { it.writable } else { it.readable };
        self.id == 0
            || self
                .mappings(range)
                .is_none_or(|mappings| mappings.iter().all(allows))
    }

    /// Returns how many bytes it read before a fault.
    pub fn read(&self, remote: &[RemoteIoVec], buffer: &mut [u8]) -> usize {
        let copy = |pid, remote: &[RemoteIoVec]| {
            process_vm_readv(
                pid,
                &mut [IoSliceMut::new(&mut [0]), IoSliceMut::new(buffer)],
                remote,
            )
        };
        if let Some(copied) = self.guarded(remote, copy) {
            return copied;
        }
        let Some(mem) = self.mem() else { return 0 };
        let mut copied = 0;
        for piece in remote {
            let Some(part) = buffer.get_mut(copied..copied + piece.len) else {
                break;
            };
            if !self.allows(piece, false) || mem.read_exact_at(part, piece.base as u64).is_err() {
                break;
            }
            copied += piece.len;
        }
        copied
    }

    /// Writes the parts in order, and returns how many bytes it wrote before a fault.
    pub fn write(&self, remote: &[RemoteIoVec], parts: &[&[u8]]) -> usize {
        let guard_byte: &[u8] = &[0];
        let local: Vec<_> = std::iter::once(&guard_byte)
            .chain(parts)
            .map(|part| IoSlice::new(part))
            .collect();
        if let Some(copied) =
            self.guarded(remote, |pid, remote| process_vm_writev(pid, &local, remote))
        {
            return copied;
        }
        let Some(mem) = self.mem() else { return 0 };
        let (mut parts, mut part, mut copied) = (parts.iter(), &[][..], 0);
        for piece in remote.iter().take_while(|piece| self.allows(piece, true)) {
            let mut done = 0;
            while done < piece.len {
                if part.is_empty() {
                    let Some(next) = parts.next() else {
                        return copied;
                    };
                    part = next;
                }
                let (now, later) = part.split_at(part.len().min(piece.len - done));
                if mem.write_all_at(now, (piece.base + done) as u64).is_err() {
                    return copied;
                }
                (part, done, copied) = (later, done + now.len(), copied + now.len());
            }
        }
        copied
    }
}
