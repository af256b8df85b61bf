//! The user's program, and how it is started.

use crate::{environment::Environment, system::become_program};
use anyhow::Result;
use std::{
    ffi::{OsStr, OsString},
    io,
    process::Command,
};

#[derive(clap::Args)]
pub struct Program {
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

/// Becomes the program, so it returns only if that cannot start.
pub fn exec(program: &Program, environment: &Environment) -> Result<u8> {
    let mut command = Command::new(&program.command[0]);
    environment.apply(command.args(&program.command[1..]));
    let error = become_program(&mut command);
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
