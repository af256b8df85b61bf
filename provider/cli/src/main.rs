//! The `ferroce` command.
#![allow(dead_code)]
mod ffi;
mod library;
mod manage;
mod run;
mod sandbox;
mod saved;
mod system;

use clap::Parser;
use std::process::ExitCode;

#[derive(Parser)]
#[command(name = "ferroce", version)]
enum Action {
    /// Run one program on ferroce, with nothing installed
    Run(run::Program),
    /// Run a program in a throw-away guest that has a ready device
    Sandbox(sandbox::Options),
    #[command(hide = true)]
    SandboxAgent,
    #[command(hide = true)]
    DeleteDevice { index: u32 },
}

fn main() -> ExitCode {
    let (outcome, failed) = match Action::parse() {
        Action::Run(program) => (run::run(&program), sandbox::FAILED),
        Action::Sandbox(options) => (sandbox::run(&options), sandbox::FAILED),
        Action::SandboxAgent => (sandbox::agent::main(), 1),
        Action::DeleteDevice { index } => (Ok(manage::delete_now(index)), 1),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("ferroce: {error:#}");
        failed
    }))
}
