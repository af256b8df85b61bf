//! The kernel's software RDMA devices.

use super::{
    attribute,
    driver::Driver,
    entries, file_name,
    gid::{self, Gid},
    interface::Interface,
    netlink::Reply,
    nldev::{Request, number, text},
    rtnetlink,
};
use anyhow::{Context, Result};
use ferroce_abi::sys;
use std::{
    io,
    net::IpAddr,
    path::{Path, PathBuf},
};

const CLASS: &str = "/sys/class/infiniband";
pub const CONNECTION_NODE: &str = "/dev/infiniband/rdma_cm";

#[derive(Clone, Debug)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub driver: Driver,
    /// The file that programs open, such as /dev/infiniband/uverbs0.
    pub node: PathBuf,
    /// None when it belongs to another network namespace.
    pub interface: Option<Interface>,
}

/// The rxe and siw devices. Hardware devices are left out, so no command can touch one.
pub fn list() -> Result<Vec<Device>> {
    // Opening the socket would load ib_core, and looking must change nothing.
    if !Path::new(CLASS).exists() {
        return Ok(Vec::new());
    }
    let interfaces = rtnetlink::interfaces()?;
    let all = Request::new(sys::RDMA_NLDEV_CMD_GET).dump();
    let all = all.context("cannot list the RDMA devices")?;
    let describe = |reply: &Reply| {
        let index = number(reply, sys::RDMA_NLDEV_ATTR_DEV_INDEX)?;
        let ask = |command| Request::new(command).number(sys::RDMA_NLDEV_ATTR_DEV_INDEX, index);
        let verbs =
            ask(sys::RDMA_NLDEV_CMD_GET_CHARDEV).text(sys::RDMA_NLDEV_ATTR_CHARDEV_TYPE, "uverbs");
        let verbs = verbs.send().ok()?.pop()?;
        let driver = match number(&verbs, sys::RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID)? {
            sys::RDMA_DRIVER_RXE => Driver::Rxe,
            sys::RDMA_DRIVER_SIW => Driver::Siw,
            _ => return None,
        };
        let port = ask(sys::RDMA_NLDEV_CMD_PORT_GET).number(sys::RDMA_NLDEV_ATTR_PORT_INDEX, 1);
        let ifindex = number(&port.send().ok()?.pop()?, sys::RDMA_NLDEV_ATTR_NDEV_INDEX);
        Some(Device {
            index,
            name: text(reply, sys::RDMA_NLDEV_ATTR_DEV_NAME)?,
            driver,
            node: Path::new("/dev/infiniband")
                .join(text(&verbs, sys::RDMA_NLDEV_ATTR_CHARDEV_NAME)?),
            interface: interfaces
                .iter()
                .find(|interface| Some(interface.index) == ifindex)
                .cloned(),
        })
    };
    Ok(all.iter().filter_map(describe).collect())
}

/// Whether the kernel has a device for programs, hardware included. A container may see one in
/// `/sys` and lack its node.
pub fn any_can_be_opened() -> bool {
    let has_node = |class: &PathBuf| Path::new("/dev/infiniband").join(file_name(class)).exists();
    entries("/sys/class/infiniband_verbs").iter().any(has_node)
}

pub fn find(name: &str) -> Result<Device> {
    let found = list()?.into_iter().find(|device| device.name == name);
    found.with_context(|| {
        format!("there is no rxe or siw device {name}; `ferroce status` lists them")
    })
}

/// Whether any RDMA device, hardware included, has this name.
pub fn name_in_use(name: &str) -> bool {
    Path::new(CLASS).join(name).exists()
}

pub fn create(name: &str, driver: Driver, netdev: &str) -> io::Result<()> {
    Request::new(sys::RDMA_NLDEV_CMD_NEWLINK)
        .text(sys::RDMA_NLDEV_ATTR_DEV_NAME, name)
        .text(sys::RDMA_NLDEV_ATTR_LINK_TYPE, &driver.to_string())
        .text(sys::RDMA_NLDEV_ATTR_NDEV_NAME, netdev)
        .send()
        .map(drop)
}

/// Blocks uninterruptibly until every program has closed the device.
pub fn delete(index: u32) -> io::Result<()> {
    Request::new(sys::RDMA_NLDEV_CMD_DELLINK)
        .number(sys::RDMA_NLDEV_ATTR_DEV_INDEX, index)
        .send()
        .map(drop)
}

impl Device {
    fn port(&self) -> PathBuf {
        Path::new(CLASS).join(&self.name).join("ports/1")
    }

    pub fn netdev(&self) -> Option<&str> {
        Some(&self.interface.as_ref()?.name)
    }

    pub fn active(&self) -> bool {
        attribute(self.port().join("state")).is_some_and(|state| state.ends_with("ACTIVE"))
    }

    /// Empty for siw: its one GID holds a MAC address, not an IP address.
    pub fn gids(&self) -> Vec<Gid> {
        match self.driver {
            Driver::Rxe => gid::table(&self.port(), self.interface.as_ref()),
            Driver::Siw => Vec::new(),
        }
    }

    /// The address that programs should use to reach this device.
    pub fn address(&self) -> Option<IpAddr> {
        match self.driver {
            Driver::Rxe => Some(gid::best(&self.gids())?.address),
            Driver::Siw => self
                .interface
                .as_ref()?
                .routable()
                .filter(|address| !address.is_loopback())
                .min_by_key(IpAddr::is_ipv6),
        }
    }

    /// One of the driver's own counters.
    pub fn counter(&self, name: &str) -> Option<u64> {
        attribute(self.port().join("hw_counters").join(name))?
            .parse()
            .ok()
    }

    /// The major and minor number that the device's node must have.
    pub fn node_number(&self) -> Option<(u64, u64)> {
        let class = Path::new("/sys/class/infiniband_verbs");
        let text = attribute(class.join(self.node.file_name()?).join("dev"))?;
        let (major, minor) = text.split_once(':')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    }
}
