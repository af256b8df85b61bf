//! An open device file: a socket whose own address says which of the two it is. So it is known
//! in any process and under any number, and nothing need be recorded.

use std::io::Write;
use std::os::fd::BorrowedFd;

use ferroce_wire::launch;
use rustix::io::{Errno, Result};
use rustix::net::{self, SocketAddrUnix};

use crate::space;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Verbs,
    Cm,
}

impl Kind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Verbs => "ferroce/uverbs0/",
            Self::Cm => "ferroce/rdma_cm/",
        }
    }

    /// The major and minor numbers.
    pub fn number(self) -> (u32, u32) {
        match self {
            Self::Verbs => launch::VERBS_NUMBER,
            Self::Cm => launch::CM_NUMBER,
        }
    }

    /// What the kernel says of a device that has gone.
    pub fn gone(self) -> Errno {
        match self {
            Self::Verbs => Errno::IO,
            Self::Cm => Errno::NODEV,
        }
    }
}

#[derive(Clone, Copy)]
pub struct File<'a> {
    pub socket: BorrowedFd<'a>,
    pub kind: Kind,
    /// The [`space::id`] of the process that opened it, or zero.
    pub opener: u64,
}

impl<'a> File<'a> {
    /// Makes a new socket a device file.
    pub fn mark(socket: BorrowedFd<'a>, kind: Kind) -> Result<Self> {
        let (opener, unique) = (space::id()?, space::random());
        net::bind(
            socket,
            &address(format_args!("{}{opener:016x}/{unique:x}", kind.prefix()))?,
        )?;
        Ok(Self {
            socket,
            kind,
            opener,
        })
    }

    /// None for any other descriptor.
    pub fn recognise(socket: BorrowedFd<'a>) -> Option<Self> {
        let address = SocketAddrUnix::try_from(net::getsockname(socket).ok()?).ok()?;
        let name = address.abstract_name()?;
        let kind = [Kind::Verbs, Kind::Cm]
            .into_iter()
            .find(|kind| name.starts_with(kind.prefix().as_bytes()))?;
        let digits = name.get(kind.prefix().len()..)?.get(..16)?;
        let opener = u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
        Some(Self {
            socket,
            kind,
            opener,
        })
    }
}

/// An abstract address, which leaves no file behind.
pub fn address(name: std::fmt::Arguments) -> Result<SocketAddrUnix> {
    let mut text = std::io::Cursor::new([0; 64]);
    text.write_fmt(name).map_err(|_| Errno::NAMETOOLONG)?;
    SocketAddrUnix::new_abstract_name(&text.get_ref()[..text.position() as usize])
}
