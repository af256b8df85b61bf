//! One netlink request and its replies.

use netlink_packet_core::{
    DecodeError, DefaultNla, EmitWriter, Emitable, EncodeError, NLM_F_ACK, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkMessagePayload, NetlinkPayload,
    NlasIterator, parse_string, parse_u32,
};
use netlink_sys::{Socket, SocketAddr};
use std::io;

pub struct Request {
    protocol: isize,
    command: u16,
    flags: u16,
    header: Vec<u8>,
    attributes: Vec<DefaultNla>,
}

impl Request {
    /// `header` is the family's fixed part, which comes before the attributes.
    pub fn new(protocol: isize, command: u16, flags: u16, header: Vec<u8>) -> Self {
        Self {
            protocol,
            command,
            flags,
            header,
            attributes: Vec::new(),
        }
    }

    pub fn bytes(mut self, kind: impl Into<u32>, value: &[u8]) -> Self {
        self.attributes
            .push(DefaultNla::new(kind.into() as u16, value.to_vec()));
        self
    }

    pub fn number(self, kind: impl Into<u32>, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn text(self, kind: impl Into<u32>, value: &str) -> Self {
        self.bytes(kind, format!("{value}\0").as_bytes())
    }

    pub fn nested_text(self, kind: impl Into<u32>, inner: u16, value: &str) -> io::Result<Self> {
        let mut nest = Vec::new();
        Emitable::emit(&[DefaultNla::new(inner, value.into())], &mut nest)
            .map_err(io::Error::other)?;
        Ok(self.bytes(kind, &nest))
    }

    pub fn send(self) -> io::Result<Vec<Reply>> {
        let socket = Socket::new(self.protocol)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | NLM_F_ACK | self.flags;
        header.message_type = self.command;
        let mut packet = Vec::new();
        NetlinkMessage::new(header, NetlinkPayload::InnerMessage(self))
            .emit(&mut packet)
            .map_err(io::Error::other)?;
        socket.send(&packet, 0)?;

        let mut replies = Vec::new();
        loop {
            let (datagram, _) = socket.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
                let length = (message.header.length as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
                match message.payload {
                    NetlinkPayload::InnerMessage(reply) => replies.push(reply),
                    NetlinkPayload::Error(error) if !error.is_ack() => return Err(error.to_io()),
                    _ => return Ok(replies),
                }
            }
        }
    }
}

impl Emitable for Request {
    fn emit_value(&self, out: &mut EmitWriter<'_>) -> Result<(), EncodeError> {
        out.append(&self.header);
        self.attributes.emit_nested(out)
    }
}

impl NetlinkMessagePayload for Request {
    fn message_type(&self) -> u16 {
        self.command
    }
}

pub struct Reply(pub Vec<u8>);

impl NetlinkDeserializable for Reply {
    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self(payload.to_vec()))
    }
}

/// A run of attributes in a reply.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl Attributes<'_> {
    pub fn bytes(&self, kind: impl Into<u32>) -> Option<&[u8]> {
        let kind = kind.into();
        let mut all = NlasIterator::new(self.0).ok()?;
        Some(all.find(|nla| u32::from(nla.kind_bare()) == kind)?.value())
    }

    pub fn number(&self, kind: impl Into<u32>) -> Option<u32> {
        parse_u32(self.bytes(kind)?).ok()
    }

    pub fn text(&self, kind: impl Into<u32>) -> Option<String> {
        parse_string(self.bytes(kind)?).ok()
    }
}
