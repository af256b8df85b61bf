//! Where the commands run: in a guest, or on this machine's own device.

use crate::rows::{Probe, Server};
use ferroce_tests::{
    Device, Guest, Image, Machine, Output, Provider, Release, Result, Setup, ensure, host,
};
use std::process::Command;
use std::time::Duration;

const ATTEMPTS: u32 = 5;

pub enum Place {
    Guest(Box<Guest>),
    /// With the variables that name the device.
    Host([(&'static str, String); 3]),
}

impl Place {
    pub fn boot(release: Release, device: Device) -> Result<Self> {
        let mut guest = Guest::boot(Machine {
            image: Image::Standard,
            release,
            device,
            setup: Setup::Ready,
        })?;
        guest.reset(Provider::Ferroce)?;
        Ok(Self::Guest(guest.into()))
    }

    /// The kernel, the library and the processor, once each provider has shown that it serves.
    pub fn describe(&mut self, device: Device) -> Result<String> {
        for server in [Server::Stock, Server::Ferroce] {
            let log = self
                .run(device, server, "FERROCE_LOG=info ibv_devinfo -d $DEV")?
                .stderr;
            let on_ferroce = log.contains("is served by ferroce");
            ensure!(
                on_ferroce == (server == Server::Ferroce),
                "the wrong provider serves: {log}"
            );
        }
        let script = r#"
            library=$(readlink "$(ldconfig -p | awk '/libibverbs.so.1 / { print $NF; exit }')")
            processor=$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo)
            echo -n "$DEV, Linux $(uname -r), $library, $(nproc) x $processor""#;
        let description = self.run(device, Server::Stock, script)?.stdout;
        let emulated = if description.contains("QEMU") {
            " (emulated)"
        } else {
            ""
        };
        Ok(description + emulated)
    }

    pub fn samples(&mut self, device: Device, probe: &Probe) -> Result<Vec<f64>> {
        let script = format!("{}\n{}", include_str!("measure.sh"), probe.command);
        let mut attempt = || {
            let output = self.run(device, probe.server, &script)?;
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

    fn run(&mut self, device: Device, server: Server, script: &str) -> Result<Output> {
        let (stock_folder, ferroce_folder) = match self {
            Self::Guest(_) => ("/opt/stock".into(), "/opt/ferroce".into()),
            Self::Host(_) => (
                format!("/usr/lib/{}-linux-gnu/libibverbs", std::env::consts::ARCH),
                host::target().join("release").display().to_string(),
            ),
        };
        let drivers = match (server, device) {
            (Server::Stock, Device::Rxe) => stock_folder + "/librxe",
            (Server::Stock, Device::Siw) => stock_folder + "/libsiw",
            _ => ferroce_folder + "/libferroce",
        };
        let direct = if server == Server::Direct { "1" } else { "0" };
        let variables = [
            ("RDMAV_DRIVERS", drivers.as_str()),
            ("FERROCE_DIRECT", direct),
        ];

        match self {
            Self::Guest(guest) => {
                for (name, value) in variables {
                    guest.set_env(name, value);
                }
                guest.allow(Duration::from_secs(120));
                guest.run(script)
            }
            Self::Host(device) => {
                let mut bash = Command::new("bash");
                let script = format!("PATH=$1:$PATH:/usr/sbin:/sbin\n{script}");
                bash.args(["-euo", "pipefail", "-c", &script, "bench"])
                    .arg(host::target().join("guest"));
                Output::from(bash.envs(variables).envs(device.clone()).output()?).success()
            }
        }
    }
}
