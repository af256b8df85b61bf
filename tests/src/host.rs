//! The host's side: where things are, and building what guests need.

use anyhow::{Context, Result, anyhow, ensure};
use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Mutex, OnceLock};

/// The checkout. Guests see it, read-only, as `/repo`.
pub fn repo() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().expect("the crate is in a workspace")
}

/// Cargo's target folder. Guests see it, read-only, as `/build`.
pub fn target() -> PathBuf {
    repo().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Where images and downloads are kept. Guests see it, read-only, as `/cache`.
pub fn cache() -> PathBuf {
    let home = || env::home_dir().unwrap_or_default().join(".cache");
    let caches = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    caches.join("ferroce/guests")
}

/// Runs a command that must succeed, shows its stderr and returns its stdout.
pub fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("starting {command:?}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let status = output.status;
    ensure!(status.success(), "{command:?}: {status}\n{stdout}");
    Ok(stdout)
}

/// Ends a tool: an error is shown with its causes.
pub fn exit_code(result: Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}

/// Builds the library, the command and the C programs, once in a run.
pub fn build() -> Result<()> {
    static BUILT: OnceLock<Result<String>> = OnceLock::new();
    let make = || {
        let mut make = Command::new("make");
        stdout_of(make.args(["-s", "guest-programs"]).current_dir(repo()))
    };
    match BUILT.get_or_init(make) {
        Ok(_) => Ok(()),
        Err(error) => Err(anyhow!("{error:#}")),
    }
}

/// The folder that a recipe of `tests/images` makes. A failed build is not tried again in a run.
pub fn image(recipe: &str, suite: &str) -> Result<PathBuf> {
    static IMAGES: Mutex<BTreeMap<String, Result<String>>> = Mutex::new(BTreeMap::new());
    let get = || stdout_of(Command::new(repo().join("tests/images/get")).args([recipe, suite]));
    let mut images = IMAGES.lock().expect("nothing panics under this lock");
    match images
        .entry(format!("{recipe} {suite}"))
        .or_insert_with(get)
    {
        Ok(folder) => Ok(folder.trim_end().into()),
        Err(error) => Err(anyhow!("{error:#}")),
    }
}

/// Fetches one of conda-forge's packages, and gives its folder, relative to the cache.
pub fn conda_package(name: &str, version: &str, options: &[&str]) -> Result<PathBuf> {
    let folder = PathBuf::from(format!("{name}-{version}"));
    let prefix = cache().join(&folder);
    if !prefix.join("lib").exists() {
        let mut micromamba = Command::new("micromamba");
        micromamba.args(["create", "--yes", "--quiet"]);
        micromamba.args(["--override-channels", "-c", "conda-forge"]);
        micromamba.args(options).arg("-p").arg(&prefix);
        stdout_of(micromamba.arg(format!("{name}={version}")))
            .context("this test needs micromamba on PATH")?;
    }
    Ok(folder)
}
