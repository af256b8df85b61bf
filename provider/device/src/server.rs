//! The loop: accepts files, answers their requests, and lets the card work in between.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferroce_wire::{self as wire, Doorbell, Reply, Request, attached, kind, need};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{
    Backlog, UnixAddr, getpeername, getsockname, getsockopt, listen, setsockopt, sockopt,
};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use crate::Result;
use crate::card::Card;
use crate::card::events::{self, EventFiles};
use crate::cm::{self, Cm, FileId};
use crate::os::socket::{self, Received};
use crate::os::{file_mapping, space::Space};
use crate::spin::Spin;
use crate::uverbs::{self, Caller, Refusal, Results, VerbsFile};

/// How long the device outlives its last file. Programs open it, close it and open it again.
const LINGER: Duration = Duration::from_millis(100);
const LISTENER: u64 = 0;
const TIMER: u64 = 1;

enum Role {
    New,
    Verbs(VerbsFile),
    Cm {
        /// Whether the file has the message that makes it readable.
        signalled: bool,
        /// The address of the program's end.
        client: Option<UnixAddr>,
    },
}

struct File {
    socket: OwnedFd,
    role: Role,
}

struct Server {
    listener: OwnedFd,
    epoll: Rc<Epoll>,
    files: FxHashMap<FileId, File>,
    last_file: FileId,
    last_space: u32,
    /// Closed when there is no other descriptor with which to turn a client away.
    spare: Option<OwnedFd>,
    card: Card,
    cm: Cm,
}

/// Runs the device on a bound socket, until nobody has had it open for a moment.
pub fn serve(listener: OwnedFd) -> io::Result<()> {
    // The limits are those of whichever program came first, and every program's files count.
    for resource in [
        Resource::RLIMIT_NOFILE,
        Resource::RLIMIT_FSIZE,
        Resource::RLIMIT_AS,
    ] {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, hard, hard)?;
    }
    SigSet::from_iter([Signal::SIGPIPE, Signal::SIGXFSZ]).thread_block()?;
    file_mapping::survive_truncation()?;
    // The default slack would add 50 us to every short timer.
    nix::sys::prctl::set_timerslack(1000)?;
    fcntl(&listener, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    setsockopt(&listener, sockopt::PassCred, &true)?;
    listen(&listener, Backlog::MAXCONN)?;

    let epoll = Rc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
    epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
    let card = Card::new(EventFiles::new(epoll.clone()))?;
    card.announce_life()?;
    let spare = epoll.0.try_clone().ok();
    let files = FxHashMap::default();
    Ok(Server {
        listener,
        epoll,
        files,
        last_file: TIMER,
        last_space: 0,
        spare,
        card,
        cm: Cm::default(),
    }
    .run()?)
}

