//! The guest's side: make the devices, run the program, send back what it does.

use super::channel::{self, Frame, Job};
use crate::{
    direct, manage, observe,
    program::failed_start,
    system::{attribute, entries, interface, module, rtnetlink, wait_for},
};
use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        reboot::{RebootMode, reboot},
        resource::{RLIM_INFINITY, Resource, setrlimit},
    },
    unistd::{self, Gid, Uid},
};
use std::{
    fs::{self, File},
    io::{self, PipeReader, PipeWriter, Read, Write},
    net::Ipv4Addr,
    os::{
        fd::AsFd,
        unix::{
            fs::{fchown, symlink},
            process::CommandExt,
        },
    },
    path::Path,
    process::Command,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(198, 51, 100, 1)];

struct Host(Mutex<File>);

impl Host {
    /// A failure means that the host has gone, and `power_off_without_host` ends the guest.
    fn send(&self, frame: Frame, data: &[u8]) {
        if let Ok(mut port) = self.0.lock() {
            let _ = channel::send(&mut *port, frame, data);
        }
    }
}

pub fn main() -> Result<u8> {
    let port =
        wait_for(Duration::from_secs(30), open_port).context("this is not a sandbox guest")?;
    let watched = port.try_clone()?;
    thread::spawn(move || power_off_without_host(&watched));
    let host = Host(Mutex::new(port.try_clone()?));
    let status = serve(&host, port).unwrap_or_else(|error| {
        host.send(
            Frame::Errors,
            format!("ferroce: in the guest: {error:#}\n").as_bytes(),
        );
        super::FAILED
    });
    unistd::sync();
    host.send(Frame::Finished, &[status]);
    // Closing the port could drop what the host has yet to read. The host ends the guest.
    loop {
        thread::park();
    }
}

fn open_port() -> Option<File> {
    let ours = |port: &Path| attribute(port.join("name")).as_deref() == Some(channel::PORT);
    let port = entries("/sys/class/virtio-ports")
        .into_iter()
        .find(|port| ours(port))?;
    File::options()
        .read(true)
        .write(true)
        .open(Path::new("/dev").join(port.file_name()?))
        .ok()
}

/// Leaves nothing running even when the command on the host is killed outright.
fn power_off_without_host(port: &File) {
    let mut hang_up = [PollFd::new(port.as_fd(), PollFlags::POLLHUP)];
    while poll(&mut hang_up, PollTimeout::NONE).is_err() {}
    let _ = reboot(RebootMode::RB_POWER_OFF);
}

fn serve(host: &Host, port: File) -> Result<u8> {
    let job: Job = serde_json::from_slice(&fs::read(
        Path::new(channel::JOB_FOLDER).join(channel::JOB_FILE),
    )?)?;
    prepare_files(&job)?;
    module::load("dummy")?;
    if let Ok(built) = File::open(Path::new(channel::JOB_FOLDER).join(super::siw::FILE)) {
        super::siw::load(&built)?;
    }
    for (position, (&driver, address)) in job.drivers.iter().zip(ADDRESSES).enumerate() {
        let interface = add_interface(&format!("eth{position}"), address)?;
        manage::create_usable(&format!("{driver}0"), driver, &interface)?;
    }
    if let Some(library) = &job.library {
        let folder = Path::new(channel::LINK_FOLDER);
        fs::create_dir_all(folder)?;
        match job.direct {
            true => direct::folder::lay_out(folder, library)?,
            false => drop(library.link_from(folder)?),
        }
    }
    resolve_host_name_to(ADDRESSES[0]).context("cannot replace /etc/hosts")?;
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)?;
    // That was for the boot. A program may keep the kernel busy, and a kernel may lack the setting.
    let _ = fs::write("/proc/sys/kernel/softlockup_panic", "0");
    host.send(Frame::Started, &[]);
    run_program(&job, host, port)
}

fn add_interface(name: &str, address: Ipv4Addr) -> Result<interface::Interface> {
    // udev would replace a random hardware address, and GID 0 with it, under a running program.
    let [a, b, c, d] = address.octets();
    rtnetlink::add_dummy(name, 9000, [2, 0, a, b, c, d])?;
    rtnetlink::add_address(&rtnetlink::find_interface(name)?, address, 24)?;
    rtnetlink::find_interface(name)
}

