//! Runs a program, and reads the events of all its processes, for `--trace` and `ferroce check`.

mod feed;
pub mod job;
mod trace;

use crate::{
    environment::Environment,
    program::{Program, failed_start},
    system::keep_ignored_signals,
};
use anyhow::{Context, Result};
use feed::{Feed, Item};
use ferroce_events::{Event, FOLDER_VARIABLE};
use job::{Job, Moment, Retired};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::{
        signal::{SigSet, SigmaskHow, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};
use std::{
    os::{
        fd::AsFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::PathBuf,
    process::{Child, Command, ExitStatus},
};
use trace::Trace;

#[derive(clap::Args)]
pub struct Tracing {
    /// Write a timeline of requests, verbs and events, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// End the timeline when its file is this large
    #[arg(long, value_name = "MIB", default_value_t = 100, requires = "trace", value_parser = clap::value_parser!(u32).range(1..))]
    pub trace_limit: u32,
}

/// Reads the events. Each is given with the job as it was just before.
pub trait Observer {
    fn event(&mut self, job: &Job, at: Moment, event: &Event);
    /// A request is no longer outstanding.
    fn retired(&mut self, job: &Job, at: Moment, retired: &Retired);
    /// Every event before `now` has been given.
    fn tick(&mut self, job: &Job, now: u64);
    /// The process is about to be forgotten.
    fn ended(&mut self, _job: &Job, _process: usize) {}
}

impl<T: Observer> Observer for Option<T> {
    fn event(&mut self, job: &Job, at: Moment, event: &Event) {
        self.iter_mut().for_each(|it| it.event(job, at, event));
    }

    fn retired(&mut self, job: &Job, at: Moment, retired: &Retired) {
        self.iter_mut().for_each(|it| it.retired(job, at, retired));
    }

    fn tick(&mut self, job: &Job, now: u64) {
        self.iter_mut().for_each(|it| it.tick(job, now));
    }

    fn ended(&mut self, job: &Job, process: usize) {
        self.iter_mut().for_each(|it| it.ended(job, process));
    }
}

pub struct Outcome {
    /// As a shell would give it.
    pub status: u8,
    pub signal: Option<Signal>,
    pub job: Job,
}

/// `ferroce run --trace`.
pub fn trace(program: &Program, environment: Environment, tracing: &Tracing) -> Result<u8> {
    Ok(supervise(program, environment, tracing, &mut None::<Trace>)?.status)
}

/// Returns when the program has ended, however it does.
pub fn supervise(
    program: &Program,
    mut environment: Environment,
    tracing: &Tracing,
    checks: &mut impl Observer,
) -> Result<Outcome> {
    let signals = Signals::hold()?;
    let mut feed = Feed::new()?;
    environment.set(FOLDER_VARIABLE, Some(feed.folder()));
    let create = |path| Trace::create(path, tracing.trace_limit, feed::now());
    let mut trace = tracing.trace.as_deref().map(create).transpose()?;
    let mut job = Job::default();

    let mut command = Command::new(&program.command[0]);
    environment.apply(command.args(&program.command[1..]));
    let mut child = match signals.spawn(keep_ignored_signals(&mut command)) {
        Ok(child) => child,
        Err(error) => {
            let (message, status) = failed_start(&program.command[0], &error);
            eprint!("{message}");
            let signal = None;
            return Ok(Outcome {
                status,
                signal,
                job,
            });
        }
    };

    let mut retired = Vec::new();
    let exit = loop {
        let exit = child.try_wait()?;
        let round = feed.read(exit.is_some(), |at, item| {
            match item {
                Item::Event(event) => {
                    checks.event(&job, at, &event);
                    trace.event(&job, at, &event);
                    job.apply(at, event, &mut retired);
                }
                Item::Ended { is_whole } => {
                    checks.ended(&job, at.process);
                    job.end(at.process, is_whole, &mut retired);
                }
            }
            for request in retired.drain(..) {
                checks.retired(&job, at, &request);
                trace.retired(&job, at, &request);
            }
        });
        checks.tick(&job, round.until);
        trace.tick(&job, round.until);
        match exit {
            Some(exit) => break exit,
            None => signals.wait(round.pause, &child),
        }
    };

    for process in job.processes.iter().filter(|process| !process.is_whole) {
        eprintln!("ferroce: some events of {process} were lost");
    }
    if job.processes.is_empty() {
        eprintln!("ferroce: no process opened a device that ferroce serves");
    }
    let traced = trace.map_or(Ok(()), Trace::finish);
    let status = shell_status(exit);
    // The program's own failure matters more.
    match traced {
        Err(error) if status != 0 => eprintln!("ferroce: {error:#}"),
        traced => traced?,
    }
    let signal = exit.signal().and_then(|number| number.try_into().ok());
    Ok(Outcome {
        status,
        signal,
        job,
    })
}

pub fn shell_status(exit: ExitStatus) -> u8 {
    exit.code()
        .unwrap_or_else(|| 128 + exit.signal().unwrap_or(0)) as u8
}

/// The signals that would end us before the program.
struct Signals {
    held: SignalFd,
    original_mask: SigSet,
}

impl Signals {
    fn hold() -> Result<Self> {
        use Signal::*;
        let held = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
        let set = SigSet::from_iter(held) | SIGCHLD | SIGPIPE | SIGXFSZ;
        let original_mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let held = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
        Ok(Self {
            held: held.context("cannot take signals")?,
            original_mask,
        })
    }

    #[allow(unsafe_code)]
    fn spawn(&self, command: &mut Command) -> std::io::Result<Child> {
        let mask = self.original_mask;
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }.spawn()
    }

    /// Passes on what another process sends us. The terminal signals the program itself.
    fn wait(&self, milliseconds: u8, child: &Child) {
        let _ = poll(
            &mut [PollFd::new(self.held.as_fd(), PollFlags::POLLIN)],
            milliseconds,
        );
        while let Ok(Some(info)) = self.held.read_signal() {
            if info.ssi_code <= libc::SI_USER && info.ssi_pid != std::process::id() {
                let signal = Signal::try_from(info.ssi_signo as i32).ok();
                let _ = kill(Pid::from_raw(child.id() as i32), signal);
            }
        }
    }
}
