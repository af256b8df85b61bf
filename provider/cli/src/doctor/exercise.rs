//! The checks that register memory and move data on one device, in a child process.

use super::{
    Finding, any_problem,
    transfer::{self, Control},
};
use crate::{
    probe,
    system::{
        device::{self, Device, Driver},
        gid, own_command,
    },
    verbs::{Context, endpoint::Endpoint},
};
use anyhow::{Context as _, Result};
use nix::{
    errno::Errno,
    sys::resource::{Resource, getrlimit},
};
use std::{
    io,
    net::{IpAddr, TcpListener},
    os::unix::net::UnixStream,
    thread,
};

/// Few programs register less.
const REGION_BYTES: usize = 2 << 20;

pub fn run(device: &Device) -> Vec<Finding> {
    let mut command = own_command(&["exercise", "--", &device.name]);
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

/// The child's side of `run`.
pub fn run_here(name: &str) -> Result<Vec<Finding>> {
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

/// Plays both ends, a thread each.
fn loop_back(device: &Device) -> Result<Finding> {
    let address = device.address().context("it has no address")?;
    let port = if device.driver == Driver::Siw {
        TcpListener::bind((address, 0))?.local_addr()?.port()
    } else {
        0
    };
    let (near, far) = UnixStream::pair()?;
    thread::scope(|threads| {
        threads.spawn(|| one_end(device, address, port, Control::new(far, false)));
        one_end(device, address, port, Control::new(near, true))
    })
}

fn one_end(device: &Device, address: IpAddr, port: u16, mut control: Control) -> Result<Finding> {
    if device.driver == Driver::Siw {
        return transfer::over_siw(&mut control, device, (address, port).into());
    }
    let context = Context::open(&device.name)?;
    let gid = gid::best(&device.gids()).context("it has no GID")?;
    let outcome = transfer::over_rxe(
        &mut control,
        &context,
        gid,
        context.path_mtu()?,
        transfer::LARGE,
    )?;
    Ok(outcome.map_or_else(|cause| no_data(&cause), |()| transfer::moved()))
}
