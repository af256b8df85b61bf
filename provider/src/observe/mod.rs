//! Records what a program does, as typed events: for `FERROCE_LOG=trace`, `--trace` and
//! `ferroce check`. `entry/observed` makes most of them. What they mean is the command's business.

mod buffers;
mod domains;
mod fork;
mod hooks;
mod output;
mod stack;

use std::cell::Cell;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, OnceLock};

use ferroce_events::{CHECK_VARIABLE, Completed, Event, FOLDER_VARIABLE, Id, Object, Request};
use ferroce_events::{Site, Stamp};
use nix::time::ClockId;
use rustc_hash::FxHashMap;

use self::buffers::Buffers;
pub use self::domains::{enter, leave};
pub use self::hooks::attach;
use self::output::Output;
use crate::abi::names;
use crate::abi::sys::IBV_WC_SUCCESS;
use crate::error::Errno;
use crate::kernel;
use crate::log::{self, Level};
use crate::ring::locked;

struct Settings {
    folder: Option<PathBuf>,
    checks: bool,
}

/// Set only if somebody reads the events.
static SETTINGS: OnceLock<Settings> = OnceLock::new();
static RECORDER: LazyLock<Mutex<Recorder>> = LazyLock::new(Mutex::default);

thread_local! {
    /// This thread is recording, so the allocations that it makes are ours.
    static RECORDING: Cell<bool> = const { Cell::new(false) };
    static THREAD: Cell<u32> = const { Cell::new(0) };
    /// When this thread's control verb began, if that is known.
    static VERB_BEGAN: Cell<Option<u64>> = const { Cell::new(None) };
}

pub fn configure() {
    // Whoever starts a set-user-ID program must not choose where it makes files.
    let folder = std::env::var_os(FOLDER_VARIABLE).filter(|_| !fork::has_raised_rights());
    if folder.is_some() || log::enabled(Level::Trace) {
        let checks = folder.is_some() && std::env::var_os(CHECK_VARIABLE).is_some();
        let folder = folder.map(PathBuf::from);
        SETTINGS.get_or_init(|| Settings { folder, checks });
        LazyLock::force(&RECORDER);
        fork::prepare();
    }
}

pub fn is_on() -> bool {
    SETTINGS.get().is_some()
}

pub fn checks() -> bool {
    SETTINGS.get().is_some_and(|settings| settings.checks)
}

fn now() -> u64 {
    kernel::now(ClockId::CLOCK_MONOTONIC)
}

/// What has to be known of a QP or an SRQ to read the requests that are posted to it.
#[derive(Clone, Copy)]
pub struct Queue {
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub signal_all: bool,
}

#[derive(Default)]
pub struct Recorder {
    /// Of the events that are being recorded.
    stamp: Stamp,
    output: Output,
    sites: FxHashMap<Vec<usize>, Site>,
    /// The contexts that this process opened itself, and did not get by `fork`.
    contexts: Vec<Id>,
    objects: FxHashMap<Id, Known>,
    /// By context and number.
    qps: FxHashMap<(Id, u32), Id>,
    buffers: Buffers,
    domains: domains::Domains,
}

#[derive(Clone, Copy)]
pub struct Known {
    pub context: Id,
    pub pd: Id,
    pub object: Object,
    pub queue: Option<Queue>,
    /// What promises that one thread at a time uses it: a thread domain, the object itself, or 0.
    pub domain: Id,
}

/// Runs `work` unless this thread is recording already. The program's `errno` is kept.
fn exclusively<T>(work: impl FnOnce() -> T) -> Option<T> {
    (!RECORDING.replace(true)).then(|| {
        let errno = Errno::last_raw();
        let result = work();
        Errno::set_raw(errno);
        RECORDING.set(false);
        result
    })
}

/// Records events that share the present time and call stack.
pub fn record<T>(work: impl FnOnce(&mut Recorder) -> T) -> Option<T> {
    exclusively(|| {
        let site = if checks() { stack::site() } else { 0 };
        let mut recorder = locked(&RECORDER);
        // Under the lock, so that a process's events are in the order of their times.
        recorder.stamp = Stamp {
            time: now(),
            thread: thread(),
            site,
        };
        work(&mut recorder)
    })
}

/// As `record`, for work whose events need neither a stack nor a time of their own.
pub fn amend<T>(work: impl FnOnce(&mut Recorder) -> T) -> Option<T> {
    exclusively(|| {
        let mut recorder = locked(&RECORDER);
        (recorder.stamp.thread, recorder.stamp.site) = (thread(), 0);
        work(&mut recorder)
    })
}

fn thread() -> u32 {
    if THREAD.get() == 0 {
        THREAD.set(nix::unistd::gettid().as_raw() as u32);
    }
    THREAD.get()
}

pub fn tell(event: Event) {
    record(|recorder| recorder.tell(&event));
}

/// Runs a control verb, and says when it began.
pub fn timed<T>(verb: impl FnOnce() -> T) -> (T, u64) {
    let began = now();
    VERB_BEGAN.set(Some(began));
    (verb(), began)
}

