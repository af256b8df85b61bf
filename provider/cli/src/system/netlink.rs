//! One netlink request and its replies.

use netlink_packet_core::{
    DecodeError, Emitable, NLM_F_ACK, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkMessagePayload, NetlinkPayload, NlaBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};
use std::{ffi::c_int, io};

/// A reply's payload, left undecoded: one attribute that cannot be read, such as an alias that is
/// not UTF-8, would otherwise fail a whole dump.
pub struct Reply(pub Vec<u8>);

impl Reply {
    /// The attributes that follow a fixed header of this length.
    pub fn attributes(&self, header_length: usize) -> impl Iterator<Item = NlaBuffer<'_>> {
        let attributes = self.0.get(header_length..).unwrap_or_default();
        NlasIterator::new(attributes).into_iter().flatten()
    }
}

impl NetlinkDeserializable for Reply {
    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self(payload.to_vec()))
    }
}

pub fn request(
    protocol: c_int,
    message: impl NetlinkMessagePayload,
    flags: u16,
) -> io::Result<Vec<Reply>> {
    let mut message = NetlinkMessage::from(message);
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    let mut packet = Vec::new();
    message.emit(&mut packet).map_err(io::Error::other)?;

    let socket = Socket::new(protocol)?;
    socket.connect(&SocketAddr::new(0, 0))?;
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
