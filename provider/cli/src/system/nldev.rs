//! Messages of the kernel's RDMA netlink.

use super::netlink::{self, Reply};
use ferroce_abi::sys::RDMA_NL_NLDEV;
use libc::NETLINK_RDMA;
use netlink_packet_core::{
    DefaultNla, EmitWriter, Emitable, EncodeError, NLM_F_DUMP, NetlinkMessagePayload, parse_string,
    parse_u32,
};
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

impl NetlinkMessagePayload for Request {
    fn message_type(&self) -> u16 {
        (RDMA_NL_NLDEV << 10 | self.command) as u16
    }
}

impl Emitable for Request {
    fn emit_value(&self, out: &mut EmitWriter) -> Result<(), EncodeError> {
        self.attributes.emit_nested(out)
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
        .find(|attribute| u32::from(attribute.kind_bare()) == kind);
    Some(found?.value().to_vec())
}
