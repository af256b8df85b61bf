//! Where the commands run: in a guest, or on this machine.

use crate::rows::{Probe, Server, Site};
use ferroce_tests::{
    Device, Guest, Image, Machine, Output, Provider, Release, Result, Setup, ensure, host,
};
use std::process::Command;
use std::time::Duration;

const ATTEMPTS: u32 = 5;
/// Root may trace anything, unless it gives up that right.
const UNDER_YAMA: &str = "echo 1 >/proc/sys/kernel/yama/ptrace_scope
trap 'echo 0 >/proc/sys/kernel/yama/ptrace_scope' EXIT
setpriv --bounding-set=-sys_ptrace --inh-caps=-all";

pub enum Place {
    Guest(Box<Guest>),
    /// With the variables that name the device.
    Host([(&'static str, String); 3]),
}

impl Place {
    pub fn boot(release: Release, site: Site) -> Result<Self> {
        let mut guest = Guest::boot(Machine {
            image: Image::Standard,
            release,
            device: if site == Site::Siw {
                Device::Siw
            } else {
                Device::Rxe
            },
            setup: Setup::Ready,
        })?;
        guest.reset(Provider::Ferroce)?;
        Ok(Self::Guest(guest.into()))
    }

    pub fn host(device: &str, address: &str, gid: u8) -> Self {
        Self::Host([
            ("DEV", device.into()),
            ("ADDR", address.into()),
            ("GID", gid.to_string()),
        ])
    }

    /// The kernel, the library and the processor, once each provider has shown that it serves.
    pub fn describe(&mut self, site: Site) -> Result<String> {
        let (direct, stock) = ((Server::Direct, Some("direct")), (Server::Stock, None));
        let servers: &[_] = match site {
            Site::Host => &[direct],
            Site::Rxe => &[stock, (Server::Ferroce, Some("rxe")), direct],
            Site::Siw => &[stock, (Server::Ferroce, Some("siw"))],
        };
        for &(server, driver) in servers {
            let log = self
                .run(site, server, "FERROCE_LOG=info ibv_devinfo -d $DEV")?
                .stderr;
            let served = log.split_once("is served by ferroce-");
            let found = served.and_then(|(_, rest)| rest.split_whitespace().next());
            ensure!(found == driver, "the wrong provider serves: {log}");
        }
        let script = r#"
            library=$(readlink "$(ldconfig -p | awk '/libibverbs.so.1 / { print $NF; exit }')")
            processor=$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo)
            echo -n "Linux $(uname -r), $library, $(nproc) x $processor""#;
        let machine = self.run(site, Server::Stock, script)?.stdout;
        let emulated = if machine.contains("QEMU") {
            "emulated"
        } else {
            "no emulation"
        };
        Ok(format!("{}: {machine} ({emulated})", site.title()))
    }

    pub fn samples(&mut self, site: Site, probe: &Probe) -> Result<Vec<f64>> {
        let script = format!("{}\n{}", include_str!("measure.sh"), probe.command);
        let mut attempt = || {
            let output = self.run(site, probe.server, &script)?;
            let samples: Vec<f64> = output
                .stdout
                .lines()
                .map(str::parse)
                .collect::<Result<_, _>>()?;
            let valid = !samples.is_empty() && samples.iter().all(|sample| sample.is_normal());
            ensure!(valid, "not figures: {samples:?}");
            Ok(samples)
        };
        // perftest prints 0 if it is disturbed while it calibrates its clock, and with -R its
        // client can connect before its server listens.
        for _ in 1..ATTEMPTS {
            match attempt() {
                Ok(samples) => return Ok(samples),
                Err(error) => eprintln!("trying again after: {error}"),
            }
        }
        attempt()
    }

    fn run(&mut self, site: Site, server: Server, script: &str) -> Result<Output> {
        let (stock_folder, ferroce_folder, build) = match self {
            Self::Guest(_) => ("/opt/stock".into(), "/opt/ferroce".into(), "/build".into()),
            Self::Host(_) => (
                format!("/usr/lib/{}-linux-gnu/libibverbs", std::env::consts::ARCH),
                host::target().join("release").display().to_string(),
                host::target().display().to_string(),
            ),
        };
        let drivers = match (server, site) {
            (Server::Stock, Site::Siw) => stock_folder + "/libsiw",
            (Server::Stock, _) => stock_folder + "/librxe",
            _ => ferroce_folder + "/libferroce",
        };
        let [build, script] = [shlex::try_quote(&build)?, shlex::try_quote(script)?];
        let wrapper = match server {
            Server::Stock | Server::Ferroce => String::new(),
            Server::Direct => "ferroce run --direct --private --".into(),
            // ib_send_bw never destroys one of its CQs.
            Server::Checked => "ferroce check --allow leak --direct --private --".into(),
            Server::UnderYama => format!("{UNDER_YAMA} ferroce run --direct --private --"),
        };
        let script = format!(
            "PATH={build}/release:{build}/guest:$PATH:/usr/sbin:/sbin
             {wrapper} bash -euo pipefail -c {script}"
        );

        match self {
            Self::Guest(guest) => {
                guest.set_env("RDMAV_DRIVERS", &drivers);
                guest.allow(Duration::from_secs(120));
                guest.run(&script)
            }
            Self::Host(device) => {
                let mut bash = Command::new("timeout");
                bash.args(["30", "bash", "-c", &script])
                    .env("RDMAV_DRIVERS", drivers);
                Output::from(bash.envs(device.clone()).output()?).success()
            }
        }
    }
}
