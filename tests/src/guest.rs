//! A running guest, and the bash jobs run in it.

use crate::qemu::{Link, Qemu};
use crate::races::retry_after_known_races;
use crate::{Machine, Setup, host};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fmt, fs, thread};
use tempfile::TempDir;

/// For booting and for setting up: far more than a loaded host needs.
const SETUP_TIME: Duration = Duration::from_secs(240);
const STOCK_DRIVERS: &str = "/opt/stock/librxe:/opt/stock/libsiw";
const FERROCE_DRIVERS: &str = "/opt/ferroce/libferroce";
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Ferroce,
    Stock,
}

/// A script that was started with [`Guest::spawn`].
#[derive(Clone, Copy)]
pub struct Job(u32);

pub struct Output {
    /// As the shell gives it: 128 and the signal's number after a crash.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// An error, showing what was printed, unless the status is 0.
    pub fn success(self) -> Result<Self> {
        ensure!(self.status == 0, "{self}");
        Ok(self)
    }
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (stdout, stderr) = (tail(&self.stdout), tail(&self.stderr));
        write!(
            f,
            "status {}\n-- stdout\n{stdout}\n-- stderr\n{stderr}",
            self.status
        )
    }
}

pub struct Guest {
    qemu: Qemu,
    share: TempDir,
    machine: Machine,
    addresses: (&'static str, &'static str),
    requests: UnixStream,
    replies: Receiver<String>,
    jobs: u32,
    statuses: HashMap<u32, i32>,
    deadline: Instant,
    variables: BTreeMap<String, String>,
    claimed: bool,
    lost: bool,
}

impl Guest {
    /// Boots a guest whose `eth0` leads nowhere. Call [`Self::reset`] before using it.
    pub fn boot(machine: Machine) -> Result<Self> {
        retry_after_known_races(|| {
            let mut guest = Self::start(machine, Link::Dummy)?;
            guest.await_agent()?;
            Ok(guest)
        })
    }

    /// Boots two guests whose `eth0`s are joined.
    pub fn boot_pair(machine: Machine) -> Result<[Self; 2]> {
        retry_after_known_races(|| Self::boot_pair_once(machine))
    }

    fn boot_pair_once(machine: Machine) -> Result<[Self; 2]> {
        let folder = TempDir::new()?;
        let socket = folder.path().join("link");
        let first = Self::start(machine, Link::Listen(&socket))?;
        while !socket.exists() {
            ensure!(
                Instant::now() < first.deadline,
                "no link:\n{}",
                first.qemu.console()
            );
            thread::sleep(Duration::from_millis(20));
        }
        // The socket appears a moment before QEMU listens on it.
        thread::sleep(Duration::from_millis(200));
        let mut pair = [first, Self::start(machine, Link::Connect(&socket))?];
        pair.iter_mut().try_for_each(Self::await_agent)?;
        Ok(pair)
    }

    fn start(machine: Machine, link: Link) -> Result<Self> {
        host::build()?;
        let share = TempDir::with_prefix("ferroce-guest-")?;
        fs::set_permissions(&share, PermissionsExt::from_mode(0o755))?;
        let (qemu, requests) = Qemu::start(machine, link, share.path())?;
        let (sender, replies) = mpsc::channel();
        let mut lines = BufReader::new(requests.try_clone()?).lines();
        thread::spawn(move || lines.try_for_each(|line| sender.send(line.ok()?).ok()));
        Ok(Self {
            qemu,
            share,
            machine,
            addresses: link.addresses(),
            requests,
            replies,
            jobs: 0,
            statuses: HashMap::new(),
            deadline: Instant::now() + SETUP_TIME,
            variables: BTreeMap::new(),
            claimed: false,
            lost: false,
        })
    }

    /// Ends earlier jobs, empties the working folder, restores the variables and the device, and
    /// selects a provider. Before ferroce is first selected, it must prove that it has the device.
    pub fn reset(&mut self, provider: Provider) -> Result<()> {
        self.allow(SETUP_TIME);
        self.end_jobs()?;

        self.variables = env::vars()
            .filter(|(name, _)| name.starts_with("FERROCE_"))
            .collect();
        self.set_env("HOME", "/root");
        self.set_env("PATH", &format!("{SYSTEM_PATH}:/build/guest"));
        self.set_env("RELEASE", self.machine.release.name());
        self.set_env("ADDR", self.addresses.0);
        self.set_env("PEER", self.addresses.1);
        if self.machine.setup != Setup::Ready {
            return Ok(());
        }

        self.set_env(
            "PATH",
            &format!("{SYSTEM_PATH}:/build/guest:/build/release"),
        );
        self.set_env("STOCK_DRIVERS", STOCK_DRIVERS);
        self.set_env("FERROCE_DRIVERS", FERROCE_DRIVERS);
        for (name, value) in self.machine.device.variables() {
            self.set_env(name, value);
        }
        let device = format!("/sys/class/infiniband/{}", self.variables["DEV"]);
        if self.ask_agent("find", &device)? != 0 {
            self.run(". /repo/tests/guest/prepare.sh")
                .context("making the device")?;
        }
        if provider == Provider::Ferroce && !self.claimed {
            self.run(". /repo/tests/guest/claimed.sh")?;
            self.claimed = true;
        }
        self.serve(provider);
        Ok(())
    }

