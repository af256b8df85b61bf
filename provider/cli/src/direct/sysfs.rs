//! The files that stand in for the kernel's `/sys` and `/dev`.

use ferroce_device::Addresses;
use ferroce_wire::{
    GUID,
    launch::{CM_NUMBER, VERBS_NUMBER},
};
use nix::net::if_::if_indextoname;
use std::net::Ipv6Addr;

/// The GID table as a new device fills it: each address, and the name of its interface.
pub fn gids() -> Vec<(Ipv6Addr, String)> {
    let mut table = Addresses::default();
    let named = |(gid, index)| {
        let name = if_indextoname(index).map_or("lo".into(), |it| it.to_string_lossy().into());
        (gid, name)
    };
    (0..)
        .map_while(|index| table.gid(index))
        .map(named)
        .collect()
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
            ("fw_ver", "0.0.0"),
            ("device/modalias", "ferroce:direct"),
            ("device/net/lo/ifindex", "1"),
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
