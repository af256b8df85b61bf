//! The programs that the sandbox starts. A signal ends them all and removes their files.

use crate::system::find_program;
use anyhow::{Context, Result, ensure};
use nix::{
    sys::{
        prctl,
        signal::{SigHandler, SigSet, Signal, killpg, signal},
        wait::waitpid,
    },
    unistd::{Pid, setsid},
};
use std::{
    fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};
use tempfile::TempDir;

struct Leftovers {
    groups: Vec<Pid>,
    folders: Vec<PathBuf>,
}

/// The thread that handles a signal holds this until the process exits, so nothing new starts.
fn leftovers() -> MutexGuard<'static, Leftovers> {
    static ALL: Mutex<Leftovers> = Mutex::new(Leftovers {
        groups: Vec::new(),
        folders: Vec::new(),
    });
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call before any thread starts.
#[allow(unsafe_code)]
pub fn clean_up_on_signals() -> Result<()> {
    // QEMU is a grandchild. This lets us wait for it once its parent is dead.
    prctl::set_child_subreaper(true)?;
    // SAFETY: ignoring a signal runs no code.
    let ignore = |which| unsafe { signal(which, SigHandler::SigIgn) };
    // A closed output, or a terminal read from the background, should give an error instead.
    ignore(Signal::SIGPIPE)?;
    ignore(Signal::SIGTTIN)?;
    let mut signals = Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT;
    let under_nohup = matches!(ignore(Signal::SIGHUP)?, SigHandler::SigIgn);
    if !under_nohup {
        signals.add(Signal::SIGHUP);
    }
    signals.thread_block()?;
    thread::spawn(move || {
        if let Ok(received) = signals.wait() {
            let all = leftovers();
            all.groups.iter().copied().for_each(end_group);
            for folder in &all.folders {
                let _ = fs::remove_dir_all(folder);
            }
            process::exit(128 + received as i32);
        }
    });
    Ok(())
}

fn end_group(group: Pid) {
    let _ = killpg(group, Signal::SIGKILL);
    while waitpid(Pid::from_raw(-group.as_raw()), None).is_ok() {}
}

/// A private folder in `parent` that is removed when dropped, or on a signal.
pub fn scratch_folder(parent: &Path) -> Result<TempDir> {
    let mut all = leftovers();
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder = tempfile::Builder::new()
        .prefix("ferroce-tmp")
        .permissions(private)
        .tempdir_in(parent)?;
    all.folders.push(folder.path().to_owned());
    Ok(folder)
}

/// A command with no input whose output goes to stderr, since stdout is the user's program's.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(find_program(program).unwrap_or_else(|| program.into()));
    command.stdin(Stdio::null()).stdout(io::stderr());
    command
}

/// A program and all that it starts. Dropping it ends them.
pub struct Group(pub Child);

impl Group {
    #[allow(unsafe_code)]
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let detach = || {
            setsid()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        let mut all = leftovers();
        // SAFETY: the closure makes three system calls and does not allocate.
        let started = unsafe { command.pre_exec(detach) }.spawn();
        let group = Self(
            started.with_context(|| format!("cannot run {}", command.get_program().display()))?,
        );
        all.groups.push(group.id());
        Ok(group)
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let mut all = leftovers();
        end_group(self.id());
        all.groups.retain(|group| *group != self.id());
    }
}

/// Runs a command to its end. Returns its output if that was piped.
pub fn finish(command: &mut Command) -> Result<String> {
    let mut group = Group::spawn(command)?;
    let output = group.0.stdout.take().map(io::read_to_string).transpose()?;
    let status = group.0.wait()?;
    ensure!(
        status.success(),
        "{} failed ({status})",
        command.get_program().display()
    );
    Ok(output.unwrap_or_default())
}
