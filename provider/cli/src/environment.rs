//! Choosing a device, and the variables that put a program on it.

use crate::{
    direct::{self, policy},
    libfabric,
    library::{self, Library, PRELOAD},
    system::{become_program, device, shell_word},
};
use anyhow::{Context, Result, bail, ensure};
use ferroce_wire::launch::TOKEN_VARIABLE;
use std::{
    env,
    ffi::{OsStr, OsString},
    hash::{BuildHasher, RandomState},
    io::{self, IsTerminal},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

#[derive(clap::Args, Default)]
pub struct Choice {
    /// Use the kernel's devices, and fail if it has none
    #[arg(long, conflicts_with_all = ["direct", "private"])]
    pub kernel: bool,
    /// Use the direct device, even if the kernel has one (as FERROCE_DIRECT=1 does)
    #[arg(long)]
    pub direct: bool,
    /// Use a direct device, with its ports, that no other job shares
    #[arg(long)]
    pub private: bool,
}

/// The variables to set, and with no value those to remove.
#[derive(Default)]
pub struct Environment(pub Vec<(OsString, Option<OsString>)>);

impl Environment {
    /// Chooses the device, and lays out the files that it needs.
    pub fn prepare(choice: &Choice) -> Result<Self> {
        let asked = choice.direct || choice.private || direct::is_selected() && !choice.kernel;
        if !asked && device::any_can_be_opened() {
            return Ok(Self::kernel(&Library::find()?.driver_for_user()?));
        }
        ensure!(
            !choice.kernel,
            "the kernel has no RDMA device\n  fix: leave out --kernel, make one with `sudo ferroce add NETDEV`, or use `ferroce sandbox`"
        );
        let environment = Self::on_direct_device(choice.private)?;
        if !asked && io::stderr().is_terminal() {
            eprintln!(
                "ferroce: the kernel has no RDMA device; using the direct device, which reaches this host only"
            );
        }
        Ok(environment)
    }

    pub fn on_direct_device(private: bool) -> Result<Self> {
        if let Err(error) = policy::check() {
            bail!("{error}\n  fix: {}", policy::FIX);
        }
        Ok(Self::direct(
            &direct::folder::for_user(&Library::find()?)?,
            private,
        ))
    }

    pub fn kernel(driver: &Path) -> Self {
        let mut environment = Self::with_driver(driver);
        environment.set("LD_PRELOAD", list(None, "LD_PRELOAD", PRELOAD));
        environment.set(direct::VARIABLE, None::<&str>);
        if libfabric::cache_is_at_default() {
            environment.set(libfabric::NO_CACHE.0, Some(libfabric::NO_CACHE.1));
        }
        environment
    }

    /// `folder` is one of [`direct::folder`]'s.
    pub fn direct(folder: &Path, private: bool) -> Self {
        let mut environment = Self::with_driver(&library::driver_name(folder));
        let preload = list(Some(&folder.join(PRELOAD)), "LD_PRELOAD", PRELOAD);
        environment.set("LD_PRELOAD", preload);
        environment.set(direct::VARIABLE, Some("1"));
        if private {
            let token = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
            environment.set(direct::os_str(TOKEN_VARIABLE), Some(token));
        }
        environment
    }

    fn with_driver(driver: &Path) -> Self {
        // libibverbs reads the older name only if the newer is not set.
        let named = match env::var_os("RDMAV_DRIVERS") {
            Some(_) => "RDMAV_DRIVERS",
            None => "IBV_DRIVERS",
        };
        let drivers = list(Some(driver), named, library::DRIVER);
        Self(vec![("RDMAV_DRIVERS".into(), drivers)])
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: Option<impl Into<OsString>>) {
        self.0.push((name.into(), value.map(Into::into)));
    }

    /// Puts a library ahead of those that would be preloaded.
    pub fn preload_first(&mut self, library: &Path) {
        let set = self.0.iter().rfind(|(name, _)| name == "LD_PRELOAD");
        let others = set.map_or_else(|| env::var_os("LD_PRELOAD"), |(_, value)| value.clone());
        let all: Vec<_> = [library.into()].into_iter().chain(others).collect();
        self.set("LD_PRELOAD", Some(all.join(OsStr::new(":"))));
    }

    pub fn apply(&self, command: &mut Command) {
        for (name, value) in &self.0 {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }

    /// For a POSIX shell, or with `plain` as lines of `NAME=VALUE`.
    pub fn print(&self, plain: bool) -> Result<()> {
        let mut lines = String::new();
        for (name, value) in &self.0 {
            let (name, text) = (
                name.display(),
                value.as_deref().unwrap_or_default().to_str(),
            );
            let text = text.with_context(|| format!("{name} is not UTF-8"))?;
            ensure!(!plain || !text.contains('\n'), "{name} has a line break");
            lines += &match value {
                _ if plain => format!("{name}={text}\n"),
                Some(_) => format!("export {name}={};\n", shell_word(text)),
                None => format!("unset {name};\n"),
            };
        }
        print!("{lines}");
        Ok(())
    }
}

fn paths(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    let separators = if variable == "LD_PRELOAD" {
        b": "
    } else {
        b":;"
    };
    (value.as_bytes().split(|byte| separators.contains(byte)))
        .filter(|path| !path.is_empty())
        .map(|path| OsStr::from_bytes(path).into())
        .collect()
}

/// A variable's new value: `first`, and then its paths but for an earlier run's `our_file`.
fn list(first: Option<&Path>, variable: &str, our_file: &str) -> Option<OsString> {
    let old = paths(variable);
    let others = old
        .iter()
        .map(PathBuf::as_path)
        .filter(|path| !path.ends_with(our_file));
    let new: Vec<_> = first
        .into_iter()
        .chain(others)
        .map(Path::as_os_str)
        .collect();
    (!new.is_empty()).then(|| new.join(OsStr::new(":")))
}

/// Starts this command again without the preload, which would hide the kernel's devices from it.
pub fn leave_preload() -> Result<()> {
    if !paths("LD_PRELOAD")
        .iter()
        .any(|path| path.ends_with(PRELOAD))
    {
        return Ok(());
    }
    let mut arguments = env::args_os();
    let mut command = Command::new(env::current_exe()?);
    command
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments);
    Environment(vec![(
        "LD_PRELOAD".into(),
        list(None, "LD_PRELOAD", PRELOAD),
    )])
    .apply(&mut command);
    Err(become_program(&mut command)).context("cannot start again without the preload")
}
