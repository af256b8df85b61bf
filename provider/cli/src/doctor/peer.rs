//! `doctor --listen` and `doctor --peer`: the path between two hosts.
//!
//! Both ends take the same steps and reach the same verdict. They meet over TCP, which proves
//! that the two addresses reach each other.

use super::{
    Finding, Level, Options, any_problem, local,
    path::{End, PathTest},
    transfer::{self, Control},
};
use crate::{
    system::{
        device::{self, Device},
        driver::Driver,
        gid::Gid,
    },
    verbs::Context,
};
use anyhow::{Context as _, Result, bail};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

pub fn examine(options: &Options) -> Vec<Finding> {
    let stream = match meet(options) {
        Ok(stream) => stream,
        Err(error) => {
            let fix = format!(
                "run `ferroce doctor --listen` on one host first and let TCP port {} through, or choose another with --port",
                options.port
            );
            return vec![Finding::problem("peer", format!("{error:#}"), fix)];
        }
    };
    let mut findings = Vec::new();
    if let Err(error) = test_path(options, stream, &mut findings) {
        findings.push(Finding::problem(
            "peer",
            format!("{error:#}"),
            "run `ferroce doctor` on each host alone, and mend what it finds",
        ));
    }
    findings
}

fn meet(options: &Options) -> Result<TcpStream> {
    let port = options.port;
    let Some(host) = &options.peer else {
        let everywhere: [SocketAddr; 2] = [
            (Ipv6Addr::UNSPECIFIED, port).into(),
            (Ipv4Addr::UNSPECIFIED, port).into(),
        ];
        let listener = TcpListener::bind(&everywhere[..])
            .with_context(|| format!("cannot listen on TCP port {port}"))?;
        eprintln!(
            "ferroce: waiting on TCP port {port}; on the other host run: ferroce doctor --peer THIS-HOST"
        );
        return Ok(listener.accept()?.0);
    };
    let addresses: Vec<_> = (host.as_str(), port)
        .to_socket_addrs()
        .with_context(|| format!("cannot find {host}"))?
        .collect();
    let mut last_error = std::io::ErrorKind::NotFound.into();
    // The listener may have been started a moment ago.
    for address in addresses.iter().cycle().take(15) {
        match TcpStream::connect_timeout(address, Duration::from_secs(5)) {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
        if last_error.kind() != std::io::ErrorKind::ConnectionRefused && addresses.len() == 1 {
            break;
        }
        thread::sleep(Duration::from_millis(400));
    }
    Err(last_error).with_context(|| format!("cannot reach a doctor on {host}, TCP port {port}"))
}

fn test_path(options: &Options, stream: TcpStream, findings: &mut Vec<Finding>) -> Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(90)))?;
    let address = stream.local_addr()?.ip().to_canonical();
    let mut control = Control::new(stream, !options.listen);
    let prepared = prepare(options, address, findings);
    let ours = prepared
        .as_ref()
        .map(|(_, _, end)| end.clone())
        .map_err(|error| format!("{error:#}"));
    let there = control.swap(&ours)?;
    let (device, context, here) = prepared?;
    let there = there.map_err(|cause| anyhow::anyhow!("on the other host, {cause}"))?;
    let mut verdicts = Vec::new();
    if here.driver != there.driver {
        let message = format!(
            "it is {}, and the device of {} is {}: the two cannot talk",
            here.driver, there.address, there.driver
        );
        verdicts.push(Finding::problem(
            "peer",
            message,
            "add a device of the same type on both hosts, and name it with --device",
        ));
    } else if here.driver == Driver::Siw {
        let listener = if options.listen {
            here.address
        } else {
            there.address
        };
        verdicts.push(transfer::over_siw(
            &mut control,
            &device,
            (listener, options.port + 1).into(),
        )?);
    } else {
        PathTest {
            control,
            device: &device,
            context,
            here,
            there,
        }
        .run(&mut verdicts)?;
    }
    findings.extend(
        verdicts
            .into_iter()
            .map(|finding| finding.about(&device.name)),
    );
    Ok(())
}

/// Finds and checks the device behind the address at which the two met.
fn prepare(
    options: &Options,
    address: IpAddr,
    findings: &mut Vec<Finding>,
) -> Result<(Device, Context, End)> {
    let has_address = |device: &Device| {
        device
            .interface
            .as_ref()
            .is_some_and(|interface| interface.addresses.contains(&address))
            || device.gids().iter().any(|gid| gid.address == address)
    };
    let candidates = options
        .device
        .as_deref()
        .map_or_else(device::list, |name| Ok(vec![device::find(name)?]))?;
    let wanted = options
        .device
        .as_deref()
        .map_or_else(|| "no device is".into(), |name| format!("{name} is not"));
    let device = candidates
        .into_iter()
        .find(has_address)
        .with_context(|| format!("{wanted} on the interface that has {address}"))?;
    // Old counts, and a dead GID that is not in use, say nothing about this path.
    let local = local::readiness(&device)
        .into_iter()
        .filter(|finding| finding.level == Level::Problem || finding.check == "provider");
    findings.extend(local.map(|finding| finding.about(&device.name)));
    if any_problem(findings) {
        bail!("{} is not ready", device.name);
    }
    let interface = device
        .interface
        .clone()
        .context("its interface is in another network namespace")?;
    let context = Context::open(&device.name)?;
    let gids = (device.driver == Driver::Rxe)
        .then(|| choose_gids(&device, address, options.gid_index))
        .transpose()?;
    let end = End {
        address,
        driver: device.driver,
        netdev: interface.name,
        link_mtu: interface.mtu,
        path_mtu: context.path_mtu()?,
        gids,
    };
    Ok((device, context, end))
}

fn choose_gids(device: &Device, address: IpAddr, asked: Option<u8>) -> Result<(Gid, Gid)> {
    let table = device.gids();
    let right = *table
        .iter()
        .find(|gid| gid.address == address)
        .with_context(|| format!("{} has no GID for {address}", device.name))?;
    let index = asked.unwrap_or(right.index);
    let tested = table.iter().find(|gid| gid.index == index);
    Ok((
        right,
        *tested.with_context(|| {
            format!(
                "wrong GID: index {index} of {} is empty; use GID index {}",
                device.name, right.index
            )
        })?,
    ))
}
