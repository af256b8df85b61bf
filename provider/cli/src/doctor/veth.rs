//! Two rxe devices on the ends of one veth pair.
//!
//! Each end then receives packets whose source is an address of this host. Linux drops those, ARP
//! requests included, so the move to RTR times out.

use super::Finding;
use crate::system::{attribute, device::Device, driver::Driver, interface::Interface, shell_word};

const STRICT_FILTER: u8 = 1;

fn setting(netdev: &str, name: &str) -> u8 {
    let text = attribute(format!("/proc/sys/net/ipv4/conf/{netdev}/{name}"));
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// The interface of an rxe device, if it has an IPv4 address. IPv6 has no such filter.
fn ipv4_interface(device: &Device) -> Option<&Interface> {
    let interface = device.interface.as_ref()?;
    let has_ipv4 = interface.addresses.iter().any(|address| address.is_ipv4());
    (device.driver == Driver::Rxe && has_ipv4).then_some(interface)
}

pub fn examine(device: &Device, all: &[Device]) -> Option<Finding> {
    let near = ipv4_interface(device)?;
    let (peer, far) = all.iter().find_map(|other| {
        let far = ipv4_interface(other)?;
        (near.veth_peer() == Some(far.index)).then_some((&other.name, far))
    })?;
    let ends = [near.name.as_str(), far.name.as_str()];
    // The kernel takes the larger of the interface's value and that of "all".
    let effective = |netdev, name| setting(netdev, name).max(setting("all", name));
    let accepts = |netdev| {
        effective(netdev, "accept_local") != 0 && effective(netdev, "rp_filter") != STRICT_FILTER
    };
    let pair = format!("{peer}, on the other end of its veth pair");
    if ends.into_iter().all(accepts) {
        return Some(Finding::ok(
            "veth",
            format!("it may exchange packets with {pair}"),
        ));
    }
    // 2 is the loose filter. It overrides a strict "all", which other interfaces may rely on.
    let filter = if setting("all", "rp_filter") == STRICT_FILTER {
        2
    } else {
        0
    };
    let assignments = ends.map(|netdev| {
        // With slashes, sysctl takes a dot in an interface's name literally.
        let folder = shell_word(&format!("net/ipv4/conf/{netdev}"));
        format!("{folder}/accept_local=1 {folder}/rp_filter={filter}")
    });
    Some(Finding::problem(
        "veth",
        format!(
            "it cannot reach {pair}: Linux drops packets from its own addresses unless both ends have accept_local=1 and rp_filter=0 (or 2)"
        ),
        format!("sudo sysctl -w {}", assignments.join(" ")),
    ))
}
