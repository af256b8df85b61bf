//! The command line, from which the help, the man pages and the completions are all made.

use crate::{
    check, doctor, environment::Choice, observe, run, rxe_cfg, sandbox, saved,
    system::driver::Driver,
};
use anyhow::Result;
use clap::CommandFactory;
use std::{
    fs,
    path::{Path, PathBuf},
};

/// Run programs on software RDMA, and set up Soft-RoCE (rxe) and SoftiWARP (siw) devices
#[derive(clap::Parser)]
#[command(
    name = "ferroce",
    version,
    args_conflicts_with_subcommands = true,
    after_help = "Examples:
  ferroce run -- ibv_devinfo       use RDMA on any machine, with no set-up
  ferroce check -- ./program       find the bugs that would fail on a card
  sudo ferroce add eth0            make rxe0, now and after every reboot
  ferroce                          show devices, providers and GID indices
  ferroce doctor                   find what is wrong, and how to mend it
  ferroce sandbox -- make test     use a real rxe kernel in a throw-away guest"
)]
pub struct Arguments {
    /// Print the status as JSON
    #[arg(long)]
    pub json: bool,
    #[command(subcommand)]
    pub action: Option<Action>,
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show each device, its provider and the GID index to use (the default)
    #[command(after_help = "Example:\n  ferroce status --json | jq '.devices[0].gid_index'")]
    Status {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Make a device on a network interface, and save it for every boot
    #[command(
        after_help = "Examples:\n  sudo ferroce add eth0\n  sudo ferroce add --name storage0 eth1\n  sudo ferroce add --type siw lo"
    )]
    Add {
        /// The network interface
        netdev: String,
        /// The kind of device
        #[arg(long = "type", value_name = "TYPE", default_value = "rxe")]
        driver: Driver,
        /// The device's name, instead of the next free rxeN or siwN
        #[arg(long, value_parser = saved::device_name)]
        name: Option<String>,
        /// Leave the saved list alone
        #[arg(short, long)]
        no_save: bool,
    },
    /// Delete devices, and take them off the saved list
    #[command(
        after_help = "Examples:\n  sudo ferroce remove rxe0\n  sudo ferroce remove eth0\n  sudo ferroce remove all"
    )]
    Remove {
        /// An interface, a device, or "all"
        #[arg(value_name = "NETDEV|DEVICE|all")]
        target: String,
        /// Leave the saved list alone
        #[arg(short, long)]
        no_save: bool,
    },
    /// Make the saved devices, and raise their links
    #[command(after_help = "Example:\n  sudo ferroce start")]
    Start {
        /// Raise no link, and pass over interfaces that are not there yet
        #[arg(long)]
        boot: bool,
        /// As --boot, for the interface with this index only
        #[arg(long, value_name = "N", conflicts_with = "boot")]
        ifindex: Option<u32>,
    },
    /// Delete every rxe and siw device and unload their modules; the saved list stays
    #[command(after_help = "Example:\n  sudo ferroce stop")]
    Stop,
    /// Print the saved list, which is kept in /etc/ferroce/devices
    #[command(after_help = "Example:\n  ferroce persistent")]
    Persistent,
    /// Check the set-up, move data over each device, and say how to mend what fails
    #[command(after_help = "Examples:
  ferroce doctor
  ferroce doctor --direct          the direct device only
  ferroce doctor --listen          on one host, and then
  ferroce doctor --peer 10.0.0.1   on the other

The exit status is 1 if there is a problem. Warnings leave it 0.")]
    Doctor(doctor::Options),
    /// Make ferroce the provider for every program on this machine
    #[command(
        after_help = "Examples:\n  sudo ferroce enable\n  sudo ferroce enable --config-dir /opt/rdma-core/etc/libibverbs.d"
    )]
    Enable {
        /// Also serve an rdma-core whose prefix is neither /usr nor /usr/local
        #[arg(long, value_name = "DIR")]
        config_dir: Option<PathBuf>,
        /// For package scripts: say nothing, and respect an earlier `disable`
        #[arg(long, hide = true)]
        by_package: bool,
    },
    /// Give the machine's programs back to the stock providers
    #[command(after_help = "Example:\n  sudo ferroce disable")]
    Disable {
        /// For package scripts: say nothing, and do not record it as the user's choice
        #[arg(long, hide = true)]
        by_package: bool,
    },
    /// Run a program on the kernel's devices, or on the direct device if there are none
    #[command(after_help = "Examples:
  ferroce run -- ibv_devinfo
  ferroce run -- rping -s &  ferroce run -- rping -c -a 127.0.0.1 -C 3 -v
  ferroce run --private -- make test
  ferroce run --trace trace.json -- ./program

