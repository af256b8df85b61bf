//! Completion channels and files of asynchronous events. Each is a pipe that libibverbs reads.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::stat::fstat;
use rustc_hash::FxHashMap;

use crate::Result;

/// In an epoll token: the rest is the inode of an event file.
pub const TOKEN: u64 = 1 << 63;

/// An `ib_uverbs_async_event_desc`. A completion event is its first word.
type Event = [u64; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Completion,
    Async,
}

pub struct EventFile {
    pub kind: EventKind,
    context: u32,
    pipe: File,
    /// What the pipe has no room for.
    backlog: RefCell<VecDeque<Event>>,
    epoll: Rc<Epoll>,
    inode: u64,
}

impl EventFile {
    fn size(&self) -> usize {
        if self.kind == EventKind::Completion {
            8
        } else {
            16
        }
    }

    fn push(&self, event: Event) {
        self.backlog.borrow_mut().push_back(event);
        if self.backlog.borrow().len() == 1 && !self.flush() {
            self.wait_for(EpollFlags::EPOLLOUT);
        }
    }

    fn wait_for(&self, flags: EpollFlags) {
        let _ = self
            .epoll
            .modify(&self.pipe, &mut EpollEvent::new(flags, TOKEN | self.inode));
    }

    /// False if the pipe is full.
    fn flush(&self) -> bool {
        let mut backlog = self.backlog.borrow_mut();
        while !backlog.is_empty() {
            // A write of up to PIPE_BUF is whole or nothing.
            let count = backlog.len().min(libc::PIPE_BUF / self.size());
            let words = backlog
                .iter()
                .take(count)
                .flat_map(|event| &event[..self.size() / 8]);
            let bytes: Vec<u8> = words.flat_map(|word| word.to_ne_bytes()).collect();
            if (&self.pipe)
                .write(&bytes)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
            {
                return false;
            }
            backlog.drain(..count);
        }
        true
    }

    /// Takes back the unread events of one object, and returns how many there were.
    fn retract(&self, element: u64) -> u32 {
        let (mut unread, path) = (
            Vec::new(),
            format!("/proc/self/fd/{}", self.pipe.as_raw_fd()),
        );
        if let Ok(mut reader) = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
        {
            // It ends with EAGAIN, having read everything.
            let _ = reader.read_to_end(&mut unread);
        }
        let mut backlog = self.backlog.borrow_mut();
        for bytes in unread.chunks_exact(self.size()).rev() {
            let mut words = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| u64::from_ne_bytes(word));
            backlog.push_front([(); 2].map(|()| words.next().unwrap_or(0)));
        }
        let before = backlog.len();
        backlog.retain(|[of, _]| *of != element);
        let retracted = before - backlog.len();
        drop(backlog);
        if !self.flush() {
            self.wait_for(EpollFlags::EPOLLOUT);
        }
        retracted as u32
    }
}

/// Where one object's events of one kind go.
pub struct Events {
    file: Option<Rc<EventFile>>,
    /// The address by which the program knows the object.
    element: u64,
    raised: Cell<u32>,
}

impl Events {
    pub fn new(file: Option<Rc<EventFile>>, element: u64) -> Self {
        Self {
            file,
            element,
            raised: Cell::new(0),
        }
    }

    pub(super) fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn raise(&self, event_type: u32) {
        if let Some(file) = &self.file {
            self.raised.set(self.raised.get().wrapping_add(1));
            file.push([self.element, zerocopy::transmute!([event_type, 0])]);
        }
    }

    /// The object is being destroyed. Returns how many of its events the program has read.
    pub(super) fn retract(&self) -> u32 {
        let file = self.file.as_ref().filter(|_| self.raised.get() != 0);
        (self.raised.get()).wrapping_sub(file.map_or(0, |file| file.retract(self.element)))
    }
}

pub struct EventFiles {
    epoll: Rc<Epoll>,
    by_inode: FxHashMap<u64, Rc<EventFile>>,
}

impl EventFiles {
    pub fn new(epoll: Rc<Epoll>) -> Self {
        Self {
            epoll,
            by_inode: FxHashMap::default(),
        }
    }

    /// Also returns the end that the program reads.
    pub fn create(&mut self, context: u32, kind: EventKind) -> Result<(Rc<EventFile>, OwnedFd)> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let inode = fstat(&writer)?.st_ino;
        // The closing of the other end is always reported.
        self.epoll
            .add(&writer, EpollEvent::new(EpollFlags::empty(), TOKEN | inode))?;
        let (pipe, epoll) = (writer.into(), self.epoll.clone());
        let file = Rc::new(EventFile {
            kind,
            context,
            pipe,
            backlog: RefCell::default(),
            epoll,
            inode,
        });
        self.by_inode.insert(inode, file.clone());
        Ok((file, reader))
    }

    /// The file that a descriptor of the context's program is open on.
    pub fn behind(&self, context: u32, descriptor: impl AsFd) -> Option<Rc<EventFile>> {
        let file = self.by_inode.get(&fstat(descriptor).ok()?.st_ino)?;
        (file.context == context).then(|| file.clone())
    }

    pub fn on_ready(&mut self, token: u64, flags: EpollFlags) {
        let Some(file) = self.by_inode.get(&(token & !TOKEN)) else {
            return;
        };
        if flags.contains(EpollFlags::EPOLLERR) {
            let _ = self.epoll.delete(&file.pipe);
            file.backlog.take();
            self.by_inode.remove(&(token & !TOKEN));
        } else if file.flush() {
            file.wait_for(EpollFlags::empty());
        }
    }

    pub(super) fn forget(&mut self, context: u32) {
        self.by_inode.retain(|_, file| file.context != context);
    }
}
