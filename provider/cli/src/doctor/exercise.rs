//! The checks that register memory and move data on one device, in a child process.

use super::{
    Finding, any_problem,
    transfer::{self, Control},
};
use crate::{
    direct,
    environment::Environment,
    probe,
    system::{
        device::{self, Device},
        driver::Driver,
        gid::{self, Gid},
        own_command,
    },
    verbs::{Context, endpoint::Endpoint},
};
use anyhow::{Context as _, Result};
use nix::{
    errno::Errno,
    sys::resource::{Resource, getrlimit},
};
use std::{io, net::TcpListener, os::unix::net::UnixStream, process::Command, thread};

/// Few programs register less.
const REGION_BYTES: usize = 2 << 20;

pub fn run(device: &Device) -> Vec<Finding> {
    in_child(&mut own_command(&["exercise", "--", &device.name]))
}

pub fn run_direct(name: &str, environment: &Environment, fix: &str) -> Vec<Finding> {
    let mut command = own_command(&["exercise", "--direct", "--", name]);
    environment.apply(&mut command);
    let mut findings = in_child(&mut command);
    // The kernel's log knows nothing of this device.
    for finding in &mut findings {
        finding.fix = finding.fix.take().map(|_| fix.into());
    }
    findings
}

fn in_child(command: &mut Command) -> Vec<Finding> {
    match probe::in_child(command.env("FERROCE_LOG", "error")) {
        Ok((findings, _)) => findings,
        Err(error) => vec![no_data(&format!("{error:#}"))],
    }
}

fn no_data(cause: &str) -> Finding {
    Finding::problem(
        "data",
        format!("data does not move over it: {cause}"),
        "look for the kernel's reason with: sudo dmesg | tail",
    )
}

/// The child's side of `run` and `run_direct`.
pub fn run_here(name: &str, direct: bool) -> Result<Vec<Finding>> {
    if direct {
        return Ok(vec![both_ends(|control| {
            over_rxe(control, name, direct::GID)
        })?]);
    }
    let device = device::find(name)?;
    let mut findings = vec![locked_memory(&Context::open(name)?)];
    match loop_back(&device) {
        Ok(finding) => findings.push(finding),
        // Low locked memory stops this too, and is the thing to mend.
        Err(_) if any_problem(&findings) => {}
        Err(error) => findings.push(no_data(&format!("{error:#}"))),
    }
    Ok(findings)
}

fn locked_memory(context: &Context) -> Finding {
    let asked = format!("{} KiB", REGION_BYTES >> 10);
    let Err(error) = Endpoint::new(context, &vec![0; REGION_BYTES / 2]) else {
        return Finding::ok("memory", format!("{asked} of memory can be registered"));
    };
    let errno = error
        .downcast_ref::<io::Error>()
        .and_then(io::Error::raw_os_error)
        .map(Errno::from_raw);
    match (errno, getrlimit(Resource::RLIMIT_MEMLOCK)) {
        (Some(Errno::ENOMEM | Errno::EPERM), Ok((limit, _))) => Finding::problem(
            "memory",
            format!(
                "registering {asked} fails: the locked-memory limit is {} KiB",
                limit >> 10
            ),
            "ulimit -l unlimited; if that is refused, put \"* - memlock unlimited\" in /etc/security/limits.conf and log in again \
             (a service: LimitMEMLOCK=infinity; a container: --ulimit memlock=-1)",
        ),
        _ => no_data(&format!("{error:#}")),
    }
}

fn loop_back(device: &Device) -> Result<Finding> {
    let address = device.address().context("it has no address")?;
    if device.driver == Driver::Siw {
        let free = TcpListener::bind((address, 0))?.local_addr()?;
        return both_ends(|control| transfer::over_siw(control, device, free));
    }
    let gid = gid::best(&device.gids()).context("it has no GID")?;
    both_ends(|control| over_rxe(control, &device.name, gid))
}

/// Plays both ends, a thread each.
fn both_ends(one_end: impl Fn(&mut Control) -> Result<Finding> + Sync) -> Result<Finding> {
    let (near, far) = UnixStream::pair()?;
    thread::scope(|threads| {
        threads.spawn(|| one_end(&mut Control::new(far, false)));
        one_end(&mut Control::new(near, true))
    })
}

fn over_rxe(control: &mut Control, name: &str, gid: Gid) -> Result<Finding> {
    let context = Context::open(name)?;
    let outcome = transfer::over_rxe(control, &context, gid, context.path_mtu()?, transfer::LARGE)?;
    Ok(outcome.map_or_else(|cause| no_data(&cause), |()| transfer::moved()))
}
