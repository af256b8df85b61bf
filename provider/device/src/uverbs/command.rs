//! One uverbs ioctl as it arrives, and its results as they go back.

use std::os::fd::OwnedFd;

use ferroce_wire::{Output, output};
use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Result, require};

/// `struct ib_uverbs_ioctl_hdr`.
#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Header {
    pub length: u16,
    pub object: u16,
    pub method: u16,
    pub attributes: u16,
    pub reserved: [u64; 2],
}

/// `struct ib_uverbs_attr`.
#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Attribute {
    pub id: u16,
    pub length: u16,
    pub flags: u32,
    pub data: [u8; 8],
}

pub struct Command<'a> {
    pub object: u32,
    pub method: u32,
    /// Each with its buffer, if that is too long for `data`.
    attributes: Vec<(Attribute, &'a [u8])>,
    pub results: Results,
}

#[derive(Default)]
pub struct Results {
    pub payload: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

impl<'a> Command<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self> {
        let (header, rest) = Header::read_from_prefix(message).map_err(|_| Errno::EINVAL)?;
        require(header.attributes <= 64, Errno::E2BIG)?;
        let listed = usize::from(header.attributes) * size_of::<Attribute>();
        let (list, mut buffers) = rest.split_at_checked(listed).ok_or(Errno::EINVAL)?;
        let (list, _) = list.as_chunks::<{ size_of::<Attribute>() }>();
        let attributes = list.iter().map(|&bytes| {
            let attribute: Attribute = zerocopy::transmute!(bytes);
            let length = if attribute.length > 8 {
                attribute.length.into()
            } else {
                0
            };
            Ok((attribute, buffers.split_off(..length).ok_or(Errno::EINVAL)?))
        });
        Ok(Self {
            object: header.object.into(),
            method: header.method.into(),
            attributes: attributes.collect::<Result<_>>()?,
            results: Results::default(),
        })
    }

    fn find(&self, id: u32) -> Result<(usize, &Attribute, &'a [u8])> {
        let mut all = self.attributes.iter().enumerate();
        let found = all.find(|(_, (attribute, _))| u32::from(attribute.id) == id);
        found
            .map(|(index, (attribute, buffer))| (index, attribute, *buffer))
            .ok_or(Errno::EINVAL)
    }

    pub fn has(&self, id: u32) -> bool {
        self.find(id).is_ok()
    }

    pub fn bytes(&self, id: u32) -> Result<&[u8]> {
        let (_, attribute, buffer) = self.find(id)?;
        Ok(attribute
            .data
            .get(..attribute.length.into())
            .unwrap_or(buffer))
    }

    pub fn input<T: FromBytes>(&self, id: u32) -> Result<T> {
        let found = T::read_from_prefix(self.bytes(id)?);
        found.map(|(value, _)| value).map_err(|_| Errno::ENOSPC)
    }

    /// An input of four bytes or of eight, as flags and constants may be.
    pub fn number(&self, id: u32) -> Result<u32> {
        let wide = self
            .input::<u64>(id)
            .map(|value| value.try_into().map_err(|_| Errno::EINVAL));
        wide.unwrap_or_else(|_| self.input(id))
    }

    /// The handle of an object, or the number of a descriptor.
    pub fn handle(&self, id: u32) -> Result<u32> {
        let (_, attribute, _) = self.find(id)?;
        u64::from_ne_bytes(attribute.data)
            .try_into()
            .map_err(|_| Errno::ENOENT)
    }

    /// How many bytes an output can take.
    pub fn room(&self, id: u32) -> usize {
        self.find(id)
            .map_or(0, |(_, attribute, _)| attribute.length.into())
    }

    /// Does nothing if the caller did not ask for it.
    fn give(&mut self, id: u32, kind: u16, bytes: &[u8]) {
        if let Ok((index, ..)) = self.find(id) {
            let output = Output {
                index: index as u16,
                kind,
                length: bytes.len() as u32,
            };
            self.results.payload.extend_from_slice(output.as_bytes());
            self.results.payload.extend_from_slice(bytes);
        }
    }

    /// Gives as much of `value` as the caller has room for.
    pub fn output<T: IntoBytes + Immutable + ?Sized>(&mut self, id: u32, value: &T) {
        let bytes = value.as_bytes();
        self.give(id, output::BYTES, &bytes[..bytes.len().min(self.room(id))]);
    }

    pub fn output_handle(&mut self, id: u32, handle: u32) {
        self.give(id, output::HANDLE, u64::from(handle).as_bytes());
    }

    pub fn output_descriptor(&mut self, id: u32, descriptor: OwnedFd) {
        let kind = if self.room(id) == 0 {
            output::DESCRIPTOR
        } else {
            output::DESCRIPTOR_IN_BUFFER
        };
        self.give(id, kind, &[]);
        self.results.descriptor = Some(descriptor);
    }
}
