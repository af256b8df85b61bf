//! One netlink request and its replies.

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable, NlaBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};
use std::{convert::Infallible, io};

/// A reply's payload, left undecoded: one attribute that cannot be read, such as an alias that is
/// not UTF-8, would otherwise fail a whole dump.
pub struct Reply(pub Vec<u8>);

impl Reply {
    /// The attributes that follow a fixed header of this length.
    pub fn attributes(&self, header_length: usize) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
        NlasIterator::new(self.0.get(header_length..).unwrap_or_default()).flatten()
    }
}

impl NetlinkDeserializable for Reply {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.to_vec()))
    }
}

pub fn request(
    protocol: isize,
    message: impl NetlinkSerializable,
    flags: u16,
) -> io::Result<Vec<Reply>> {
    let mut message = NetlinkMessage::new(
        NetlinkHeader::default(),
        NetlinkPayload::InnerMessage(message),
    );
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    message.finalize();
    let mut packet = vec![0; message.buffer_len()];
    message.serialize(&mut packet);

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
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => return Ok(replies),
            }
        }
    }
}
