//! Checked data between two ends that run the same steps and agree over a stream.

use super::Finding;
use crate::{
    system::{device::Device, gid::Gid},
    verbs::{
        Context,
        connection::{self, Connection},
        endpoint::{Endpoint, Route},
    },
};
use anyhow::{Context as _, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

/// One packet at any MTU.
pub const SMALL: usize = 64;
/// Several packets at any MTU, yet within a 64 KiB limit on locked memory.
pub const LARGE: usize = 12 << 10;
const LONGEST_LINE: u64 = 64 << 10;

/// How a step ended, with the cause in a form that can be sent.
pub type Outcome = Result<(), String>;

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// The stream over which the two ends keep in step, a line of JSON at a time.
pub struct Link {
    stream: BufReader<Box<dyn Stream>>,
    caller: bool,
}

impl Link {
    pub fn new(stream: impl Stream + 'static, caller: bool) -> Self {
        Self {
            stream: BufReader::new(Box::new(stream)),
            caller,
        }
    }

    pub fn is_caller(&self) -> bool {
        self.caller
    }

    /// Gives the other end our value, and returns its own.
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        let mut line = serde_json::to_string(ours)? + "\n";
        let sent = self.stream.get_mut().write_all(line.as_bytes());
        line.clear();
        let read = (&mut self.stream).take(LONGEST_LINE).read_line(&mut line);
        ensure!(
            sent.is_ok() && read.is_ok_and(|length| length > 0),
            "the other end stopped answering"
        );
        serde_json::from_str(&line).context("the other end is not this release of ferroce doctor")
    }

    /// Succeeds on both ends or on neither. Of two causes, the caller's is the telling one.
    fn agree<T>(&mut self, ours: &Result<T>) -> Result<Outcome> {
        let ours = ours
            .as_ref()
            .map(drop)
            .map_err(|error| format!("{error:#}"));
        let theirs = self.swap(&ours)?;
        Ok(if self.caller {
            ours.and(theirs)
        } else {
            theirs.and(ours)
        })
    }

    fn our_message(&self, length: usize) -> Vec<u8> {
        message(self.caller, length)
    }

    fn exchange(&mut self, endpoint: Result<&Endpoint, &anyhow::Error>) -> Result<Outcome> {
        let ready = endpoint.map_err(|error| anyhow::anyhow!("{error:#}"));
        if let Err(cause) = self.agree(&ready)? {
            return Ok(Err(cause));
        }
        let checked = ready?.exchange(self.caller).and_then(|received| {
            ensure!(
                received == message(!self.caller, received.len()),
                "the bytes that arrived are not those sent"
            );
            Ok(())
        });
        self.agree(&checked)
    }
}

/// Its period is prime, so a packet out of place shows.
fn message(from_caller: bool, length: usize) -> Vec<u8> {
    (0..length)
        .map(|at| (at % 251) as u8 + 1 + u8::from(from_caller))
        .collect()
}

pub fn moved() -> Finding {
    Finding::ok(
        "data",
        format!("{} KiB went each way and arrived whole", LARGE >> 10),
    )
}

pub fn over_rxe(
    link: &mut Link,
    context: &Context,
    gid: Gid,
    path_mtu: u32,
    length: usize,
) -> Result<Outcome> {
    let mut endpoint = Endpoint::new(context, &link.our_message(length))?;
    let (peer, peer_qp) = link.swap(&(gid.address, endpoint.create_qp()?))?;
    let connected = endpoint.connect(&Route {
        gid_index: gid.index,
        peer,
        peer_qp,
        path_mtu,
    });
    link.exchange(connected.as_ref().map(|()| &endpoint))
}

/// `address` is the listening end's.
pub fn over_siw(link: &mut Link, device: &Device, address: SocketAddr) -> Result<Finding> {
    if let Err(cause) = link.agree(&connection::require_library())? {
        return Ok(Finding::problem(
            "data",
            format!("{cause}, and no program can connect over siw without it"),
            "sudo apt install librdmacm1 (Fedora: librdmacm)",
        ));
    }
    if let Err(cause) = plain_tcp(link, address)? {
        let message = format!(
            "TCP port {} is blocked or taken ({cause}); siw uses the port that a program names",
            address.port()
        );
        return Ok(Finding::problem(
            "port",
            message,
            format!(
                "on {}, let that port and your program's through the firewall",
                address.ip()
            ),
        ));
    }
    let connection = if link.caller {
        Connection::towards(address)
    } else {
        Connection::listen(address)
    };
    let chosen = connection
        .as_ref()
        .ok()
        .and_then(Connection::device)
        .filter(|chosen| *chosen != device.name);
    if let Some(other) = link.swap(&chosen)?.or(chosen) {
        let message = format!(
            "no data was moved: the kernel gives {other} to programs that connect to {}",
            address.ip()
        );
        return Ok(Finding::warning(
            "data",
            message,
            format!("put the two devices on different interfaces, or: sudo ferroce remove {other}"),
        ));
    }
    let mut outcome = link.agree(&connection)?;
    if outcome.is_ok() {
        let (connection, message) = (connection?, link.our_message(LARGE));
        let endpoint = if link.caller {
            connection.connect(&message)
        } else {
            connection.accept(&message)
        };
        outcome = link.exchange(endpoint.as_ref())?;
    }
    let failed = |cause| {
        Finding::problem(
            "data",
            format!("TCP connects, but data does not move over siw: {cause}"),
            "check that the MTUs of the two hosts agree, then: sudo dmesg | tail",
        )
    };
    Ok(outcome.map_or_else(failed, |()| moved()))
}

/// Tried first because siw's own attempt on a port that drops packets blocks for minutes.
fn plain_tcp(link: &mut Link, address: SocketAddr) -> Result<Outcome> {
    let listener = (!link.caller)
        .then(|| TcpListener::bind(address))
        .transpose()
        .map_err(Into::into);
    if let Err(cause) = link.agree(&listener)? {
        return Ok(Err(cause));
    }
    let call = link
        .caller
        .then(|| TcpStream::connect_timeout(&address, Duration::from_secs(5)).map(drop));
    let outcome = link.agree(&call.transpose().map_err(Into::into));
    drop(listener);
    outcome
}
