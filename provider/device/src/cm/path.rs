//! The path between two addresses, which an address handle and a path record are made from.

use ferroce_abi::{cm as abi, sys};
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;
use zerocopy::FromZeros;

use super::address::gid;
use crate::addresses::Addresses;

pub const PORT: u8 = 1;
const HOP_LIMIT: u8 = 64;
/// A path record's selector for "exactly this value".
const EXACTLY: u8 = 2;
/// Makes a QP's `timeout` 17, about half a second, as in Linux.
const PACKET_LIFETIME: u8 = 16;

#[derive(Clone, Copy)]
pub struct Path {
    destination: Ipv6Addr,
    source: Ipv6Addr,
    source_index: u8,
    destination_index: u8,
    flow_label: u32,
    traffic_class: u8,
    packet_lifetime: u8,
}

impl Path {
    pub fn new(
        source: SocketAddr,
        destination: SocketAddr,
        traffic_class: u8,
        ack_timeout: Option<u8>,
        addresses: &Addresses,
    ) -> Self {
        let flow_label = match source {
            SocketAddr::V6(v6) if v6.flowinfo() != 0 => v6.flowinfo(),
            _ => u32::from(source.port()) * 31 + u32::from(destination.port()),
        };
        let packet_lifetime = ack_timeout.and_then(|t| t.checked_sub(1));
        Self {
            source: gid(source),
            destination: gid(destination),
            source_index: addresses.source_index(gid(source)),
            destination_index: addresses.source_index(gid(destination)),
            flow_label: flow_label & 0xf_ffff,
            traffic_class,
            packet_lifetime: packet_lifetime.unwrap_or(PACKET_LIFETIME).min(30),
        }
    }

    pub fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_index: self.destination_index,
            destination_index: self.source_index,
            ..self
        }
    }

    /// There and back, as an exponent, and no less than rxe's `local_ca_ack_delay` allows.
    pub fn ack_timeout(&self) -> u8 {
        (self.packet_lifetime + 1).max(15)
    }

    pub fn timewait(&self) -> Duration {
        Duration::from_millis(1 << (self.ack_timeout() - 8))
    }

    pub fn ah_attr(&self) -> abi::AhAttr {
        let grh = abi::GlobalRoute {
            dgid: self.destination.octets(),
            flow_label: self.flow_label,
            sgid_index: self.source_index,
            hop_limit: HOP_LIMIT,
            traffic_class: self.traffic_class,
            reserved: 0,
        };
        abi::AhAttr {
            grh,
            is_global: 1,
            port_num: PORT,
            ..FromZeros::new_zeroed()
        }
    }

    pub fn describe(&self, record: &mut abi::PathRecord) {
        record.flow_label = self.flow_label.into();
        record.reversible = 1;
        record.numb_path = 1;
        record.mtu = sys::IBV_MTU_4096;
        record.hop_limit = HOP_LIMIT;
        record.traffic_class = self.traffic_class;
        record.packet_life_time = self.packet_lifetime;
        record.mtu_selector = EXACTLY;
        record.rate_selector = EXACTLY;
        record.packet_life_time_selector = EXACTLY;
    }
}
