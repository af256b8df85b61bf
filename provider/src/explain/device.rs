//! What sysfs says about a device: its counters and its GIDs.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use crate::abi::sys::ibv_ah_attr;
use crate::error::Errno;
use crate::kernel;
use crate::library::gid_bytes;
use crate::log::{self, Level};

/// Empty unless the log is on.
#[derive(Default)]
pub struct Device {
    pub name: String,
    /// It is the direct device, which has no network behind it.
    pub is_direct: bool,
    port: PathBuf,
    counters_at_open: Vec<(String, u64)>,
}

impl Device {
    pub fn new(name: &CStr, sysfs_path: &CStr) -> Self {
        if !log::enabled(Level::Error) {
            return Self::default();
        }
        let port = PathBuf::from(&*sysfs_path.to_string_lossy()).join("ports/1");
        let mut device = Self {
            name: name.to_string_lossy().into(),
            port,
            ..Default::default()
        };
        device.is_direct =
            device.read("../../device/modalias").as_deref() == Some("ferroce:direct");
        device.counters_at_open = device.counters();
        device
    }

    fn read(&self, file: &str) -> Option<String> {
        Some(
            std::fs::read_to_string(self.port.join(file))
                .ok()?
                .trim()
                .into(),
        )
    }

    fn counters(&self) -> Vec<(String, u64)> {
        let files = std::fs::read_dir(self.port.join("hw_counters"))
            .into_iter()
            .flatten()
            .flatten();
        let read = |name: String| {
            Some((
                self.read(&format!("hw_counters/{name}"))?.parse().ok()?,
                name,
            ))
        };
        let mut counters: Vec<_> = files
            .filter_map(|file| read(file.file_name().into_string().ok()?))
            .map(|(value, name)| (name, value))
            .collect();
        counters.sort();
        counters
    }

    /// The kernel serves a reading of the counters again until it is `lifespan` milliseconds old.
    pub(super) fn await_fresh_counters(&self) {
        let lifespan = self
            .read("hw_counters/lifespan")
            .and_then(|text| text.parse::<u64>().ok());
        kernel::sleep(Duration::from_millis(
            lifespan.map_or(0, |ms| ms.min(20) + 10),
        ));
    }

    /// How many RNR NAKs the device's QPs have received. None unless the log is on.
    pub fn rnr_naks(&self) -> Option<u64> {
        log::enabled(Level::Error).then(|| self.read("hw_counters/rcvd_rnr_err")?.parse().ok())?
    }

    /// The counters that have risen since the device was opened, such as `rcvd_rnr_err +7`.
    pub(super) fn moved_counters(&self) -> Vec<String> {
        self.await_fresh_counters();
        let pairs = self.counters().into_iter().zip(&self.counters_at_open);
        pairs
            .filter(|((_, now), (_, then))| now > then)
            .map(|((name, now), (_, then))| format!("{name} +{}", now - then))
            .collect()
    }

    fn gid(&self, index: u8) -> Option<Ipv6Addr> {
        self.read(&format!("gids/{index}"))?
            .parse()
            .ok()
            .filter(|gid: &Ipv6Addr| !gid.is_unspecified())
    }

    /// Whether another RDMA device of this host has the address.
    fn sibling_has(&self, address: IpAddr) -> bool {
        let entries = std::fs::read_dir("/sys/class/infiniband")
            .into_iter()
            .flatten()
            .flatten();
        let mut devices = entries.map(|entry| Self {
            is_direct: false,
            name: entry.file_name().to_string_lossy().into(),
            port: entry.path().join("ports/1"),
            counters_at_open: Vec::new(),
        });
        let has_it = |device: &Self| {
            (0..=u8::MAX)
                .any(|index| device.gid(index).map(|gid| gid.to_canonical()) == Some(address))
        };
        devices.any(|device| device.name != self.name && has_it(&device))
    }

    fn gids(&self) -> String {
        let filled = (0..=u8::MAX)
            .filter_map(|index| Some(format!("{index} is {}", self.gid(index)?.to_canonical())));
        filled.collect::<Vec<_>>().join(", ")
    }
}

pub fn port(field: &str, port: u8) -> Option<String> {
    (port != 1).then(|| format!("{field} is {port}, and the device has only port 1"))
}

/// Why the kernel would not take an address, for an address handle or for a QP.
pub fn address(device: &Device, attr: &ibv_ah_attr, errno: Errno) -> Option<String> {
    if errno == Errno::EOPNOTSUPP {
        return None;
    }
    if attr.is_global == 0 {
        return Some("RoCE needs a GRH: set ah_attr.is_global to 1, with grh.dgid and grh.sgid_index (often a program's -g or -x option)".into());
    }
    let (index, destination) = (
        attr.grh.sgid_index,
        Ipv6Addr::from(gid_bytes(&attr.grh.dgid)).to_canonical(),
    );
    let source = device.gid(index).map(|gid| gid.to_canonical());
    port("ah_attr.port_num", attr.port_num).or_else(|| match source {
        None => Some(format!("grh.sgid_index {index} is an empty GID entry; {}", device.gids())),
        Some(_) if destination.is_unspecified() => Some("grh.dgid is all zeros; it must be the peer's GID".into()),
        Some(source) if source.is_ipv4() != destination.is_ipv4() => Some(format!(
            "grh.sgid_index {index} is {source} and grh.dgid is {destination}; both must be IPv4 or both IPv6 ({})",
            device.gids()
        )),
        Some(_) if errno == Errno::ETIMEDOUT && device.is_direct => Some(format!(
            "grh.dgid {destination} is not this host's, and the direct device reaches no other; use a kernel device (`ferroce run --kernel`)"
        )),
        Some(source) if errno == Errno::ETIMEDOUT && source.is_ipv4() && device.sibling_has(destination) => Some(format!(
            "grh.dgid {destination} is this host's own, on another device, and Linux ignores ARP from its own address {source}; set the sysctls net.ipv4.conf.IFACE.accept_local=1 and rp_filter=0 on both interfaces, and net.ipv4.conf.all.rp_filter=0"
        )),
        Some(source) => matches!(errno, Errno::ETIMEDOUT | Errno::ENETUNREACH | Errno::EHOSTUNREACH | Errno::ENODATA | Errno::ENODEV)
            .then(|| format!("grh.dgid {destination} cannot be reached from {source} (grh.sgid_index {index}); try ping, or `ferroce doctor`")),
    })
}