impl Server {
    fn run(mut self) -> Result<()> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        self.epoll.add(
            &timer,
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER),
        )?;
        let (mut buffer, mut events) = (vec![0; wire::MAX_MESSAGE], [EpollEvent::empty(); 64]);
        let (mut alarm, mut exit, mut spin) = (None::<Instant>, None, Spin::default());
        loop {
            exit = self
                .files
                .is_empty()
                .then(|| exit.unwrap_or_else(|| Instant::now() + LINGER));
            let deadline = [self.card.next_deadline(), self.cm.next_deadline(), exit]
                .into_iter()
                .flatten()
                .min();
            if let Some(deadline) =
                deadline.filter(|&it| !self.card.is_busy() && alarm.is_none_or(|set| it < set))
            {
                let wait = deadline
                    .saturating_duration_since(Instant::now())
                    .max(Duration::from_nanos(1));
                timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
                alarm = Some(deadline);
            }
            let timeout = if self.card.is_busy() || spin.goes_on() {
                EpollTimeout::ZERO
            } else {
                EpollTimeout::NONE
            };
            let count = match self.epoll.wait(&mut events, timeout) {
                Err(Errno::EINTR) => 0,
                count => count?,
            };
            for event in &events[..count] {
                match event.data() {
                    LISTENER => self.accept(),
                    TIMER => alarm = None,
                    token if token & events::TOKEN != 0 => {
                        self.card.event_files.on_ready(token, event.events())
                    }
                    // At once, since a `close` waits for this by making a later connection.
                    file if event.events().contains(EpollFlags::EPOLLHUP) => {
                        while self.files.contains_key(&file) {
                            self.read(file, &mut buffer);
                        }
                    }
                    file => {
                        self.read(file, &mut buffer);
                        spin.note_message();
                    }
                }
            }
            self.card.work();
            if self
                .cm
                .next_deadline()
                .is_some_and(|deadline| deadline <= Instant::now())
            {
                self.cm.expire(Instant::now());
            }
            self.signal_cm_files();
            if self.files.is_empty() && exit.is_some_and(|exit| exit <= Instant::now()) {
                return Ok(());
            }
        }
    }

    fn accept(&mut self) {
        let accept =
            |listener| rustix::net::accept_with(listener, rustix::net::SocketFlags::CLOEXEC);
        let socket = match accept(&self.listener) {
            Ok(socket) => socket,
            Err(rustix::io::Errno::MFILE) => {
                self.spare = None;
                drop(accept(&self.listener));
                self.spare = self.epoll.0.try_clone().ok();
                return;
            }
            Err(_) => return,
        };
        let peer = getsockopt(&socket, sockopt::PeerCredentials);
        self.last_file += 1;
        if peer.is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
            && setsockopt(&socket, sockopt::PassCred, &true).is_ok()
            && self
                .epoll
                .add(
                    &socket,
                    EpollEvent::new(EpollFlags::EPOLLIN, self.last_file),
                )
                .is_ok()
        {
            self.files.insert(
                self.last_file,
                File {
                    socket,
                    role: Role::New,
                },
            );
        }
    }

    fn close(&mut self, id: FileId) {
        match self.files.remove(&id).map(|file| file.role) {
            Some(Role::Verbs(VerbsFile {
                context: Some(context),
                ..
            })) => self.card.close_context(&context),
            Some(Role::Cm { .. }) => self.cm.close(id),
            _ => {}
        }
    }

    fn read(&mut self, id: FileId, buffer: &mut [u8]) {
        let Some(file) = self.files.get(&id) else {
            return;
        };
        let (length, descriptors, pid, truncated) = match socket::receive(&file.socket, buffer) {
            Received::Message {
                length,
                descriptors,
                pid,
                truncated,
            } => (length, descriptors, pid, truncated),
            Received::Nothing => return,
            Received::Closed => return self.close(id),
        };
        let Ok((request, payload)) = Request::read_from_prefix(&buffer[..length]) else {
            return;
        };
        if request.kind == kind::DOORBELL {
            if let (
                Role::Verbs(VerbsFile {
                    context: Some(context),
                    ..
                }),
                Ok(doorbell),
            ) = (&file.role, Doorbell::read_from_bytes(payload))
            {
                self.card.ring(context, doorbell.kind, doorbell.number);
            }
            return;
        }

        let mut descriptors = descriptors.into_iter();
        let [reply_socket, descriptor, mem, maps] = [
            attached::REPLY,
            attached::DESCRIPTOR,
            attached::MEM,
            attached::MAPS,
        ]
        .map(|bit| {
            (request.attached & bit != 0)
                .then(|| descriptors.next())
                .flatten()
        });
        let space = (request.attached & attached::SPACE != 0).then(|| {
            self.last_space = self.last_space.checked_add(1).unwrap_or(1);
            Space::new(
                self.last_space,
                pid,
                pid as u32 == request.pid,
                request.guard,
                mem.map(Into::into),
                maps.map(Into::into),
            )
        });
        let caller = Caller {
            pid,
            guard: request.guard,
            space,
            descriptor,
        };
        let result = match truncated {
            true => Err(Errno::ENOMEM.into()),
            false => self.answer(id, request.kind, caller, payload),
        };
        let reads_event = request.kind == kind::WRITE && cm::reads_an_event(payload);
        self.reply(id, request.tag, reply_socket, reads_event, result);
    }

    fn answer(
        &mut self,
        id: FileId,
        kind: u32,
        caller: Caller,
        payload: &[u8],
    ) -> std::result::Result<Results, Refusal> {
        let passed = caller
            .descriptor
            .as_ref()
            .filter(|_| kind == kind::WRITE)
            .map(|it| self.cm_file_behind(it));
        let File { socket, role } = self.files.get_mut(&id).ok_or(Errno::EBADF)?;
        match (kind, &mut *role) {
            (kind::OPEN_VERBS, Role::New) => *role = Role::Verbs(VerbsFile::default()),
            (kind::OPEN_CM, Role::New) => {
                *role = Role::Cm {
                    signalled: false,
                    client: getpeername(socket.as_raw_fd()).ok(),
                };
                self.cm.open(id);
            }
            (kind::IOCTL, Role::Verbs(file)) => {
                return uverbs::ioctl(&mut self.card, file, caller, payload);
            }
            (kind::WRITE_KEEPING_EVENTS, Role::Cm { .. }) if self.cm.would_drop_events(payload) => {
                return Err(Errno::EAGAIN.into());
            }
            (kind::WRITE | kind::WRITE_KEEPING_EVENTS, Role::Cm { .. }) => {
                return match self.cm.write(
                    id,
                    payload,
                    passed.transpose()?,
                    &mut self.card.addresses,
                    Instant::now(),
                ) {
                    Ok(payload) => Ok(Results {
                        payload,
                        descriptor: None,
                    }),
                    Err(cm::Refusal::Errno(errno)) => Err(errno.into()),
                    Err(cm::Refusal::NeedDescriptor(number)) => {
                        Err(Refusal::NeedDescriptor(number))
                    }
                };
            }
            (kind::IOCTL, _) => return Err(Errno::ENOTTY.into()),
            _ => return Err(Errno::EINVAL.into()),
        }
        Ok(Results::default())
    }

    /// The file whose other end a client has passed.
    fn cm_file_behind(&self, descriptor: &OwnedFd) -> Result<FileId> {
        let address = getsockname(descriptor.as_raw_fd()).or(Err(Errno::EINVAL))?;
        let mut files = self.files.iter();
        let found = files.find(
            |(_, file)| matches!(file.role, Role::Cm { client, .. } if client == Some(address)),
        );
        found.map(|(&id, _)| id).ok_or(Errno::EINVAL)
    }

    fn reply(
        &mut self,
        id: FileId,
        tag: u64,
        own_socket: Option<OwnedFd>,
        reads_event: bool,
        result: std::result::Result<Results, Refusal>,
    ) {
        let Some(file) = self.files.get_mut(&id) else {
            return;
        };
        let mut reply = Reply {
            tag,
            ..Default::default()
        };
        let results = result.unwrap_or_else(|refusal| {
            match refusal {
                Refusal::Errno(errno) => reply.errno = errno as i32,
                Refusal::NeedSpace => reply.need = need::SPACE,
                Refusal::NeedDescriptor(number) => {
                    (reply.need, reply.descriptor) = (need::DESCRIPTOR, number)
                }
            }
            Results::default()
        });
        let parts = |reply: &Reply, socket: &OwnedFd| {
            socket::send(
                socket,
                [reply.as_bytes(), &results.payload],
                results.descriptor.as_ref().map(AsFd::as_fd),
            );
        };
        let Role::Cm { signalled, .. } = &mut file.role else {
            return parts(&reply, own_socket.as_ref().unwrap_or(&file.socket));
        };
        let (stale, waiting) = (*signalled, self.cm.has_events(id));
        *signalled = waiting;
        let signal = || waiting.then(|| signal(&file.socket));
        match &own_socket {
            // Were this caller slow to discard a signal, the reader would find an event that is gone.
            Some(socket) if stale && waiting && !reads_event => parts(&reply, socket),
            // A fresh signal, since one message wakes only one sleeping thread.
            Some(socket) => {
                signal();
                parts(
                    &Reply {
                        stale_signals: stale.into(),
                        ..reply
                    },
                    socket,
                );
            }
            // This caller discards the signals that come before its reply.
            None => {
                let signal_follows = waiting.into();
                parts(
                    &Reply {
                        signal_follows,
                        ..reply
                    },
                    &file.socket,
                );
                signal();
            }
        }
    }

    fn signal_cm_files(&mut self) {
        for id in self.cm.take_changed() {
            if let Some(File {
                socket,
                role:
                    Role::Cm {
                        signalled: signalled @ false,
                        ..
                    },
            }) = self.files.get_mut(&id)
                && self.cm.has_events(id)
            {
                *signalled = true;
                signal(socket);
            }
        }
    }
}

/// Makes an `rdma_cm` file readable.
fn signal(socket: &OwnedFd) {
    socket::send(socket, [Reply::default().as_bytes(), &[]], None);
}
