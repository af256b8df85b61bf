//! The checks of one device that need no second host.

use super::{Finding, any_problem, exercise, provider};
use crate::{
    status,
    system::{
        device::{self, Device},
        driver::Driver,
        gid::{self, Gid},
        interface::Interface,
        shell_word,
    },
};
use std::{fs::File, io, os::unix::fs::MetadataExt, path::Path};

/// What an rxe packet adds to its payload, as the kernel reckons it.
pub const HEADER_BYTES: u32 = 80;

pub fn examine(device: &Device) -> Vec<Finding> {
    let mut findings = readiness(device);
    if !any_problem(&findings) && device.interface.is_some() {
        findings.extend(exercise::run(device));
    }
    findings
}

/// The checks that move no data.
pub fn readiness(device: &Device) -> Vec<Finding> {
    let Some(interface) = &device.interface else {
        let message = "its interface is in another network namespace, so it was not checked";
        return vec![Finding::warning(
            "namespace",
            message,
            "run `ferroce doctor` there",
        )];
    };
    let mut findings: Vec<_> = interface
        .problems(device.driver)
        .into_iter()
        .map(|(cause, fix)| Finding::problem("interface", cause, fix))
        .collect();
    if findings.is_empty() {
        findings.push(Finding::ok(
            "interface",
            format!("{} is up and has an address", interface.name),
        ));
        if device.driver == Driver::Rxe {
            findings.extend(gids(device, interface));
        }
        findings.extend(on_loopback(device, interface));
    }
    let nodes = nodes(device);
    if nodes.is_empty() {
        let (finding, opened) = provider::examine(device);
        findings.push(finding);
        let rxe = opened.filter(|_| device.driver == Driver::Rxe);
        findings.extend(rxe.map(|opened| mtu(opened.path_mtu, interface)));
    }
    findings.extend(nodes);
    findings.extend(counters(device));
    findings
}

fn on_loopback(device: &Device, interface: &Interface) -> Option<Finding> {
    match device.driver {
        _ if !interface.loopback => None,
        Driver::Rxe => Some(Finding::warning(
            "interface",
            "librdmacm programs, such as rping, cannot use rxe on a loopback interface",
            "sudo ip link add rdma0 up type dummy && sudo ip address add 192.0.2.1/24 dev rdma0 && sudo ferroce add rdma0",
        )),
        Driver::Siw => interface.zero_mac.then(|| {
            Finding::problem(
                "gid",
                format!(
                    "it has no GID, because the hardware address of {} is zero",
                    interface.name
                ),
                remake(device, interface),
            )
        }),
    }
}

fn remake(device: &Device, interface: &Interface) -> String {
    let name = shell_word(&device.name);
    let add = status::add_command(device.driver, &shell_word(&interface.name));
    format!("sudo ferroce remove {name} && {add} --name {name}")
}

fn gids(device: &Device, interface: &Interface) -> Vec<Finding> {
    let table = device.gids();
    let Some(best) = gid::best(&table) else {
        let fix = remake(device, interface);
        return vec![Finding::problem(
            "gid",
            format!("no GID holds an address of {}", interface.name),
            fix,
        )];
    };
    let mut findings = vec![Finding::ok(
        "gid",
        format!("use GID index {} ({})", best.index, best.address),
    )];
    if let Some(zero) = table.first().filter(|gid| gid.index == 0 && !gid.live) {
        findings.push(Finding::warning(
            "gid",
            why_dead(zero, &interface.name),
            how_to_choose(best),
        ));
    }
    findings
}

pub fn why_dead(gid: &Gid, netdev: &str) -> String {
    format!(
        "GID index {} is dead: it is {}, an address that {netdev} does not have, so programs that use it hang between hosts",
        gid.index, gid.address
    )
}

pub fn how_to_choose(gid: Gid) -> String {
    format!(
        "use GID index {0} (ibv_rc_pingpong -g {0}, perftest -x {0})",
        gid.index
    )
}

fn nodes(device: &Device) -> Vec<Finding> {
    let check = |node: &Path| {
        let error = File::options().read(true).write(true).open(node).err()?;
        let name = node.display();
        let container = format!("start the container with --device {name}");
        Some(match (error.kind(), node.metadata()) {
            (io::ErrorKind::NotFound, _) => {
                let remake = match device.node_number().filter(|_| node == device.node) {
                    Some((major, minor)) => format!("sudo mknod -m 666 {name} c {major} {minor}"),
                    None => "sudo modprobe -r rdma_ucm; sudo modprobe rdma_ucm".into(),
                };
                Finding::problem(
                    "node",
                    format!("{name} does not exist"),
                    format!("{container}; on a host: {remake}"),
                )
            }
            (_, Ok(file)) if error.raw_os_error() == Some(libc::EACCES) => {
                let message = format!(
                    "{name} has mode {:o} and belongs to user {}, so you may not open it",
                    file.mode() & 0o777,
                    file.uid()
                );
                Finding::problem("node", message, format!("sudo chmod 666 {name}"))
            }
            _ => Finding::problem(
                "node",
                format!("{name} cannot be opened: {error}"),
                container,
            ),
        })
    };
    [&device.node, Path::new(device::CONNECTION_NODE)]
        .into_iter()
        .filter_map(check)
        .collect()
}

fn mtu(path_mtu: u32, interface: &Interface) -> Finding {
    let both = format!(
        "path MTU {path_mtu} on {}, whose MTU is {}",
        interface.name, interface.mtu
    );
    if path_mtu + HEADER_BYTES > interface.mtu {
        let fix = format!("sudo ip link set {} mtu 1500", shell_word(&interface.name));
        Finding::problem(
            "mtu",
            format!("{both}: full packets do not fit, so large messages hang"),
            fix,
        )
    } else if path_mtu < 4096 {
        Finding::ok(
            "mtu",
            format!("{both}; large messages hang in a program that asks for more, such as 4096"),
        )
    } else {
        Finding::ok("mtu", both)
    }
}

fn counters(device: &Device) -> Vec<Finding> {
    let meanings = [
        (
            "retry_exceeded_err",
            "a peer did not answer: it had gone, or the GID, the MTU or UDP port 4791 is wrong",
            "ferroce doctor --peer HOST",
        ),
        (
            "retry_rnr_exceeded_err",
            "a peer had no receive posted",
            "post receives before the other side sends, or raise rnr_retry",
        ),
    ];
    let moved = |(name, meaning, fix): (&str, &str, &str)| {
        let count = device.counter(name).filter(|count| *count > 0)?;
        Some(Finding::warning(
            "counters",
            format!("{name} is {count}: {meaning}"),
            fix,
        ))
    };
    meanings.into_iter().filter_map(moved).collect()
}
