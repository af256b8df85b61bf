//! This process, and finding, starting and waiting for others.

use anyhow::{Result, ensure};
use nix::sys::signal::{SigHandler, Signal, signal};
use std::{
    env, io,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

pub fn require_root(action: &str) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "{action} needs root: run it again with sudo"
    );
    Ok(())
}

/// Looks in `PATH`, and in the administrator's folders that a user's `PATH` leaves out.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// This program again, for one of its hidden subcommands.
pub fn own_command(arguments: &[&str]) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ferroce").args(arguments).stdin(Stdio::null());
    command
}

/// Whether SIGPIPE was ignored when this process began. Rust's runtime overwrites that.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[allow(unsafe_code)]
#[used]
// SAFETY: the loader calls each pointer in this section as a C function, before `main`.
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: ignoring runs no code of ours, and the runtime is about to do the same.
        let old = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
        SIGPIPE_WAS_IGNORED.store(matches!(old, Ok(SigHandler::SigIgn)), Relaxed);
    }
    note
};

/// Has a program ignore the signals that our caller ignored.
#[allow(unsafe_code)]
pub fn keep_ignored_signals(command: &mut Command) -> &mut Command {
    if SIGPIPE_WAS_IGNORED.load(Relaxed) {
        // SAFETY: it is one system call, and ignoring runs no code of ours.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
    command
}

/// Replaces this process with the program.
pub fn become_program(command: &mut Command) -> io::Error {
    keep_ignored_signals(command).exec()
}

/// Asks until there is an answer, or the time is up.
pub fn wait_for<T>(limit: Duration, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        let answer = ask();
        if answer.is_some() || Instant::now() >= deadline {
            return answer;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// A word as it must be typed in a shell.
pub fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-./@+=,".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_a_quoted_word_back_unchanged() {
        for word in ["eth0", "", "a b", "it's", "$(id);`x`*"] {
            let script = format!("printf '[%s]' {}", shell_word(word));
            let shell = Command::new("sh").args(["-c", &script]).output();
            assert_eq!(shell.unwrap().stdout, format!("[{word}]").into_bytes());
        }
    }
}
