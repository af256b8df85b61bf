//! Messages of the kernel's RDMA netlink.

use super::netlink::{self, Reply};
use ferroce_abi::sys::RDMA_NL_NLDEV;
use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_DUMP, NetlinkSerializable, parse_string, parse_u32,
};
use netlink_sys::protocols::NETLINK_RDMA;
use std::io;

pub struct Request {
    command: u32,
    attributes: Vec<DefaultNla>,
}

impl Request {
    pub fn new(command: u32) -> Self {
        Self {
            command,
            attributes: Vec::new(),
        }
    }

    fn with(mut self, kind: u32, value: Vec<u8>) -> Self {
        self.attributes.push(DefaultNla::new(kind as u16, value));
        self
    }

    pub fn number(self, kind: u32, value: u32) -> Self {
        self.with(kind, value.to_ne_bytes().into())
    }

    pub fn text(self, kind: u32, value: &str) -> Self {
        self.with(kind, format!("{value}\0").into())
    }

    pub fn send(self) -> io::Result<Vec<Reply>> {
        netlink::request(NETLINK_RDMA, self, 0)
    }

    pub fn dump(self) -> io::Result<Vec<Reply>> {
        netlink::request(NETLINK_RDMA, self, NLM_F_DUMP)
    }
}

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        (RDMA_NL_NLDEV << 10 | self.command) as u16
    }

    fn buffer_len(&self) -> usize {
        self.attributes.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        self.attributes.as_slice().emit(buffer);
    }
}

pub fn number(reply: &Reply, kind: u32) -> Option<u32> {
    parse_u32(&value(reply, kind)?).ok()
}

pub fn text(reply: &Reply, kind: u32) -> Option<String> {
    parse_string(&value(reply, kind)?).ok()
}

fn value(reply: &Reply, kind: u32) -> Option<Vec<u8>> {
    let found = reply
        .attributes(0)
        .find(|attribute| u32::from(attribute.kind()) == kind);
    Some(found?.value().to_vec())
}
