//! How the library that `ferroce check` preloads tells the provider of calls that are no verbs.

use std::ffi::CStr;

use crate::{Endpoint, Id};

/// The library's `extern "C" fn(Observer)`, which starts the reports.
pub const ATTACH: &CStr = c"ferroce_check_attach";

pub type Observer = extern "C" fn(&Call);

/// Memory is told of before it is given up, and after it is got.
#[repr(C, u32)]
pub enum Call {
    Freeing(u64, u64),
    Allocated(u64, u64),
    Unmapping(u64, u64),
    /// The pages stay, but the program may not read them.
    Protecting(u64, u64),
    Sleeping {
        channel: Id,
    },
    Woken {
        cq: Id,
    },
    Connected(Id, Address, Address),
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Address {
    pub ip: [u8; 16],
    pub port: u16,
}

impl From<Address> for Endpoint {
    fn from(address: Address) -> Self {
        (address.ip.into(), address.port.into())
    }
}
