//! The kinds of guest.

/// A distribution's programs and a kernel to run them on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    Debian12,
    Sid,
    Debian13,
    /// Debian 12's programs on Debian 11's kernel.
    Linux5_10,
}

impl Release {
    pub const ALL: [Self; 4] = [Self::Debian12, Self::Sid, Self::Debian13, Self::Linux5_10];

    pub fn name(self) -> &'static str {
        match self {
            Self::Debian12 => "debian12",
            Self::Sid => "sid",
            Self::Debian13 => "debian13",
            Self::Linux5_10 => "linux5.10",
        }
    }

    /// The inverse of [`Self::name`], for command lines.
    pub fn parse(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|release| release.name() == name);
        found.ok_or_else(|| format!("one of {}", Self::ALL.map(Self::name).join(", ")))
    }

    pub(crate) fn root_suite(self) -> &'static str {
        match self {
            Self::Debian12 | Self::Linux5_10 => "bookworm",
            Self::Sid => "sid",
            Self::Debian13 => "trixie",
        }
    }

    pub(crate) fn kernel_suite(self) -> &'static str {
        match self {
            Self::Linux5_10 => "bullseye",
            _ => self.root_suite(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Device {
    Rxe,
    Siw,
}

impl Device {
    /// The variables that tell a job about the device.
    pub(crate) fn variables(self) -> [(&'static str, &'static str); 4] {
        let (name, kind, module, gid) = match self {
            Self::Rxe => ("rxe0", "rxe", "rdma_rxe", "1"),
            Self::Siw => ("siw0", "siw", "siw", "0"),
        };
        [
            ("DEV", name),
            ("DEV_TYPE", kind),
            ("DEV_MODULE", module),
            ("GID", gid),
        ]
    }
}

/// How far a guest is set up before a case starts. Each has `eth0` up, with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setup {
    /// The device exists, and the stock providers are out of libibverbs' reach.
    Ready,
    /// As Debian installs it: stock in place, no RDMA module loaded, no device.
    Bare,
    /// Bare, under systemd and udev, and able to reboot. Debian 13 only.
    Systemd,
}

/// Which of a release's root file systems a guest has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Image {
    Standard,
    /// With UCX, libfabric, Open MPI, MPICH and a compiler, and without systemd.
    Middleware,
}

/// What to boot. Cases that ask for equal machines share a boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Machine {
    pub release: Release,
    pub image: Image,
    /// With [`Device::Siw`] the kernel has `siw.ko` as well as rxe.
    pub device: Device,
    pub setup: Setup,
}
