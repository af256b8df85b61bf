//! Asking libibverbs about a device, in a child process: its warnings can then be captured,
//! and a provider that crashes or hangs becomes a finding.

use crate::{
    environment::Environment,
    library::driver_name,
    system::{file_name, own_command, wait_for},
    verbs::{Context, Unclaimed, loaded_objects},
};
use anyhow::{Context as _, Result, ensure};
use ferroce_abi::libibverbs::provider_link_names;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    fmt, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

#[derive(Deserialize, Serialize)]
pub struct Opened {
    pub provider_file: PathBuf,
    pub path_mtu: u32,
}

impl Opened {
    pub fn is_ferroce(&self) -> bool {
        file_name(&self.provider_file).starts_with("libferroce")
    }

    pub fn provider(&self) -> &'static str {
        if self.is_ferroce() {
            "ferroce"
        } else {
            "stock"
        }
    }
}

#[derive(Deserialize, Serialize)]
pub enum Failure {
    /// No provider accepts the device.
    Unclaimed,
    /// A provider accepts it, and then fails, crashes or hangs.
    Broken(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unclaimed => Unclaimed.fmt(out),
            Self::Broken(cause) => out.write_str(cause),
        }
    }
}

#[derive(Deserialize, Serialize)]
pub struct Probe {
    pub opened: Result<Opened, Failure>,
    /// The driver name by which libibverbs loaded ferroce, if it did.
    pub ferroce_driver: Option<PathBuf>,
    /// What libibverbs and the provider printed. It is for the user to read, never to be parsed.
    #[serde(skip)]
    pub messages: Vec<String>,
}

pub fn open(device: &str) -> Probe {
    open_in(device, &Environment::default())
}

pub fn open_in(device: &str, environment: &Environment) -> Probe {
    let mut command = own_command(&["probe", "--", device]);
    environment.apply(&mut command);
    run(command.env("FERROCE_LOG", "error"))
}

/// As `open`, with ferroce loaded before any other provider, and saying what it does.
pub fn open_with_first(device: &str, ferroce_driver: &Path) -> Probe {
    let mut command = own_command(&["probe", "--", device]);
    run(command
        .env("FERROCE_LOG", "info")
        .env("RDMAV_DRIVERS", ferroce_driver))
}

fn run(command: &mut Command) -> Probe {
    match in_child(command) {
        Ok((probe, stderr)) => {
            let mut messages: Vec<_> = stderr.lines().map(str::to_owned).collect();
            messages.sort();
            messages.dedup();
            Probe { messages, ..probe }
        }
        Err(error) => Probe {
            opened: Err(Failure::Broken(format!("{error:#}"))),
            ferroce_driver: None,
            messages: Vec::new(),
        },
    }
}

/// The child's side of `open`.
pub fn open_here(device: &str) -> Probe {
    let open = || -> Result<Opened> {
        let context = Context::open(device)?;
        let provider_file = context
            .provider()
            .context("its provider cannot post sends")?;
        Ok(Opened {
            provider_file,
            path_mtu: context.path_mtu()?,
        })
    };
    let opened = open().map_err(|error| {
        if error.is::<Unclaimed>() {
            Failure::Unclaimed
        } else {
            Failure::Broken(format!("{error:#}"))
        }
    });
    let is_ours = |file: &PathBuf| provider_link_names().any(|name| file.ends_with(name));
    let link = loaded_objects().into_iter().find(is_ours);
    Probe {
        opened,
        ferroce_driver: link.as_deref().and_then(Path::parent).map(driver_name),
        messages: Vec::new(),
    }
}

/// Runs a hidden subcommand that prints JSON. Returns that, and its stderr.
pub fn in_child<T: DeserializeOwned>(command: &mut Command) -> Result<(T, String)> {
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (output, log) = child
        .stdout
        .take()
        .zip(child.stderr.take())
        .context("the child has no pipes")?;
    let output = thread::spawn(|| io::read_to_string(output).unwrap_or_default());
    let log = thread::spawn(|| io::read_to_string(log).unwrap_or_default());
    let status = wait_for(Duration::from_secs(60), || child.try_wait().ok()?);
    let _ = child.kill();
    let status = status.context("a program that uses it hangs")?;
    let log = log.join().unwrap_or_default();
    ensure!(
        status.success(),
        "a program that uses it fails ({status}): {}",
        log.lines().last().unwrap_or_default()
    );
    Ok((
        serde_json::from_str(&output.join().unwrap_or_default())?,
        log,
    ))
}
