//! A ring of events in a file, which one process writes and the command reads. What was written
//! stays readable however that process ends, and the process keeps no descriptor for it.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::MmapRaw;

use crate::{Event, Stamp, encoding};

/// The extension of a ring that is ready to be read.
pub const READY: &str = "ring";
const CAPACITY: usize = 1 << 21;
const LONGEST_EVENT: usize = 1 << 16;

#[repr(C, align(128))]
struct Word(AtomicU64);

#[repr(C)]
struct Header {
    /// Bytes, since the start.
    produced: Word,
    consumed: Word,
    /// The reader's process id, once it has found the ring.
    reader: Word,
    /// The writer's process id, and where that means something.
    writer: Word,
    writers_namespace: Word,
    /// Either side has left.
    closed: Word,
}

const FILE_SIZE: usize = size_of::<Header>() + CAPACITY;

fn pid_namespace() -> Option<u64> {
    Some(fs::metadata("/proc/self/ns/pid").ok()?.ino())
}

struct Ring(MmapRaw);

impl Ring {
    fn map(file: &File) -> io::Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        (map.len() == FILE_SIZE)
            .then_some(Self(map))
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping is aligned and long enough, and any bytes are valid atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The two pieces that hold `length` bytes from `position` on.
    #[inline]
    fn pieces(&self, position: u64, length: usize) -> [(*mut u8, usize); 2] {
        let data = self.0.as_mut_ptr().wrapping_add(size_of::<Header>());
        let (offset, length) = (position as usize % CAPACITY, length.min(CAPACITY));
        let first = length.min(CAPACITY - offset);
        [(data.wrapping_add(offset), first), (data, length - first)]
    }
}

pub struct Writer {
    ring: Ring,
    produced: u64,
    /// How far `produced` may go before the reader's index is looked at again.
    limit: u64,
    encoded: Box<[u8]>,
}

impl Writer {
    /// `name` is one that no other process of the job has had.
    pub fn create(folder: &Path, name: &str) -> io::Result<Self> {
        let path = folder.join(name);
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path)?;
        // SAFETY: takes no pointer. A full disk must not be a fault on a later write.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, FILE_SIZE as _) } {
            0 => {}
            errno => return Err(io::Error::from_raw_os_error(errno)),
        }
        let ring = Ring::map(&file)?;
        let header = ring.header();
        header.writer.0.store(std::process::id().into(), Relaxed);
        (header.writers_namespace.0).store(pid_namespace().unwrap_or(0), Relaxed);
        fs::rename(&path, path.with_extension(READY))?;
        Ok(Self {
            ring,
            produced: 0,
            limit: 0,
            encoded: vec![0; LONGEST_EVENT].into(),
        })
    }

    /// While the ring is full, `wait` is called with the reader's process id, and says whether to
    /// go on waiting. False if the reader has left, or was given up on.
    pub fn write(
        &mut self,
        stamp: Stamp,
        event: &Event,
        mut wait: impl FnMut(u32) -> bool,
    ) -> bool {
        let header = self.ring.header();
        let Some(length) = encoding::encode(stamp, event, &mut self.encoded) else {
            return true;
        };
        let bytes = &self.encoded[..length];
        let end = self.produced + bytes.len() as u64;
        while end > self.limit {
            // Acquire: the reader has copied these bytes before we overwrite them.
            self.limit = header.consumed.0.load(Acquire) + CAPACITY as u64;
            let reader = header.reader.0.load(Relaxed) as u32;
            if header.closed.0.load(Relaxed) != 0 || end > self.limit && !wait(reader) {
                header.closed.0.store(1, Relaxed);
                return false;
            }
        }
        let [(first, split), (second, rest)] = self.ring.pieces(self.produced, bytes.len());
        // SAFETY: both pieces are in the mapping, and the reader has finished with them.
        unsafe {
            first.copy_from_nonoverlapping(bytes.as_ptr(), split);
            if rest != 0 {
                second.copy_from_nonoverlapping(bytes.as_ptr().add(split), rest);
            }
        }
        self.produced = end;
        // Release: the bytes are there before the reader learns of them.
        header.produced.0.store(end, Release);
        true
    }
}