The direct device needs no kernel module and no root, and reaches this host only.
The exit status is the program's, or 125 if ferroce itself fails.")]
    Run(run::Options),
    /// Run a program as `run` does, and report the mistakes that would fail on a card
    #[command(after_help = "Examples:
  ferroce check -- ./program
  ferroce check -- sh -c './server & sleep 1; ./client; wait'
  ferroce check --allow leak --json=findings.json -- make test

Build with -g to get files and lines. The exit status is the program's if that is not 0,
and otherwise 1 if anything but warnings was found; or 125 if ferroce itself fails.")]
    Check(check::Options),
    /// Print the variables that do for a shell what `run` does for a program
    #[command(after_help = "Examples:
  eval \"$(ferroce env)\"
  ferroce env --private --plain >> \"$GITHUB_ENV\"")]
    Env {
        #[command(flatten)]
        choice: Choice,
        /// Print lines of NAME=VALUE, with no quoting
        #[arg(long)]
        plain: bool,
    },
    /// Run a program of this file system in a throw-away guest that has a ready device
    #[command(after_help = "Examples:
  ferroce sandbox -- ibv_devinfo
  ferroce sandbox -- sh -c 'rping -s -C 3 & sleep 1; rping -c -a 192.0.2.1 -C 3 -v'

The device is on eth0, at 192.0.2.1. Files written in the working folder are kept.
The exit status is the program's, or 125 if the sandbox itself fails.")]
    Sandbox(sandbox::Options),
    /// Print the completion script for a shell
    #[command(after_help = "Example:\n  source <(ferroce completions bash)")]
    Completions { shell: clap_complete::Shell },
    #[command(flatten)]
    Internal(Internal),
}

/// Hidden subcommands, for the command's own child processes and for the build.
#[derive(clap::Subcommand)]
pub enum Internal {
    #[command(hide = true)]
    SandboxAgent,
    /// Traces a program whose environment is ready, as the sandbox's is.
    #[command(hide = true)]
    Trace {
        #[command(flatten)]
        tracing: observe::Tracing,
        #[command(flatten)]
        program: crate::program::Program,
    },
    #[command(hide = true)]
    DirectDevice,
    #[command(hide = true)]
    DeleteDevice { index: u32 },
    #[command(hide = true)]
    Probe { device: String },
    #[command(hide = true)]
    Exercise {
        device: String,
        #[arg(long)]
        direct: bool,
    },
    #[command(hide = true)]
    LinkNames,
    #[command(hide = true)]
    ManPages { folder: PathBuf },
}

pub fn print_completions(shell: clap_complete::Shell) {
    // The generators offer hidden subcommands too, so they get a command without them.
    let whole = Arguments::command();
    let public = whole
        .get_subcommands()
        .filter(|action| !action.is_hide_set())
        .cloned();
    let mut command = clap::Command::new("ferroce")
        .version(env!("CARGO_PKG_VERSION"))
        .args(whole.get_arguments())
        .subcommands(public);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "ferroce", &mut script);
    print!("{}", String::from_utf8_lossy(&script));
}

pub fn write_man_pages(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    clap_mangen::generate_to(Arguments::command(), folder)?;
    Ok(clap_mangen::generate_to(
        rxe_cfg::Arguments::command(),
        folder,
    )?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_command_lines_are_consistent() {
        Arguments::command().debug_assert();
        rxe_cfg::Arguments::command().debug_assert();
    }

    #[test]
    fn every_public_subcommand_has_an_example() {
        for action in Arguments::command()
            .get_subcommands()
            .filter(|action| !action.is_hide_set())
        {
            let examples = action
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default();
            assert!(
                examples.contains(&format!("ferroce {}", action.get_name())),
                "{action}"
            );
        }
    }
}
