//! `ferroce run`: one program on ferroce, with nothing installed.

use crate::library::{self, Library};
use anyhow::Result;
use std::{
    ffi::{OsStr, OsString},
    io,
    os::unix::process::CommandExt,
    process::Command,
};

#[derive(clap::Args)]
pub struct Program {
    /// Carry traffic between processes of this host around the kernel (sets FERROCE_DIRECT=1)
    #[arg(long)]
    pub direct: bool,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

/// Becomes the program, so it returns only if that cannot start.
pub fn run(program: &Program) -> Result<u8> {
    let driver = Library::find()?.driver_for_user()?;
    let error = Command::new(&program.command[0])
        .args(&program.command[1..])
        .envs(library::environment(&driver, program.direct))
        .exec();
    let (message, status) = failed_start(&program.command[0], &error);
    eprint!("{message}");
    Ok(status)
}

/// The message, and the exit status that a shell would give.
pub fn failed_start(program: &OsStr, error: &io::Error) -> (String, u8) {
    let status = if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    };
    (
        format!("ferroce: cannot run {}: {error}\n", program.display()),
        status,
    )
}
