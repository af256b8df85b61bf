//! The host's side of a running guest: start virtme-ng, and relay the program's streams.

use super::{
    Options,
    channel::{self, Frame, Job},
    children::{Group, scratch_folder},
    kernel::Kernel,
    tools,
};
use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use std::{
    env, fmt, fs,
    io::{self, IsTerminal, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    process::Command,
    thread,
    time::Duration,
};

const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// The guest may write to these, and what it writes is thrown away.
const OVERLAID: [&str; 9] = [
    "/etc", "/home", "/lib", "/opt", "/root", "/srv", "/tmp", "/usr", "/var",
];

pub fn run(options: &Options, kernel: &Kernel, job: &Job, siw_module: Option<&Path>) -> Result<u8> {
    let scratch = scratch_folder(&env::temp_dir())?;
    fs::write(
        scratch.path().join(channel::JOB_FILE),
        serde_json::to_vec(job)?,
    )?;
    fs::copy(env::current_exe()?, scratch.path().join("ferroce"))?;
    if let Some(file) = siw_module {
        fs::copy(file, scratch.path().join(super::siw::FILE))?;
    }

    let boot = || boot_and_relay(boot_command(options, kernel, job, scratch.path())?, kernel);
    // Now and then QEMU aborts, or the kernel locks up, early in a boot. Nothing of the program has run by then.
    match boot() {
        Err(error) if error.is::<EndedInBoot>() => {
            eprintln!("ferroce: the guest ended while booting; booting it once more");
            boot()
        }
        outcome => outcome,
    }
}

/// Holds the last lines of the console.
#[derive(Debug)]
struct EndedInBoot(String);

impl fmt::Display for EndedInBoot {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the guest did not start\n{}", self.0)
    }
}

fn boot_and_relay(mut virtme: Command, kernel: &Kernel) -> Result<u8> {
    let (mut agent, qemu_end) = UnixStream::pair()?;
    fcntl(&qemu_end, FcntlArg::F_SETFD(FdFlag::empty()))?;
    virtme.args([
        "-chardev",
        &format!("socket,id=agent,fd={}", qemu_end.as_raw_fd()),
    ]);
    virtme.args(["-device", "virtio-serial-pci,id=agent-bus", "-device"]);
    virtme.arg(format!(
        "virtserialport,bus=agent-bus.0,chardev=agent,name={}",
        channel::PORT
    ));
    let (mut console, console_end) = io::pipe()?;
    virtme.stdout(console_end.try_clone()?).stderr(console_end);

    if io::stderr().is_terminal() {
        eprintln!("ferroce: booting {}", kernel.image.display());
    }
    let guest = Group::spawn(&mut virtme)?;
    drop((virtme, qemu_end));
    let console = thread::spawn(move || {
        let mut text = Vec::new();
        let _ = console.read_to_end(&mut text);
        String::from_utf8_lossy(&text).into_owned()
    });
    let outcome = relay(&mut agent);
    drop(guest);
    outcome.or_else(|error| {
        let console = console.join().unwrap_or_default();
        let lines: Vec<_> = console.lines().collect();
        let tail = lines[lines.len().saturating_sub(40)..].join("\n");
        if error.is::<EndedInBoot>() {
            bail!(EndedInBoot(tail));
        }
        bail!("{error:#}\n{tail}")
    })
}

/// Ends in QEMU's own options, so that more can follow.
fn boot_command(options: &Options, kernel: &Kernel, job: &Job, scratch: &Path) -> Result<Command> {
    let mut virtme = tools::virtme_run()?;
    virtme
        .env("TMPDIR", scratch)
        .arg("--kimg")
        .arg(&kernel.image);
    if let Some(busybox) = tools::busybox()? {
        virtme.arg("--busybox").arg(busybox);
    }
    virtme.args([
        "--mods=auto",
        "--force-9p",
        "--disable-microvm",
        "--show-boot-console",
        "--name",
        channel::HOST_NAME,
    ]);
    // An emulated boot can lock up, as in the kernel's crypto self-tests. A panic ends it.
    virtme.args(["--kopt=cryptomgr.notests", "--kopt=softlockup_panic=1"]);
    virtme.args([
        "--memory",
        &format!("{}M", options.memory),
        "--cpus",
        &options.cpus.to_string(),
    ]);
    for folder in OVERLAID
        .map(Path::new)
        .into_iter()
        .filter(|folder| folder.is_dir() && !folder.is_symlink())
    {
        virtme.arg("--overlay-rwdir").arg(folder);
    }
    let folder = channel::JOB_FOLDER;
    let start_agent = format!(
        "mkdir {folder} && mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 job {folder} && exec {folder}/ferroce sandbox-agent"
    );
    virtme.args(["--script-sh", &start_agent]);
    if options.accel.uses_kvm(&kernel.image)? {
        virtme.arg("--qemu-opts");
    } else {
        // Emulation copies a byte at a time when the guest believes `rep movsb` to be fast.
        let cpu = if cfg!(target_arch = "x86_64") {
            "max,-erms,-fsrm"
        } else {
            "cortex-a57"
        };
        virtme.args([
            "--disable-kvm",
            "--qemu-opts",
            "-accel",
            "tcg,thread=multi",
            "-cpu",
            cpu,
        ]);
    }
    export(&mut virtme, "job", scratch, false)?;
    for (position, share) in job.shares.iter().enumerate() {
        export(
            &mut virtme,
            &channel::share_tag(position),
            &share.path,
            share.writable,
        )?;
    }
    Ok(virtme)
}

/// virtme-ng's own --rwdir refuses most characters in a path.
fn export(qemu: &mut Command, tag: &str, folder: &Path, writable: bool) -> Result<()> {
    let path = folder
        .to_str()
        .with_context(|| format!("{} is not UTF-8", folder.display()))?;
    let (path, readonly) = (path.replace(',', ",,"), if writable { "off" } else { "on" });
    qemu.arg("-fsdev").arg(format!(
        "local,id={tag},security_model=none,multidevs=remap,readonly={readonly},path={path}"
    ));
    qemu.arg("-device")
        .arg(format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"));
    Ok(())
}

fn relay(agent: &mut UnixStream) -> Result<u8> {
    agent.set_read_timeout(Some(BOOT_TIMEOUT))?;
    let (mut started, mut failure) = (false, "the guest did not start");
    loop {
        let (frame, data) = match channel::receive(agent) {
            Err(error) if !started && error.kind() == io::ErrorKind::UnexpectedEof => {
                bail!(EndedInBoot(String::new()))
            }
            received => received.ok().context(failure)?,
        };
        let written = match frame {
            Frame::Output => io::stdout()
                .write_all(&data)
                .and_then(|()| io::stdout().flush()),
            Frame::Errors => io::stderr().write_all(&data),
            Frame::Finished => return data.first().copied().context(failure),
            Frame::Input => Ok(()),
            Frame::Started => {
                (started, failure) = (true, "the guest stopped before the program ended");
                agent.set_read_timeout(None)?;
                let agent = agent.try_clone()?;
                thread::spawn(move || forward_input(agent));
                Ok(())
            }
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(128 + libc::SIGPIPE as u8);
            }
            other => other.context("cannot write the program's output")?,
        }
    }
}

fn forward_input(mut agent: UnixStream) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = io::stdin().read(&mut buffer).unwrap_or(0);
        if channel::send(&mut agent, Frame::Input, &buffer[..length]).is_err() || length == 0 {
            return;
        }
    }
}
