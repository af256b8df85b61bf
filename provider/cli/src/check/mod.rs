//! `ferroce check`: runs a program, and names the mistakes that a software device forgives.

mod checker;
mod connections;
mod finding;
mod memory;
mod objects;
mod queues;
mod report;
mod rights;
mod symbols;
mod waits;

use crate::{
    environment::{Choice, Environment},
    library::Library,
    observe::{self, Tracing},
    program::Program,
};
use anyhow::{Context, Result};
use checker::Checker;
use ferroce_events::CHECK_VARIABLE;
use finding::Kind;
use report::Report;
use std::{fs::File, io::Write, path::PathBuf};

#[derive(clap::Args)]
pub struct Options {
    /// Pass over this kind of finding; may be given again, or as a list with commas
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    allow: Vec<Kind>,
    /// At the end, print the findings as a line of JSON, or write them to FILE
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    json: Option<Option<PathBuf>>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    tracing: Tracing,
    #[command(flatten)]
    program: Program,
}

pub fn run(options: &Options) -> Result<u8> {
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    let create = |path| {
        File::create(path)
            .map(|file| (file, path))
            .with_context(|| cannot_write(path))
    };
    let json_file = options
        .json
        .iter()
        .flatten()
        .next()
        .map(create)
        .transpose()?;

    let mut environment = Environment::prepare(&options.choice)?;
    environment.preload_first(&Library::find()?.check_hooks()?);
    environment.set(CHECK_VARIABLE, Some("1"));
    let mut checker = Checker::new(Report::new(options.allow.clone()));
    let outcome = observe::supervise(
        &options.program,
        environment,
        &options.tracing,
        &mut checker,
    )?;

    let report = checker.report;
    report.print_summary(&outcome);
    let status = match outcome.status {
        0 => report.has_errors().into(),
        status => status,
    };
    let json = report.json(&outcome, status);
    match json_file {
        Some((mut file, path)) => writeln!(file, "{json}").with_context(|| cannot_write(path))?,
        None if options.json.is_some() => println!("{json}"),
        None => {}
    }
    Ok(status)
}
