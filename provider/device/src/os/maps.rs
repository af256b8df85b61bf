//! The mappings of an address space, from its `maps` file.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::errno::Errno;

#[derive(Clone, Debug, Default)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub shared: bool,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    pub path: PathBuf,
}

/// `struct procmap_query`, of Linux 6.11.
#[repr(C)]
#[derive(Default)]
pub struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    vma_flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    major: u32,
    minor: u32,
    name_size: u32,
    build_id_size: u32,
    name: u64,
    build_id: u64,
}

nix::ioctl_readwrite!(procmap_query, b'f', 17, Query);

fn query(maps: &File, address: u64) -> nix::Result<Mapping> {
    let mut name = [0_u8; libc::PATH_MAX as usize];
    let mut query = Query {
        size: size_of::<Query>() as u64,
        address,
        name_size: name.len() as u32,
        name: name.as_mut_ptr().expose_provenance() as u64,
        ..Default::default()
    };
    // SAFETY: the structure is the kernel's, and its one pointer is to a buffer of the size given.
    unsafe { procmap_query(maps.as_raw_fd(), &mut query) }?;
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(Mapping {
        range: query.start..query.end,
        readable: query.vma_flags & 1 != 0,
        writable: query.vma_flags & 2 != 0,
        shared: query.vma_flags & 8 != 0,
        offset: query.offset,
        device: libc::makedev(query.major, query.minor),
        inode: query.inode,
        path: OsStr::from_bytes(name).into(),
    })
}

fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let ((start, end), rights) = (text()?.split_once('-')?, text()?);
    let (offset, (major, minor), inode) = (hex(text()?)?, text()?.split_once(':')?, text()?);
    Some(Mapping {
        range: hex(start)?..hex(end)?,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        shared: rights.contains('s'),
        offset,
        device: libc::makedev(hex(major)? as u32, hex(minor)? as u32),
        inode: inode.parse().ok()?,
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii()).into(),
    })
}

/// The mappings that cover `range`, up to its first hole. None if the file says nothing.
pub fn covering(mut maps: &File, range: Range<u64>) -> Option<Vec<Mapping>> {
    let (mut found, mut next) = (Vec::new(), range.start);
    while next < range.end {
        match query(maps, next) {
            Ok(mapping) if mapping.range.end > next => {
                next = mapping.range.end;
                found.push(mapping);
            }
            Err(Errno::ENOTTY | Errno::EINVAL | Errno::EPERM) => break,
            Err(Errno::ENOENT) => return Some(found),
            _ => return None,
        }
    }
    if next >= range.end {
        return Some(found);
    }
    maps.rewind().ok()?;
    let lines = BufReader::new(maps).split(b'\n');
    let mut all = lines.map_while(|line| parse(&line.ok()?)).peekable();
    all.peek()?;
    for mapping in all {
        if mapping.range.contains(&next) {
            next = mapping.range.end;
            found.push(mapping);
        } else if mapping.range.start > next {
            break;
        }
        if next >= range.end {
            break;
        }
    }
    Some(found)
}
