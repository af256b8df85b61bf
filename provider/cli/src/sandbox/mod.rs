//! `ferroce sandbox`: a program from this file system, in a throw-away guest that has a device.
//!
//! virtme-ng boots the kernel over the host's files. In the guest it starts a copy of this
//! command, the agent, which talks to us over a serial port of its own.

mod accelerator;
pub mod agent;
mod apt;
mod cache;
mod channel;
mod children;
mod guest;
mod kernel;
mod siw;
mod tools;

use crate::{
    environment::Environment,
    library::{self, Library},
    observe::Tracing,
    program::Program,
    system::driver::Driver,
};
use accelerator::Accelerator;
use anyhow::{Context, Result, bail};
use channel::{Job, Share};
use kernel::Kernel;
use nix::unistd;
use std::{
    env, fs,
    path::{Path, PathBuf},
};
use tempfile::TempDir;

/// The exit status when the sandbox itself fails, as with env and docker.
pub const FAILED: u8 = 125;

#[derive(clap::Args)]
pub struct Options {
    /// The devices to make: rxe, siw, or rxe,siw
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_delimiter = ',',
        default_value = "rxe"
    )]
    drivers: Vec<Driver>,
    /// Run as the guest's root instead of as yourself
    #[arg(long)]
    root: bool,
    /// Give the program the direct device, beside the kernel's
    #[arg(long)]
    direct: bool,
    /// Leave the choice of provider to the machine's own configuration
    #[arg(long, conflicts_with = "direct")]
    system_provider: bool,
    /// Boot DIR/boot/vmlinuz-X, whose modules are in DIR/lib/modules/X
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The guest's memory
    #[arg(long, value_name = "MIB", default_value_t = 2048, value_parser = clap::value_parser!(u32).range(256..))]
    memory: u32,
    /// The guest's processors
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    cpus: u8,
    /// How to run the guest
    #[arg(long, default_value = "auto")]
    accel: Accelerator,
    #[command(flatten)]
    tracing: Tracing,
    #[command(flatten)]
    program: Program,
}

pub fn run(options: &Options) -> Result<u8> {
    let drivers: Vec<_> = Driver::ALL
        .into_iter()
        .filter(|driver| options.drivers.contains(driver))
        .collect();
    let library = (!options.system_provider).then(Library::find).transpose()?;
    tools::require_installed()?;
    children::clean_up_on_signals()?;
    let kernel = Kernel::choose(options.kernel.as_deref(), &drivers)?;
    let siw_module = kernel.lacks(&drivers) == Some(Driver::Siw.module());
    let siw_module = siw_module.then(|| siw::build_for(&kernel)).transpose()?;
    if let (Some(module), None) = (kernel.lacks(&drivers), &siw_module) {
        bail!(
            "the kernel module {module} is missing from {}; name another kernel with --kernel",
            kernel.modules.display()
        );
    }
    let mut job = describe_job(options, drivers, library, &kernel)?;
    let trace = |file| add_trace(&mut job, file, options.tracing.trace_limit);
    let _trace_folder = options.tracing.trace.as_deref().map(trace).transpose()?;
    guest::run(options, &kernel, &job, siw_module.as_deref())
}

/// The guest writes to a second name of the file, in a folder that holds nothing else.
fn add_trace(job: &mut Job, file: &Path, limit: u32) -> Result<TempDir> {
    let share = || -> Result<_> {
        fs::File::create(file)?;
        let file = file.canonicalize()?;
        let folder = children::scratch_folder(file.parent().unwrap_or(&file))?;
        let link = folder.path().join("trace.json");
        fs::hard_link(file, &link)?;
        Ok((folder, link))
    };
    let (folder, link) = share().with_context(|| format!("cannot write {}", file.display()))?;
    job.shares.push(Share {
        path: folder.path().to_owned(),
        writable: true,
    });
    let agent = Path::new(channel::JOB_FOLDER).join("ferroce");
    let limit = format!("--trace-limit={limit}");
    let tracer = [
        agent.into(),
        "trace".into(),
        limit.into(),
        "--trace".into(),
        link.into(),
        "--".into(),
    ];
    job.command.splice(..0, tracer);
    Ok(folder)
}

fn describe_job(
    options: &Options,
    drivers: Vec<Driver>,
    library: Option<Library>,
    kernel: &Kernel,
) -> Result<Job> {
    let folder = env::current_dir().context("cannot find the working folder")?;
    let share = |path: &Path, writable| Share {
        path: path.to_owned(),
        writable,
    };
    let mut shares = Vec::new();
    if folder == Path::new("/") {
        eprintln!("ferroce: the working folder is /, so no file that the program writes is kept");
    } else {
        shares.push(share(&folder, true));
    }
    shares.push(share(&kernel.modules, false));
    shares.extend(
        library
            .as_ref()
            .map(|library| share(library.folder(), false)),
    );

    // These name folders that the guest lacks or cannot write.
    let dropped = ["TMPDIR", "XDG_RUNTIME_DIR"];
    let mut environment: Vec<_> = env::vars_os()
        .filter(|(name, _)| !dropped.iter().any(|gone| name == gone))
        .collect();
    // Containers and some shells export the host's name.
    for (_, value) in environment
        .iter_mut()
        .filter(|(name, _)| name == "HOSTNAME")
    {
        *value = channel::HOST_NAME.into();
    }
    if library.is_some() {
        let links = Path::new(channel::LINK_FOLDER);
        let Environment(changes) = match options.direct {
            true => Environment::direct(links, false),
            false => Environment::kernel(&library::driver_name(links)),
        };
        for (name, value) in changes {
            environment.retain(|(old, _)| *old != name);
            environment.extend(value.map(|value| (name, value)));
        }
    }
    let (user, group) = if options.root {
        (0, 0)
    } else {
        (unistd::geteuid().as_raw(), unistd::getegid().as_raw())
    };
    Ok(Job {
        command: options.program.command.clone(),
        environment,
        folder: folder.into(),
        user,
        group,
        other_groups: unistd::getgroups()?
            .into_iter()
            .map(unistd::Gid::as_raw)
            .collect(),
        drivers,
        library,
        direct: options.direct,
        shares,
    })
}
