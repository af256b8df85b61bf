//! `ferroce run`: one program on ferroce, with nothing installed.

use crate::{
    environment::{Choice, Environment},
    observe::{self, Tracing},
    program::{Program, exec},
};
use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub choice: Choice,
    #[command(flatten)]
    pub tracing: Tracing,
    #[command(flatten)]
    pub program: Program,
}

pub fn run(options: &Options) -> Result<u8> {
    let environment = Environment::prepare(&options.choice)?;
    match options.tracing.trace {
        Some(_) => observe::trace(&options.program, environment, &options.tracing),
        None => exec(&options.program, &environment),
    }
}
