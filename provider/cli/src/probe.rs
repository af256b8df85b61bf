//! Asking libibverbs about a device, in a child process: its warnings are then ours to read,
//! and a provider that crashes or hangs becomes a finding.

use crate::{
    system::{file_name, own_command, wait_for},
    verbs::Context,
};
use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{io, path::PathBuf, process::Stdio, thread, time::Duration};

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

pub struct Probe {
    pub opened: Result<Opened, String>,
    /// Why libibverbs could not load a driver, or why ferroce stood aside or failed.
    pub complaints: Vec<String>,
}

pub fn open(device: &str) -> Probe {
    match in_child(&["probe", "--", device]) {
        Ok((opened, log)) => {
            let telling = |line: &&str| {
                line.starts_with("libibverbs:")
                    || line.contains("standing aside")
                    || line.contains("ibv_open_device")
            };
            let mut complaints: Vec<_> = log.lines().filter(telling).map(str::to_owned).collect();
            complaints.sort();
            complaints.dedup();
            Probe { opened, complaints }
        }
        Err(error) => Probe {
            opened: Err(format!("{error:#}")),
            complaints: Vec::new(),
        },
    }
}

/// The child's side of `open`.
pub fn open_here(device: &str) -> Result<Opened, String> {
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
    open().map_err(|error| format!("{error:#}"))
}

/// Runs a hidden subcommand that prints JSON. Returns that, and its stderr.
pub fn in_child<T: DeserializeOwned>(arguments: &[&str]) -> Result<(T, String)> {
    let mut command = own_command(arguments);
    // It is the kernel's path that is in question.
    command
        .env("FERROCE_LOG", "info")
        .env_remove("FERROCE_DIRECT");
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
