//! `doctor --listen` and `doctor --peer`: the path between two hosts.
//!
//! Both ends take the same steps and reach the same verdict. They meet over TCP, which proves
//! that the two addresses reach each other, and then change one thing at a time.

use super::{
    Finding, Level, Options, any_problem,
    local::{self, HEADER_BYTES},
    transfer::{self, LARGE, Link, SMALL},
};
use crate::{
    system::{
        device::{self, Device, Driver},
        gid::Gid,
        shell_word,
    },
    verbs::Context,
};
use anyhow::{Context as _, Result, bail};
use serde::{Deserialize, Serialize};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

/// What each end tells the other about itself.
#[derive(Clone, Deserialize, Serialize)]
struct End {
    address: IpAddr,
    driver: Driver,
    netdev: String,
    link_mtu: u32,
    path_mtu: u32,
    /// The GID of `address`, and the one under test. siw has neither.
    gids: Option<(Gid, Gid)>,
}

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
    let mut link = Link::new(stream, !options.listen);
    let prepared = prepare(options, address, findings);
    let greeting = prepared
        .as_ref()
        .map(|(_, _, end)| end.clone())
        .map_err(|error| format!("{error:#}"));
    let there = link.swap(&greeting)?;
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
            &mut link,
            &device,
            (listener, options.port + 1).into(),
        )?);
    } else {
        Path {
            link,
            device: &device,
            context,
            here,
            there,
        }
        .test(&mut verdicts)?;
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

struct Path<'a> {
    link: Link,
    device: &'a Device,
    context: Context,
    here: End,
    there: End,
}

impl Path<'_> {
    fn attempt(&mut self, gid: Gid, path_mtu: u32, length: usize) -> Result<transfer::Outcome> {
        transfer::over_rxe(&mut self.link, &self.context, gid, path_mtu, length)
    }

    fn test(&mut self, findings: &mut Vec<Finding>) -> Result<()> {
        let ((right, tested), (their_right, their_tested)) = self
            .here
            .gids
            .zip(self.there.gids)
            .context("an end has no GID")?;
        let peer = self.there.address;
        let received_before = self.device.counter("rcvd_pkts");
        if let Err(cause) = self.attempt(right, 256, SMALL)? {
            let heard = self.device.counter("rcvd_pkts") != received_before;
            findings.push(self.blocked_port(&cause, heard)?);
            return Ok(());
        }
        findings.push(Finding::ok(
            "port",
            format!("UDP port 4791 is open to and from {peer}"),
        ));

        let pair = format!(
            "GID index {} ({}) here and {} ({}) on {peer}",
            tested.index, tested.address, their_tested.index, their_tested.address
        );
        let outcome = if (tested, their_tested) == (right, their_right) {
            Ok(())
        } else {
            self.attempt(tested, 256, SMALL)?
        };
        findings.push(match outcome {
            Ok(()) => Finding::ok("gid", format!("{pair} reach each other")),
            Err(cause) => {
                let dead = [(tested, &self.here), (their_tested, &self.there)]
                    .into_iter()
                    .filter(|(gid, _)| !gid.live);
                let why: String = dead
                    .map(|(gid, end)| {
                        format!(
                            "; on {}, {}",
                            end.address,
                            local::why_dead(&gid, &end.netdev)
                        )
                    })
                    .collect();
                let fix = format!(
                    "here, {}; on {peer}, index {}",
                    local::how_to_choose(right),
                    their_right.index
                );
                Finding::problem(
                    "gid",
                    format!("wrong GID: {pair} do not reach each other ({cause}){why}"),
                    fix,
                )
            }
        });
        self.test_mtu(right, findings)
    }

    fn blocked_port(&mut self, cause: &str, heard: bool) -> Result<Finding> {
        let they_heard = self.link.swap(&heard)?;
        // The listener sends only in answer, so silence there says nothing of the way back.
        let listener_heard = if self.link.is_caller() {
            they_heard
        } else {
            heard
        };
        let (caller, listener) = if self.link.is_caller() {
            (&self.here, &self.there)
        } else {
            (&self.there, &self.here)
        };
        let (from, to) = if listener_heard {
            (listener.address, caller.address)
        } else {
            (caller.address, listener.address)
        };
        Ok(Finding::problem(
            "port",
            format!(
                "TCP passes, but no RDMA packet from {from} reaches {to} ({cause}): UDP port 4791 is most likely blocked"
            ),
            format!(
                "let it through on {to} and in any firewall between: sudo ufw allow 4791/udp, sudo firewall-cmd --add-port=4791/udp, or find the rule with sudo nft list ruleset"
            ),
        ))
    }

    fn test_mtu(&mut self, gid: Gid, findings: &mut Vec<Finding>) -> Result<()> {
        let describe = |end: &End| {
            format!(
                "{} on {} ({} has MTU {})",
                end.path_mtu, end.address, end.netdev, end.link_mtu
            )
        };
        let both = format!(
            "the path MTU is {} and {}",
            describe(&self.here),
            describe(&self.there)
        );
        let common = self.here.path_mtu.min(self.there.path_mtu).min(4096);
        let mut passing = None;
        for size in [4096, 2048, 1024, 512, 256]
            .into_iter()
            .filter(|size| *size <= common)
        {
            if self.attempt(gid, size, LARGE)?.is_ok() {
                passing = Some(size);
                break;
            }
        }
        let Some(passing) = passing else {
            findings.push(Finding::problem(
                "data",
                "small messages pass, but large ones fail at every MTU",
                "look for packet loss with: ip -s link",
            ));
            return Ok(());
        };
        let mismatch = |detail: String, link_mtu: u32| {
            let too_large = [&self.here, &self.there]
                .into_iter()
                .filter(|end| end.path_mtu > passing);
            let commands: Vec<_> = too_large
                .map(|end| {
                    format!(
                        "on {}: sudo ip link set {} mtu {link_mtu}",
                        end.address,
                        shell_word(&end.netdev)
                    )
                })
                .collect();
            let fix = format!(
                "{}; or give programs that path MTU (perftest -m {passing})",
                commands.join("; ")
            );
            Finding::problem(
                "mtu",
                format!("MTU mismatch: {both}{detail}, so small messages pass and large ones hang"),
                fix,
            )
        };
        findings.push(if passing < common {
            let link_mtu = if passing == 1024 {
                1500
            } else {
                passing + 2 * HEADER_BYTES
            };
            mismatch(
                format!(", but the network between them passes no more than {passing}"),
                link_mtu,
            )
        } else if self.here.path_mtu != self.there.path_mtu {
            mismatch(String::new(), self.here.link_mtu.min(self.there.link_mtu))
        } else {
            Finding::ok("mtu", &both)
        });
        findings.push(transfer::moved());
        Ok(())
    }
}
