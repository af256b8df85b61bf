//! The QEMU process of one guest.

use crate::{Device, Image, Machine, Setup, host};
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

/// What `eth0` is.
#[derive(Clone, Copy)]
pub(crate) enum Link<'a> {
    Dummy,
    /// The first guest of two, listening on this socket.
    Listen(&'a Path),
    Connect(&'a Path),
}

impl Link<'_> {
    /// This guest's address and its peer's.
    pub(crate) fn addresses(self) -> (&'static str, &'static str) {
        match self {
            Self::Dummy => ("10.0.0.1", "10.0.0.1"),
            Self::Listen(_) => ("10.0.0.1", "10.0.0.2"),
            Self::Connect(_) => ("10.0.0.2", "10.0.0.1"),
        }
    }
}

pub(crate) struct Qemu {
    process: Child,
    console: PathBuf,
}

impl Qemu {
    /// Starts a guest that sees `share` as `/share`. The stream leads to its agent.
    pub(crate) fn start(machine: Machine, link: Link, share: &Path) -> Result<(Self, UnixStream)> {
        let recipe = match machine.image {
            Image::Standard => "root",
            Image::Middleware => "middleware",
        };
        let root = host::image(recipe, machine.release.root_suite())?;
        let recipe = match machine.device {
            Device::Rxe => "kernel",
            Device::Siw => "siw",
        };
        let kernel = host::image(recipe, machine.release.kernel_suite())?;

        // setpriv ends QEMU with this process, however that ends.
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig=KILL", "qemu-system-x86_64"]);
        qemu.args(["-nodefaults", "-display", "none", "-smp", "2", "-m", "3G"]);
        // Some hosts have a /dev/kvm that hangs guests, so it is used only when asked for.
        match std::env::var_os("GUEST_KVM") {
            Some(_) => qemu.args(["-accel", "kvm", "-cpu", "host"]),
            // Emulation runs `rep movsb` a byte at a time.
            None => qemu.args(["-accel", "tcg,thread=multi", "-cpu", "max,-erms,-fsrm"]),
        };
        qemu.arg("-kernel").arg(kernel.join("vmlinuz"));
        qemu.arg("-initrd").arg(kernel.join("initrd"));
        qemu.args(["-append", &command_line(machine, link)]);
        if machine.setup != Setup::Systemd {
            qemu.arg("-no-reboot");
        }
        let disk = escaped(&root.join("root.img"));
        qemu.args([
            "-drive",
            &format!("file={disk},format=raw,if=virtio,snapshot=on"),
        ]);
        qemu.args(["-device", "virtio-rng-pci"]);

        for (tag, folder, read_only) in [
            ("share", share, "off"),
            ("repo", host::repo(), "on"),
            ("build", &host::target(), "on"),
            ("cache", &host::cache(), "on"),
            ("modules", &kernel.join("lib/modules"), "on"),
        ] {
            let path = escaped(folder);
            let options = format!("security_model=none,multidevs=remap,readonly={read_only}");
            qemu.args([
                "-virtfs",
                &format!("local,path={path},mount_tag={tag},{options}"),
            ]);
        }

        if let Link::Listen(socket) | Link::Connect(socket) = link {
            let (server, number) = match link {
                Link::Listen(_) => ("on", 1),
                _ => ("off", 2),
            };
            let address = format!("addr.type=unix,addr.path={}", escaped(socket));
            qemu.args([
                "-netdev",
                &format!("stream,id=link,server={server},{address}"),
            ]);
            let card = format!("virtio-net-pci,netdev=link,romfile=,mac=52:54:00:00:00:0{number}");
            qemu.args(["-device", &card]);
        }

        let (agent, port) = UnixStream::pair()?;
        qemu.stdin(OwnedFd::from(port));
        qemu.args([
            "-chardev",
            "socket,id=agent,fd=0",
            "-device",
            "virtio-serial-pci",
        ]);
        qemu.args(["-device", "virtserialport,chardev=agent"]);

        let console = share.join("console");
        let log = File::options().create(true).append(true).open(&console)?;
        let serial = format!("file,id=console,append=on,path={}", escaped(&console));
        qemu.args(["-chardev", &serial, "-serial", "chardev:console"]);
        qemu.stdout(log.try_clone()?).stderr(log);

        let process = qemu.spawn().context("starting QEMU")?;
        Ok((Self { process, console }, agent))
    }

    /// What the kernel, the boot script and QEMU itself have printed.
    pub(crate) fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.console).unwrap_or_default()).into_owned()
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn command_line(machine: Machine, link: Link) -> String {
    let nic = match link {
        Link::Dummy => "dummy",
        _ => "virtio_net",
    };
    let init = match machine.setup {
        Setup::Systemd => "systemd",
        _ => "agent",
    };
    let (address, _) = link.addresses();
    // A panic restarts the guest, which ends QEMU unless reboots are allowed.
    format!(
        "console=ttyS0 quiet oops=panic panic=-1 no_timer_check cryptomgr.notests norandmaps \
         net.ifnames=0 dummy.numdummies=0 GUEST_ADDR={address} GUEST_NIC={nic} GUEST_INIT={init}"
    )
}

/// A path inside a QEMU option, where a comma is written twice.
fn escaped(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}