/// virtme-ng gives the host name loopback addresses, for which the kernel finds no RDMA device.
fn resolve_host_name_to(address: Ipv4Addr) -> Result<()> {
    const HOSTS: &str = "/etc/hosts";
    const REPLACEMENT: &str = "/run/ferroce-hosts";
    let mut hosts = format!("{address} {}\n", channel::HOST_NAME);
    for line in String::from_utf8_lossy(&fs::read(HOSTS).unwrap_or_default()).lines() {
        let words: Vec<_> = line
            .split_whitespace()
            .filter(|word| *word != channel::HOST_NAME)
            .collect();
        if words.len() > 1 {
            hosts += &(words.join(" ") + "\n");
        }
    }
    fs::write(REPLACEMENT, hosts)?;
    if !Path::new(HOSTS).exists() {
        File::create(HOSTS)?;
    }
    Ok(mount(
        Some(REPLACEMENT),
        HOSTS,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )?)
}

fn prepare_files(job: &Job) -> Result<()> {
    for (position, share) in job.shares.iter().enumerate() {
        // A read-only share is needed only where virtme-ng has hidden the host's folder.
        if share.writable || entries(&share.path).is_empty() {
            fs::create_dir_all(&share.path)?;
            let options = "trans=virtio,version=9p2000.L,access=any,cache=mmap,msize=512000";
            let tag = channel::share_tag(position);
            mount(
                Some(tag.as_str()),
                &share.path,
                Some("9p"),
                MsFlags::empty(),
                Some(options),
            )
            .with_context(|| format!("cannot mount {}", share.path.display()))?;
        }
    }
    // libibverbs warns when this is missing, as it is without ibverbs-providers.
    let _ = fs::create_dir("/etc/libibverbs.d");
    // virtme-ng points these at serial ports that nobody reads.
    for (number, name) in ["/dev/stdin", "/dev/stdout", "/dev/stderr"]
        .into_iter()
        .enumerate()
    {
        let _ = fs::remove_file(name);
        symlink(format!("/proc/self/fd/{number}"), name)?;
    }
    Ok(())
}

#[allow(unsafe_code)]
fn run_program(job: &Job, host: &Host, port: File) -> Result<u8> {
    // The user must own the pipes to open them again as /dev/stdout.
    let pipe = || io::pipe().and_then(|ends| fchown(&ends.0, Some(job.user), None).map(|()| ends));
    let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
    let mut command = Command::new(&job.command[0]);
    command
        .args(&job.command[1..])
        .env_clear()
        .envs(job.environment.iter().cloned());
    command
        .current_dir(&job.folder)
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr)
        .process_group(0);
    let (user, group) = (Uid::from_raw(job.user), Gid::from_raw(job.group));
    let others: Vec<_> = job
        .other_groups
        .iter()
        .copied()
        .map(Gid::from_raw)
        .collect();
    let become_user = move || {
        unistd::setgroups(&others)?;
        unistd::setgid(group)?;
        Ok(unistd::setuid(user)?)
    };
    // SAFETY: the closure makes three system calls and does not allocate.
    let started = unsafe { command.pre_exec(become_user) }.spawn();
    drop(command);
    let mut child = match started {
        Ok(child) => child,
        Err(error) => {
            let (message, status) = failed_start(&job.command[0], &error);
            host.send(Frame::Errors, message.as_bytes());
            return Ok(status);
        }
    };
    thread::spawn(move || feed(port, input));
    let ended = AtomicBool::new(false);
    let status = thread::scope(|threads| {
        threads.spawn(|| forward(output, Frame::Output, host, &ended));
        threads.spawn(|| forward(errors, Frame::Errors, host, &ended));
        let status = child.wait();
        ended.store(true, Ordering::SeqCst);
        status
    })?;
    Ok(observe::shell_status(status))
}

fn feed(mut port: File, mut input: PipeWriter) {
    while let Ok((_, data)) = channel::receive(&mut port) {
        if data.is_empty() || input.write_all(&data).is_err() {
            return;
        }
    }
}

/// Returns when the program ends, even if a background process still holds the pipe open.
fn forward(mut pipe: PipeReader, frame: Frame, host: &Host, ended: &AtomicBool) {
    // As large as any pipe, so one read after the end takes all that is left.
    let mut buffer = vec![0; channel::LONGEST_FRAME];
    loop {
        let last_round = ended.load(Ordering::SeqCst);
        if poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], 100u8) == Ok(1) {
            match pipe.read(&mut buffer) {
                Ok(0) | Err(_) => return,
                Ok(length) => host.send(frame, &buffer[..length]),
            }
        }
        if last_round {
            return;
        }
    }
}