/// Tells of a control verb that has ended.
pub fn verb(name: &str, subject: &dyn Display, errno: i32) {
    if is_on() {
        // Before the lock: an object may take its own to describe itself.
        let event = exclusively(|| Event::Verb {
            name: name.into(),
            subject: subject.to_string(),
            errno,
            since: VERB_BEGAN.take().unwrap_or_else(now),
        });
        if let Some(event) = event {
            tell(event);
        }
    }
}

/// Tells that a destroy is about to wait for the program.
pub fn unacknowledged(id: Id, count: u32) {
    if is_on() {
        tell(Event::Unacknowledged { id, count });
    }
}

impl Recorder {
    #[inline]
    pub fn tell(&mut self, event: &Event) {
        if log::enabled(Level::Trace) {
            self.log(event);
        }
        self.output.write(self.stamp, event);
    }

    /// What fails has a line of its own already, with the cause.
    #[cold]
    fn log(&self, event: &Event) {
        let name = |id| self.known(id).map(|it| it.object.to_string());
        let line = match event {
            Event::Verb {
                name,
                subject,
                errno: 0,
                ..
            } => Some(format!("{name}: {subject}")),
            Event::Posting(request) => name(request.queue).map(|queue| {
                let unsignalled = if request.signalled {
                    ""
                } else {
                    ", unsignalled"
                };
                format!("post: {queue}: {request}{unsignalled}")
            }),
            Event::Completed(it) if it.status == IBV_WC_SUCCESS => name(it.qp).map(|qp| {
                let what = match it.is_receive {
                    true => format!("receive of {} bytes", it.byte_len),
                    false => "send request".into(),
                };
                format!("completion: {qp}: {what} with wr_id {}", it.wr_id)
            }),
            &Event::Async {
                event_type,
                element,
            } => {
                let (subject, event) = (name(element), names::event(event_type));
                let subject = subject.unwrap_or_else(|| "the device".into());
                Some(format!("ibv_get_async_event: {subject}: {event}"))
            }
            _ => None,
        };
        line.inspect(|line| log::write(format_args!("{line}")));
    }

    pub fn known(&self, id: Id) -> Option<&Known> {
        self.objects.get(&id)
    }

    /// 0 if there is none.
    pub fn qp_by_number(&self, context: Id, number: u32) -> Id {
        self.qps.get(&(context, number)).copied().unwrap_or(0)
    }

    pub fn opened(&mut self, context: Id) {
        self.contexts.push(context);
    }

    pub fn closing(&mut self, context: Id) {
        self.contexts.retain(|&open| open != context);
        let left = self.objects.iter().filter(|(_, it)| it.context == context);
        for id in left.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.forget(id);
        }
        self.tell(&Event::Closing { context });
    }

    pub fn created(&mut self, id: Id, known: Known) {
        let Known {
            context,
            pd,
            object,
            ..
        } = known;
        if !self.contexts.contains(&context) {
            self.tell(&Event::ContextShared);
        }
        self.forget(id);
        self.remember(id, known);
        self.tell(&Event::Created {
            id,
            context,
            pd,
            object,
        });
    }

    pub fn remember(&mut self, id: Id, known: Known) {
        match known.object {
            Object::Qp(qp) => drop(self.qps.insert((known.context, qp.number), id)),
            Object::Mr(region) if checks() => self.buffers.register(known.context, region),
            Object::Td | Object::Cq { .. } if known.domain != 0 => domains::start_watching(),
            _ => {}
        }
        self.objects.insert(id, known);
    }

    pub fn forget(&mut self, id: Id) -> Option<Known> {
        let known = self.objects.remove(&id)?;
        match known.object {
            Object::Qp(qp) => {
                self.qps.remove(&(known.context, qp.number));
                self.buffers.forget_sends(id);
            }
            Object::Mr(region) => self.buffers.deregister(known.context, region.lkey),
            _ => {}
        }
        Some(known)
    }

    /// The QP's requests will never complete.
    pub fn reset(&mut self, qp: Id) {
        self.buffers.forget_sends(qp);
    }

    pub fn posting(&mut self, request: Request) {
        if checks()
            && request.opcode.is_some()
            && let Some(known) = self.objects.get(&request.queue)
            && let Object::Qp(qp) = &known.object
        {
            (self.buffers).watch(known.context, qp.max_send_wr, &request, self.stamp);
        }
        self.tell(&Event::Posting(request));
    }

    pub fn refused(&mut self, queue: Id, count: u32, were_sends: bool) {
        if were_sends {
            self.buffers.withdraw(queue, self.stamp.thread, count);
        }
        self.tell(&Event::Refused { queue, count });
    }

    pub fn completed(&mut self, completed: Completed) {
        if checks() {
            let (output, stamp) = (&mut self.output, self.stamp);
            (self.buffers).verify(&completed, |changed| output.write(stamp, &changed));
        }
        self.tell(&Event::Completed(completed));
    }
}
