//! The files that stand in for the kernel's `/sys` and `/dev`.

use ferroce_wire::{
    FIRST_GIDS, GUID,
    launch::{CM_NUMBER, VERBS_NUMBER},
};
use nix::ifaddrs::getifaddrs;
use std::net::Ipv6Addr;

/// As many as the device reports.
const GID_TABLE_LENGTH: usize = 64;

/// The GID table as a new device fills it: each address, and the name of its interface.
pub fn gids() -> Vec<(Ipv6Addr, String)> {
    let mut gids = FIRST_GIDS.map(|gid| (gid, "lo".to_owned())).to_vec();
    for interface in getifaddrs().into_iter().flatten() {
        let address = interface.address.and_then(|socket| {
            let v4 = socket.as_sockaddr_in().map(|v4| v4.ip().to_ipv6_mapped());
            v4.or(socket.as_sockaddr_in6().map(|v6| v6.ip()))
        });
        if let Some(address) = address.filter(|it| gids.iter().all(|(known, _)| known != it)) {
            gids.push((address, interface.interface_name));
        }
    }
    gids.truncate(GID_TABLE_LENGTH);
    gids
}

/// Each file's path, and its one line.
pub fn files(name: &str) -> Vec<(String, String)> {
    let number = |(major, minor)| format!("{major}:{minor}");
    let guid = groups(&GUID.to_be_bytes());
    let device = format!("sys/class/infiniband/{name}");
    let port = format!("{device}/ports/1");
    let mut files = Vec::new();
    let mut add = |folder: &str, entries: &[(&str, &str)]| {
        let file = |(file, line): &(&str, &str)| (format!("{folder}/{file}"), line.to_string());
        files.extend(entries.iter().map(file));
    };
    add("dev/infiniband", &[("uverbs0", ""), ("rdma_cm", "")]);
    add(
        "sys/class/misc/rdma_cm",
        &[("abi_version", "4"), ("dev", &number(CM_NUMBER))],
    );
    add(
        "sys/class/infiniband_verbs",
        &[
            ("abi_version", "6"),
            ("uverbs0/abi_version", "2"),
            ("uverbs0/dev", &number(VERBS_NUMBER)),
            ("uverbs0/ibdev", name),
        ],
    );
    add(
        &device,
        &[
            ("node_type", "1: CA"),
            ("node_desc", "ferroce direct"),
            ("node_guid", &guid),
            ("sys_image_guid", &guid),
            ("fw_ver", env!("CARGO_PKG_VERSION")),
            ("device/modalias", "ferroce:direct"),
        ],
    );
    add(
        &port,
        &[
            ("state", "4: ACTIVE"),
            ("phys_state", "5: LinkUp"),
            ("link_layer", "Ethernet"),
            ("rate", "100 Gb/sec (4X EDR)"),
            ("lid", "0x0"),
            ("lid_mask_count", "0"),
            ("sm_lid", "0x0"),
            ("sm_sl", "0"),
            ("cap_mask", "0x00010000"),
            ("pkeys/0", "0xffff"),
        ],
    );
    for (index, (gid, interface)) in gids().iter().enumerate() {
        add(
            &port,
            &[
                (&format!("gids/{index}"), &groups(&gid.octets())),
                (&format!("gid_attrs/types/{index}"), "RoCE v2"),
                (&format!("gid_attrs/ndevs/{index}"), interface),
            ],
        );
    }
    files
}

/// As the kernel prints a GUID or a GID.
fn groups(bytes: &[u8]) -> String {
    let group = |pair: &[u8]| format!("{:02x}{:02x}", pair[0], pair[1]);
    bytes.chunks(2).map(group).collect::<Vec<_>>().join(":")
}
