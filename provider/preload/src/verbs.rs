//! `ioctl(RDMA_VERBS_IOCTL)`, for any method: the attributes go out, and the outputs come back.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, IntoRawFd};
use std::ptr::with_exposed_provenance_mut;

use ferroce_abi::sys::{
    RDMA_IOCTL_MAGIC, UVERBS_ATTR_F_VALID_OUTPUT, ib_uverbs_attr as Attribute,
    ib_uverbs_ioctl_hdr as Header,
};
use ferroce_wire::{MAX_MESSAGE, Output, Request, kind, output};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use crate::call::{MAX_PARTS, call, part};
use crate::file::File;
use crate::scratch::with_buffer;

pub const IOCTL: u32 = libc::_IOWR::<Header>(RDMA_IOCTL_MAGIC, 1) as u32;

/// # Safety
///
/// `header` is null or a command, whose attributes describe the caller's buffers.
pub unsafe fn ioctl(file: File, header: *mut Header) -> Result<()> {
    // SAFETY: the caller's promise.
    let (length, count) = unsafe { header.as_ref() }
        .map(|header| (usize::from(header.length), usize::from(header.num_attrs)))
        .ok_or(Errno::FAULT)?;
    if count >= MAX_PARTS || length != size_of::<Header>() + count * size_of::<Attribute>() {
        return Err(Errno::INVAL);
    }
    // SAFETY: that many attributes follow the header.
    let attributes: &mut [Attribute] =
        unsafe { std::slice::from_raw_parts_mut(header.add(1).cast(), count) };

    let mut parts = [part(header.expose_provenance(), length); MAX_PARTS];
    let mut used = 1;
    let mut reply_room = 0;
    for attribute in attributes.iter() {
        let length = usize::from(attribute.len);
        if length > size_of::<u64>() {
            parts[used] = part(address(attribute), length);
            used += 1;
        }
        // A buffer can get both bytes and a descriptor.
        reply_room += 2 * size_of::<Output>() + length.max(size_of::<u64>());
    }
    let parts = &parts[..used];
    if size_of::<Request>() + parts.iter().map(|part| part.iov_len).sum::<usize>() > MAX_MESSAGE {
        return Err(Errno::INVAL);
    }

    with_buffer(reply_room, |buffer| {
        let answer = call(file, kind::IOCTL, parts, buffer)?;
        let descriptor = answer.descriptor.as_ref().map(AsRawFd::as_raw_fd);
        let mut rest = &buffer[..answer.length];
        while let Ok((output, after)) = Output::read_from_prefix(rest) {
            let bytes;
            (bytes, rest) = (after.split_at_checked(output.length as usize)).ok_or(Errno::PROTO)?;
            let attribute = (attributes.get_mut(usize::from(output.index))).ok_or(Errno::PROTO)?;
            // SAFETY: the device names only the attributes that the method makes outputs.
            unsafe {
                apply(
                    attribute,
                    output.kind,
                    bytes,
                    descriptor.map_err(|errno| *errno),
                )?
            };
        }
        let _now_the_callers = answer.descriptor.map(IntoRawFd::into_raw_fd);
        Ok(())
    })
}

fn address(attribute: &Attribute) -> usize {
    // SAFETY: both members are integers.
    unsafe { attribute.__bindgen_anon_1.data as usize }
}

/// # Safety
///
/// If `kind` is one that fills a buffer, the attribute describes one, or holds null.
unsafe fn apply(
    attribute: &mut Attribute,
    kind: u16,
    bytes: &[u8],
    descriptor: Result<i32>,
) -> Result<()> {
    let mut fill = |bytes: &[u8]| {
        let buffer: *mut u8 = with_exposed_provenance_mut(address(attribute));
        if bytes.len() > attribute.len.into() {
            return Err(Errno::NOSPC);
        } else if buffer.is_null() && !bytes.is_empty() {
            return Err(Errno::FAULT);
        }
        // SAFETY: the caller's promise, and the bytes fit.
        unsafe { buffer.copy_from(bytes.as_ptr(), bytes.len()) };
        attribute.flags |= UVERBS_ATTR_F_VALID_OUTPUT as u16;
        Ok(())
    };
    let data = match kind {
        output::BYTES => return fill(bytes),
        output::DESCRIPTOR_IN_BUFFER => return fill(&descriptor?.to_ne_bytes()),
        output::HANDLE => u64::read_from_bytes(bytes).or(Err(Errno::PROTO))?,
        output::DESCRIPTOR => descriptor? as u64,
        _ => return Err(Errno::PROTO),
    };
    attribute.__bindgen_anon_1.data = data;
    Ok(())
}