    /// Kills every process, and empties the working folder.
    pub fn end_jobs(&mut self) -> Result<()> {
        self.ask_agent("reset", "").map(drop)
    }

    /// Gives the status of a request that the agent serves itself.
    fn ask_agent(&mut self, request: &str, argument: &str) -> Result<i32> {
        self.jobs += 1;
        writeln!(self.requests, "{request} {} {argument}", self.jobs)?;
        Ok(self.wait(Job(self.jobs))?.status)
    }

    pub fn machine(&self) -> Machine {
        self.machine
    }

    /// The host's folder that the guest can write as `/share`.
    pub fn share(&self) -> &Path {
        self.share.path()
    }

    /// Selects the provider for later jobs.
    pub fn serve(&mut self, provider: Provider) {
        let drivers = match provider {
            Provider::Ferroce => FERROCE_DRIVERS,
            Provider::Stock => STOCK_DRIVERS,
        };
        self.set_env("RDMAV_DRIVERS", drivers);
    }

    /// Sets a variable for later jobs.
    pub fn set_env(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }

    /// Moves the deadline, after which waiting for any job fails.
    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    /// Runs a bash script, under `tests/guest/prelude.sh`, that must succeed.
    pub fn run(&mut self, script: &str) -> Result<Output> {
        self.try_run(script)?.success()
    }

    /// Runs a script whose status the caller judges.
    pub fn try_run(&mut self, script: &str) -> Result<Output> {
        let job = self.spawn(script)?;
        self.wait(job)
    }

    /// Starts a script and returns at once.
    pub fn spawn(&mut self, script: &str) -> Result<Job> {
        self.jobs += 1;
        let job = Job(self.jobs);
        let mut file = fs::File::create(self.file(job, "sh"))?;
        for (name, value) in &self.variables {
            writeln!(file, "export {name}={}", shlex::try_quote(value)?)?;
        }
        writeln!(file, ". /repo/tests/guest/prelude.sh\n{script}")?;
        fs::File::create(self.file(job, "out"))?;
        fs::File::create(self.file(job, "err"))?;
        writeln!(self.requests, "run {}", job.0)?;
        Ok(job)
    }

    /// Waits for a job's end. A guest that dies or passes its deadline is an error.
    pub fn wait(&mut self, job: Job) -> Result<Output> {
        while !self.statuses.contains_key(&job.0) {
            let reply = self
                .reply()
                .map_err(|error| anyhow!("{error}\n{}", self.printed(job)))?;
            let (number, status) = reply.split_once(' ').context("the guest restarted")?;
            self.statuses.insert(number.parse()?, status.parse()?);
        }
        Ok(Output {
            status: self.statuses[&job.0],
            stdout: self.read(job, "out"),
            stderr: self.read(job, "err"),
        })
    }

    /// The end of what a job has printed so far.
    pub fn printed(&self, job: Job) -> String {
        let (stdout, stderr) = (self.read(job, "out"), self.read(job, "err"));
        format!("-- stdout\n{}\n-- stderr\n{}", tail(&stdout), tail(&stderr))
    }

    /// The host's files that a job's stdout and stderr grow in.
    pub fn output_files(&self, job: Job) -> [PathBuf; 2] {
        [self.file(job, "out"), self.file(job, "err")]
    }

    /// Reboots a systemd guest, keeping its disk, and returns when it is up again.
    pub fn reboot(&mut self) -> Result<()> {
        ensure!(
            self.machine.setup == Setup::Systemd,
            "only a systemd guest can reboot"
        );
        self.spawn("systemctl reboot")?;
        self.await_agent()
    }

    /// Whether the guest has died or hung, and so cannot serve another case.
    pub(crate) fn is_lost(&self) -> bool {
        self.lost
    }

    fn await_agent(&mut self) -> Result<()> {
        while self.reply().context("booting")? != "ready" {}
        Ok(())
    }

    fn reply(&mut self) -> Result<String> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let cause = match self.replies.recv_timeout(left) {
            Ok(reply) => return Ok(reply),
            Err(RecvTimeoutError::Timeout) => "the deadline passed",
            Err(RecvTimeoutError::Disconnected) => "the guest died",
        };
        self.lost = true;
        bail!("{cause}\n-- console\n{}", tail(&self.qemu.console()))
    }

    fn file(&self, job: Job, extension: &str) -> PathBuf {
        self.share().join(format!("{}.{extension}", job.0))
    }

    fn read(&self, job: Job, extension: &str) -> String {
        let bytes = fs::read(self.file(job, extension)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// As much of a text's end as a failure should show.
fn tail(text: &str) -> &str {
    let start = text.rmatch_indices('\n').nth(100);
    text[start.map_or(0, |(index, _)| index + 1)..].trim_end()
}
