//! This process, and finding, starting and waiting for others.

use anyhow::{Result, ensure};
use std::{
    env,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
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
