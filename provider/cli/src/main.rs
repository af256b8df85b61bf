//! The `ferroce` command.

#[macro_use]
mod output;

mod arguments;
mod bundle;
mod cache;
mod check;
mod direct;
mod doctor;
mod enable;
mod environment;
mod libfabric;
mod library;
mod manage;
mod observe;
mod probe;
mod program;
mod run;
mod rxe_cfg;
mod sandbox;
mod saved;
mod status;
mod system;
mod verbs;

use anyhow::Result;
use arguments::{Action, Arguments, Internal};
use clap::Parser;
use environment::Environment;
use manage::Start;
use nix::sys::signal::{SigHandler, Signal, signal};
use saved::SavedList;
use std::{env, path::Path, process::ExitCode};
use system::{driver::Driver, gid, interface};

fn main() -> ExitCode {
    let called_as = env::args_os().next().unwrap_or_default();
    if Path::new(&called_as).ends_with("rxe_cfg") {
        end_quietly_on_closed_output();
        let run = |()| rxe_cfg::run(&rxe_cfg::Arguments::parse());
        return exit_code(environment::leave_preload().and_then(run).map(|()| 0), 1);
    }
    let Arguments { json, action } = Arguments::parse();
    let action = action.unwrap_or(Action::Status { json });
    end_quietly_on_closed_output();
    // These pass on a program's status, so their own failure needs a rare one.
    let failed = if matches!(
        action,
        Action::Run(_)
            | Action::Check(_)
            | Action::Sandbox(_)
            | Action::Internal(Internal::Trace { .. })
    ) {
        sandbox::FAILED
    } else {
        1
    };
    exit_code(perform(action), failed)
}

/// As other commands do under `| head`, where Rust's default is to panic.
#[allow(unsafe_code)]
fn end_quietly_on_closed_output() {
    // SAFETY: the default action runs no code of ours.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) };
}

fn exit_code(outcome: Result<u8>, failed: u8) -> ExitCode {
    let outcome = outcome.and_then(|status| output::finish().map(|()| status));
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("ferroce: {error:#}");
        failed
    }))
}

fn perform(action: Action) -> Result<u8> {
    if !matches!(action, Action::Internal(_)) {
        environment::leave_preload()?;
    }
    match action {
        Action::Status { json } => status::show(json)?,
        Action::Add {
            netdev,
            driver,
            name,
            no_save,
        } => add(&netdev, driver, name.as_deref(), !no_save)?,
        Action::Remove { target, no_save } => {
            for name in manage::remove(&target, &Driver::ALL, !no_save)? {
                println!("removed {name}");
            }
        }
        Action::Start {
            ifindex: Some(index),
            ..
        } => manage::start(&Driver::ALL, Start::Hotplug(index))?,
        Action::Start { boot: true, .. } => manage::start(&Driver::ALL, Start::Boot)?,
        Action::Start { .. } => {
            manage::start(&Driver::ALL, Start::ByHand)?;
            status::show(false)?;
        }
        Action::Stop => manage::stop(&Driver::ALL)?,
        Action::Persistent => {
            let list = SavedList::load()?;
            list.entries().iter().for_each(|entry| println!("{entry}"));
            list.require_valid()?;
        }
        Action::Doctor(options) => return doctor::run(&options),
        Action::Enable {
            config_dir,
            by_package,
        } => enable::enable(config_dir.as_deref(), by_package)?,
        Action::Disable { by_package } => enable::disable(by_package)?,
        Action::Run(options) => return run::run(&options),
        Action::Env { choice, plain } => Environment::prepare(&choice)?.print(plain)?,
        Action::Check(options) => return check::run(&options),
        Action::Sandbox(options) => return sandbox::run(&options),
        Action::Completions { shell } => arguments::print_completions(shell),
        Action::Internal(action) => return perform_internal(action),
    }
    Ok(0)
}

fn perform_internal(action: Internal) -> Result<u8> {
    match action {
        Internal::SandboxAgent => return sandbox::agent::main(),
        Internal::DirectDevice => return direct::process::main(),
        Internal::Trace { tracing, program } => {
            return observe::trace(&program, environment::Environment(Vec::new()), &tracing);
        }
        Internal::DeleteDevice { index } => return Ok(manage::delete_in_child(index)),
        Internal::Probe { device } => {
            println!("{}", serde_json::to_string(&probe::open_here(&device))?)
        }
        Internal::Exercise { device, direct } => println!(
            "{}",
            serde_json::to_string(&doctor::exercise::run_here(&device, direct)?)?
        ),
        Internal::LinkNames => {
            ferroce_abi::libibverbs::provider_link_names().for_each(|name| println!("{name}"))
        }
        Internal::ManPages { folder } => arguments::write_man_pages(&folder)?,
    }
    Ok(0)
}

fn add(netdev: &str, driver: Driver, name: Option<&str>, save: bool) -> Result<()> {
    let (device, new) = manage::add(netdev, driver, name, save)?;
    let address = device
        .address()
        .map(|address| format!(", at {address}"))
        .unwrap_or_default();
    let gid = gid::best(&device.gids())
        .map(|gid| format!(", GID index {}", gid.index))
        .unwrap_or_default();
    println!(
        "{} is {} on {netdev}{address}{gid}",
        device.name,
        if new { "now" } else { "already" }
    );
    if save && interface::in_namespace() {
        eprintln!(
            "ferroce: note: it is not saved, because a network namespace does not outlive a reboot"
        );
    } else if save && !saved::restored_at_boot() {
        eprintln!(
            "ferroce: note: to have it back after a reboot, {}",
            saved::HOW_TO_RESTORE
        );
    }
    Ok(())
}
