//! What passes between `ferroce sandbox` and its agent in the guest.

use crate::{library::Library, system::driver::Driver};
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsString,
    io::{self, Read, Write},
    path::PathBuf,
};

/// The name of the virtio serial port that carries the frames.
pub const PORT: &str = "ferroce.agent";
/// The guest's host name.
pub const HOST_NAME: &str = "sandbox";
/// Where the guest mounts the folder that holds the job and the agent.
pub const JOB_FOLDER: &str = "/run/ferroce-job";
pub const JOB_FILE: &str = "job.json";
/// Where the guest keeps the links to the library.
pub const LINK_FOLDER: &str = "/run/ferroce";

#[derive(Deserialize, Serialize)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub folder: OsString,
    pub user: u32,
    pub group: u32,
    pub other_groups: Vec<u32>,
    pub drivers: Vec<Driver>,
    pub library: Option<Library>,
    /// Whether the program gets the direct device.
    pub direct: bool,
    /// The 9p tag of each is its position.
    pub shares: Vec<Share>,
}

/// A host folder, mounted at the same path in the guest.
#[derive(Deserialize, Serialize)]
pub struct Share {
    pub path: PathBuf,
    pub writable: bool,
}

pub fn share_tag(position: usize) -> String {
    format!("ferroce.share{position}")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frame {
    /// An empty one ends the input.
    Input,
    Output,
    Errors,
    /// The devices are ready.
    Started,
    /// One byte: the exit status.
    Finished,
}

pub const LONGEST_FRAME: usize = 1 << 20;

pub fn send(channel: &mut impl Write, frame: Frame, data: &[u8]) -> io::Result<()> {
    channel.write_all(&[&[frame as u8][..], &(data.len() as u32).to_le_bytes(), data].concat())
}

pub fn receive(channel: &mut impl Read) -> io::Result<(Frame, Vec<u8>)> {
    let mut header = [0; 5];
    channel.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let length = u32::from_le_bytes(length) as usize;
    let frames = [
        Frame::Input,
        Frame::Output,
        Frame::Errors,
        Frame::Started,
        Frame::Finished,
    ];
    let frame = frames
        .into_iter()
        .find(|frame| *frame as u8 == kind && length <= LONGEST_FRAME);
    let frame = frame.ok_or(io::ErrorKind::InvalidData)?;
    let mut data = vec![0; length];
    channel.read_exact(&mut data)?;
    Ok((frame, data))
}
