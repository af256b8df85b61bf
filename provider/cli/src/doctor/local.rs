//! The checks of one device that need no second host.

use super::{
    Finding, any_problem,
    transfer::{self, Link},
};
use crate::{
    choice,
    library::Library,
    probe, status,
    system::{
        device::{self, Device, Driver},
        gid::{self, Gid},
        interface::Interface,
        shell_word,
    },
    verbs::{self, Context, endpoint::Endpoint},
};
use anyhow::{Context as _, Result};
use nix::{
    errno::Errno,
    sys::resource::{Resource, getrlimit},
};
use std::{
    fs::File,
    io,
    net::{IpAddr, TcpListener},
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::Path,
    thread,
};

/// What an rxe packet adds to its payload, as the kernel reckons it.
pub const HEADER_BYTES: u32 = 80;
/// Few programs register less.
const REGION_BYTES: usize = 2 << 20;

pub fn examine(device: &Device) -> Vec<Finding> {
    let mut findings = readiness(device);
    if !any_problem(&findings) && device.interface.is_some() {
        match probe::in_child::<Vec<Finding>>(&["exercise", "--", &device.name]) {
            Ok((found, _)) => findings.extend(found),
            Err(error) => findings.push(no_data(&format!("{error:#}"))),
        }
    }
    findings
}

/// All that can be told before any data moves.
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
        .troubles(device.driver)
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
        findings.extend(provider_and_mtu(device, interface));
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

fn provider_and_mtu(device: &Device, interface: &Interface) -> Vec<Finding> {
    if let Err(error) = verbs::require_library() {
        return vec![Finding::problem(
            "provider",
            error.to_string(),
            "sudo apt install libibverbs1 (Fedora: libibverbs)",
        )];
    }
    let probe = probe::open(&device.name);
    let enabled = choice::configured("ferroce");
    let mut causes = probe.complaints.clone();
    causes.extend((!enabled).then(|| "no file in libibverbs.d names ferroce".to_owned()));
    let fix = match Library::find() {
        Ok(_) if causes.iter().any(|cause| cause.contains("standing aside")) => {
            "install a newer ferroce, or use stock (Debian: ibverbs-providers)"
        }
        Ok(_) => "sudo ferroce enable",
        Err(_) => {
            "libferroce.so is missing: install the ferroce package again, or run `sudo make install` in its checkout"
        }
    };
    let opened = match probe.opened {
        Ok(opened) => opened,
        // A provider has claimed the device, so what the configuration lacks is beside the point.
        Err(error) if error.starts_with("ibv_open_device") => {
            let message = [vec![error], probe.complaints].concat().join("; ");
            return vec![Finding::problem(
                "provider",
                message,
                "see whether stock opens it: sudo ferroce disable",
            )];
        }
        Err(error) => {
            let stock = device.driver.to_string();
            causes.extend(
                (!choice::configured(&stock))
                    .then(|| format!("no file in libibverbs.d names stock lib{stock}")),
            );
            causes.insert(0, error);
            return vec![Finding::problem("provider", causes.join("; "), fix)];
        }
    };
    let served = format!(
        "{} serves it ({})",
        opened.provider(),
        opened.provider_file.display()
    );
    let provider = if opened.is_ferroce() {
        Finding::ok("provider", served)
    } else if !enabled {
        Finding::warning("provider", format!("{served}: {}", causes.join("; ")), fix)
    } else if causes.is_empty() {
        Finding::problem(
            "provider",
            format!("{served}: libibverbs loads it before ferroce"),
            fix,
        )
    } else {
        Finding::problem(
            "provider",
            format!(
                "{served}, although ferroce is enabled: {}",
                causes.join("; ")
            ),
            fix,
        )
    };
    [provider]
        .into_iter()
        .chain((device.driver == Driver::Rxe).then(|| mtu(opened.path_mtu, interface)))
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

fn no_data(cause: &str) -> Finding {
    Finding::problem(
        "data",
        format!("data does not move over it: {cause}"),
        "look for the kernel's reason with: sudo dmesg | tail",
    )
}

/// The checks that use the device. They run in a child process.
pub fn exercise(name: &str) -> Result<Vec<Finding>> {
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
        threads.spawn(|| one_end(device, address, port, Link::new(far, false)));
        one_end(device, address, port, Link::new(near, true))
    })
}

fn one_end(device: &Device, address: IpAddr, port: u16, mut link: Link) -> Result<Finding> {
    if device.driver == Driver::Siw {
        return transfer::over_siw(&mut link, device, (address, port).into());
    }
    let context = Context::open(&device.name)?;
    let gid = gid::best(&device.gids()).context("it has no GID")?;
    let outcome = transfer::over_rxe(
        &mut link,
        &context,
        gid,
        context.path_mtu()?,
        transfer::LARGE,
    )?;
    Ok(outcome.map_or_else(|cause| no_data(&cause), |()| transfer::moved()))
}
