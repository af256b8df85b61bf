//! The Linux distribution, so that advice names its own package manager and packages.

use std::fs;

/// A distribution, or one that is derived from it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    Debian,
    Ubuntu,
    Fedora,
    Rhel,
    Other,
}

/// A package's name for apt and for dnf.
#[derive(Clone, Copy)]
pub struct Package {
    pub apt: &'static str,
    pub dnf: &'static str,
}

impl Package {
    pub const fn new(apt: &'static str, dnf: &'static str) -> Self {
        Self { apt, dnf }
    }
}

impl Distribution {
    pub fn current() -> Self {
        Self::parse(&fs::read_to_string("/etc/os-release").unwrap_or_default())
    }

    fn parse(os_release: &str) -> Self {
        let ids: Vec<_> = os_release
            .lines()
            .filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")))
            .flat_map(|value| value.split([' ', '"', '\'']))
            .collect();
        // Ubuntu also says that it is like Debian, and RHEL like Fedora.
        let known = [
            ("ubuntu", Self::Ubuntu),
            ("debian", Self::Debian),
            ("rhel", Self::Rhel),
            ("fedora", Self::Fedora),
        ];
        let found = known.into_iter().find(|(id, _)| ids.contains(id));
        found.map_or(Self::Other, |(_, distribution)| distribution)
    }

    pub fn uses_apt(self) -> bool {
        matches!(self, Self::Debian | Self::Ubuntu)
    }

    pub fn how_to_install(self, packages: &[Package]) -> String {
        let (apt, dnf): (Vec<_>, Vec<_>) = packages
            .iter()
            .map(|package| (package.apt, package.dnf))
            .unzip();
        match self {
            Self::Debian | Self::Ubuntu => format!("sudo apt install {}", apt.join(" ")),
            Self::Fedora | Self::Rhel => format!("sudo dnf install {}", dnf.join(" ")),
            Self::Other => format!("install this system's packages for {}", dnf.join(", ")),
        }
    }

    /// The package that apt has for the standard kernel.
    pub fn kernel_package(self) -> &'static str {
        match self {
            Self::Ubuntu => "linux-image-generic",
            _ if cfg!(target_arch = "aarch64") => "linux-image-arm64",
            _ => "linux-image-amd64",
        }
    }
}

/// The command that installs these packages on this machine.
pub fn how_to_install(packages: &[Package]) -> String {
    Distribution::current().how_to_install(packages)
}

#[cfg(test)]
mod tests {
    use super::{Distribution::*, *};

    #[test]
    fn a_derivative_counts_as_its_nearest_ancestor() {
        for (os_release, expected) in [
            ("ID=debian\nHOME_URL=\"https://ubuntu.example\"", Debian),
            ("ID=linuxmint\nID_LIKE=\"ubuntu debian\"", Ubuntu),
            ("ID=\"rhel\"\nID_LIKE=\"fedora\"", Rhel),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"", Rhel),
            ("ID=fedora\nVERSION_ID=41", Fedora),
            ("ID=arch", Other),
        ] {
            assert_eq!(Distribution::parse(os_release), expected, "{os_release}");
        }
    }
}
