//! Messages with descriptors. No call here waits for a client.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

pub enum Received {
    Message {
        length: usize,
        descriptors: Vec<OwnedFd>,
        /// The sender, or zero if it is outside our pid namespace.
        pid: i32,
        /// It was too long, or we had no room for its descriptors.
        truncated: bool,
    },
    Nothing,
    Closed,
}

pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> Received {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4), ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let message = match net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags) {
        Ok(message) if message.bytes != 0 => message,
        Err(Errno::AGAIN | Errno::INTR) => return Received::Nothing,
        _ => return Received::Closed,
    };
    let (mut descriptors, mut pid) = (Vec::new(), 0);
    for part in control.drain() {
        match part {
            RecvAncillaryMessage::ScmRights(passed) => descriptors.extend(passed),
            RecvAncillaryMessage::ScmCredentials(sender) => pid = sender.pid.as_raw_pid(),
            _ => {}
        }
    }
    Received::Message {
        length: message.bytes,
        descriptors,
        pid,
        truncated: message
            .flags
            .intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC),
    }
}

/// A client that has gone, or does not read its replies, loses the message.
pub fn send(socket: impl AsFd, parts: [&[u8]; 2], descriptor: Option<BorrowedFd<'_>>) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let _ = net::sendmsg(socket, &parts.map(IoSlice::new), &mut control, flags);
}
