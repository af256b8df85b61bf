//! Checked data between two ends that run the same steps and agree over a stream.

use super::Finding;
use crate::{
    system::{
        device::Device,
        distribution::{Package, how_to_install},
        gid::Gid,
    },
    verbs::{
        Context,
        connection::{self, Connection},
        endpoint::{Endpoint, Path},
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

/// The out-of-band stream over which the two ends keep in step, a line of JSON at a time.
pub struct Control {
    stream: BufReader<Box<dyn Stream>>,
    client: bool,
}

impl Control {
    pub fn new(stream: impl Stream + 'static, client: bool) -> Self {
        Self {
            stream: BufReader::new(Box::new(stream)),
            client,
        }
    }

    pub fn is_client(&self) -> bool {
        self.client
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

    /// Succeeds on both ends or on neither. If both fail, both report the client's cause.
    fn agree<T>(&mut self, ours: &Result<T>) -> Result<Outcome> {
        let ours = ours
            .as_ref()
            .map(drop)
            .map_err(|error| format!("{error:#}"));
        let theirs = self.swap(&ours)?;
        Ok(if self.client {
            ours.and(theirs)
        } else {
            theirs.and(ours)
        })
    }

    fn our_message(&self, length: usize) -> Vec<u8> {
        message(self.client, length)
    }

    fn exchange(&mut self, endpoint: Result<&Endpoint, &anyhow::Error>) -> Result<Outcome> {
        let ready = endpoint.map_err(|error| anyhow::anyhow!("{error:#}"));
        if let Err(cause) = self.agree(&ready)? {
            return Ok(Err(cause));
        }
        let checked = ready?.exchange(self.client).and_then(|received| {
            ensure!(
                received == message(!self.client, received.len()),
                "the bytes that arrived are not those sent"
            );
            Ok(())
        });
        self.agree(&checked)
    }
}

/// The pattern's period is prime, so a misplaced packet is detected.
fn message(from_client: bool, length: usize) -> Vec<u8> {
    (0..length)
        .map(|at| (at % 251) as u8 + 1 + u8::from(from_client))
        .collect()
}

pub fn moved() -> Finding {
    Finding::ok(
        "data",
        format!("{} KiB went each way and arrived whole", LARGE >> 10),
    )
}

pub fn over_rxe(
    control: &mut Control,
    context: &Context,
    gid: Gid,
    path_mtu: u32,
    length: usize,
) -> Result<Outcome> {
    let mut endpoint = Endpoint::new(context, &control.our_message(length))?;
    let (peer, peer_qp) = control.swap(&(gid.address, endpoint.create_qp()?))?;
    let connected = endpoint.connect(&Path {
        gid_index: gid.index,
        peer,
        peer_qp,
        path_mtu,
    });
    control.exchange(connected.as_ref().map(|()| &endpoint))
}

/// `address` is the listening end's.
pub fn over_siw(control: &mut Control, device: &Device, address: SocketAddr) -> Result<Finding> {
    if let Err(cause) = control.agree(&connection::require_library())? {
        return Ok(Finding::problem(
            "data",
            format!("{cause}, and no program can connect over siw without it"),
            how_to_install(&[Package::new("librdmacm1", "librdmacm")]),
        ));
    }
    if let Err(cause) = plain_tcp(control, address)? {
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
    let connection = if control.client {
        Connection::resolve(address)
    } else {
        Connection::listen(address)
    };
    let chosen = connection
        .as_ref()
        .ok()
        .and_then(Connection::device)
        .filter(|chosen| *chosen != device.name);
    if let Some(other) = control.swap(&chosen)?.or(chosen) {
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
    let mut outcome = control.agree(&connection)?;
    if outcome.is_ok() {
        let (connection, message) = (connection?, control.our_message(LARGE));
        let endpoint = if control.client {
            connection.connect(&message)
        } else {
            connection.accept(&message)
        };
        outcome = control.exchange(endpoint.as_ref())?;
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
fn plain_tcp(control: &mut Control, address: SocketAddr) -> Result<Outcome> {
    let listener = (!control.client)
        .then(|| TcpListener::bind(address))
        .transpose()
        .map_err(Into::into);
    if let Err(cause) = control.agree(&listener)? {
        return Ok(Err(cause));
    }
    let call = control
        .client
        .then(|| TcpStream::connect_timeout(&address, Duration::from_secs(5)).map(drop));
    let outcome = control.agree(&call.transpose().map_err(Into::into));
    drop(listener);
    outcome
}