pub struct Reader {
    ring: Ring,
    /// Its process id, if that is one of our namespace.
    writer: Option<i32>,
    bytes: Vec<u8>,
    /// How many of those have been decoded.
    decoded: usize,
}

impl Reader {
    /// Takes the file out of its folder.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        fs::remove_file(path)?;
        let ring = Ring::map(&file)?;
        (ring.header().reader.0).store(std::process::id().into(), Relaxed);
        let header = ring.header();
        let is_near = pid_namespace() == Some(header.writers_namespace.0.load(Relaxed));
        let writer = is_near.then_some(header.writer.0.load(Relaxed) as i32);
        Ok(Self {
            ring,
            writer,
            bytes: Vec::new(),
            decoded: 0,
        })
    }

    /// Copies out all that has been written, and says whether the ring was filling up.
    pub fn fetch(&mut self) -> bool {
        self.bytes.drain(..std::mem::take(&mut self.decoded));
        let header = self.ring.header();
        let (start, end) = (
            header.consumed.0.load(Relaxed),
            header.produced.0.load(Acquire),
        );
        let length = end.wrapping_sub(start) as usize;
        for (piece, length) in self.ring.pieces(start, length) {
            // SAFETY: the piece is in the mapping, and the writer leaves it until it is consumed.
            (self.bytes).extend_from_slice(unsafe { std::slice::from_raw_parts(piece, length) });
        }
        header.consumed.0.store(end, Release);
        length > CAPACITY / 4
    }

    /// The time of the next event that has been fetched.
    #[inline]
    pub fn next_time(&self) -> Option<u64> {
        encoding::time(&self.bytes[self.decoded..])
    }

    /// None only if the program has written over the ring.
    #[inline]
    pub fn take(&mut self) -> Option<(Stamp, Event)> {
        let mut rest = &self.bytes[self.decoded..];
        let taken = encoding::decode(&mut rest);
        self.decoded = self.bytes.len() - if taken.is_some() { rest.len() } else { 0 };
        taken
    }

    /// True only if nothing more will be written. A lock on the file could not tell: on overlayfs a
    /// mapping does not keep one.
    pub fn writer_has_gone(&self) -> bool {
        // SAFETY: takes no pointer, and signal 0 is not sent.
        self.writer
            .is_some_and(|pid| unsafe { libc::kill(pid, 0) } != 0)
            && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
    }

    pub fn was_given_up(&self) -> bool {
        self.ring.header().closed.0.load(Relaxed) != 0
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.ring.header().closed.0.store(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(time: u64) -> (Stamp, Event) {
        let (pid, name) = (time as u32, "x".repeat(time as usize % 999));
        let stamp = Stamp {
            time,
            ..Default::default()
        };
        (stamp, Event::Started { pid, name })
    }

    #[test]
    fn every_event_arrives_in_order_through_a_full_ring() {
        const COUNT: u64 = 20_000;
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::create(folder.path(), "a").unwrap();
        let mut reader = Reader::open(&folder.path().join("a.ring")).unwrap();
        let (mut next, mut waits) = (0, 0);
        let mut read = |reader: &mut Reader| {
            reader.fetch();
            while let Some(time) = reader.next_time() {
                assert_eq!((time, reader.take().unwrap()), (next, numbered(next)));
                next += 1;
            }
        };
        for (stamp, event) in (0..COUNT).map(numbered) {
            assert!(writer.write(stamp, &event, |_| {
                waits += 1;
                read(&mut reader);
                true
            }));
        }
        drop(writer);
        assert!(!reader.writer_has_gone(), "its process is alive");
        read(&mut reader);
        assert!(next == COUNT && waits > 1, "{next} events, {waits} waits");
    }

    #[test]
    fn a_writer_does_not_wait_for_a_reader_that_has_left() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::create(folder.path(), "a").unwrap();
        drop(Reader::open(&folder.path().join("a.ring")).unwrap());
        let (stamp, event) = numbered(1);
        assert!(!writer.write(stamp, &event, |_| panic!("it waited")));
    }
}
