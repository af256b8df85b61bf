//! Events as bytes. Requests and completions come by the million, and are copied as they lie;
//! postcard encodes the rest. Each starts with its [`Stamp`] and a [`Tag`].

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Buffer, Completed, Event, Request, Stamp};

type Tag = u64;
const POSTING: Tag = 1;
const COMPLETED: Tag = 2;
const OTHER: Tag = 3;

/// Its buffers follow.
#[repr(C)]
#[derive(FromBytes, Immutable, IntoBytes)]
struct PlainRequest {
    queue: u64,
    wr_id: u64,
    length: u64,
    remote: Buffer,
    opcode: u32,
    has_opcode: u8,
    has_remote: u8,
    signalled: u8,
    buffers: u8,
}

#[repr(C)]
#[derive(FromBytes, Immutable, IntoBytes)]
struct PlainCompleted {
    cq: u64,
    qp: u64,
    wr_id: u64,
    byte_len: u32,
    status: u16,
    is_receive: u16,
}

#[inline]
fn put<T: IntoBytes + Immutable>(out: &mut [u8], at: usize, value: &T) -> Option<usize> {
    value.write_to_prefix(out.get_mut(at..)?).ok()?;
    Some(at + size_of::<T>())
}

#[inline]
fn get<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let value;
    (value, *bytes) = T::read_from_prefix(bytes).ok()?;
    Some(value)
}

/// Returns the length, unless `out` is too short.
#[inline]
pub fn encode(stamp: Stamp, event: &Event, out: &mut [u8]) -> Option<usize> {
    let mut at = put(out, 0, &stamp)?;
    match event {
        Event::Posting(request) => {
            let plain = PlainRequest {
                queue: request.queue,
                wr_id: request.wr_id,
                length: request.length,
                remote: request.remote.unwrap_or_default(),
                opcode: request.opcode.unwrap_or_default(),
                has_opcode: request.opcode.is_some().into(),
                has_remote: request.remote.is_some().into(),
                signalled: request.signalled.into(),
                buffers: request.buffers.len().try_into().ok()?,
            };
            at = put(out, at, &POSTING)?;
            at = put(out, at, &plain)?;
            (request.buffers.iter()).try_fold(at, |at, buffer| put(out, at, buffer))
        }
        Event::Completed(completed) => {
            let plain = PlainCompleted {
                cq: completed.cq,
                qp: completed.qp,
                wr_id: completed.wr_id,
                byte_len: completed.byte_len,
                status: completed.status as u16,
                is_receive: completed.is_receive.into(),
            };
            at = put(out, at, &COMPLETED)?;
            put(out, at, &plain)
        }
        _ => {
            at = put(out, at, &OTHER)?;
            Some(at + postcard::to_slice(event, &mut out[at..]).ok()?.len())
        }
    }
}

#[inline]
pub fn time(mut bytes: &[u8]) -> Option<u64> {
    Some(get::<Stamp>(&mut bytes)?.time)
}

/// Takes one event from the front.
#[inline]
pub fn decode(bytes: &mut &[u8]) -> Option<(Stamp, Event)> {
    let stamp = get(bytes)?;
    let event = match get(bytes)? {
        POSTING => {
            let plain: PlainRequest = get(bytes)?;
            let mut request = Request {
                queue: plain.queue,
                wr_id: plain.wr_id,
                opcode: (plain.has_opcode != 0).then_some(plain.opcode),
                signalled: plain.signalled != 0,
                length: plain.length,
                buffers: Default::default(),
                remote: (plain.has_remote != 0).then_some(plain.remote),
            };
            for _ in 0..plain.buffers {
                request.buffers.push(get(bytes)?);
            }
            Event::Posting(request)
        }
        COMPLETED => {
            let plain: PlainCompleted = get(bytes)?;
            Event::Completed(Completed {
                cq: plain.cq,
                qp: plain.qp,
                wr_id: plain.wr_id,
                status: plain.status.into(),
                is_receive: plain.is_receive != 0,
                byte_len: plain.byte_len,
            })
        }
        OTHER => {
            let event;
            (event, *bytes) = postcard::take_from_bytes(bytes).ok()?;
            event
        }
        _ => return None,
    };
    Some((stamp, event))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_come_back_as_they_were() {
        let buffer = |addr| Buffer {
            addr,
            length: 2,
            key: 3,
        };
        let request = Request {
            queue: 4,
            wr_id: u64::MAX,
            opcode: Some(0),
            signalled: true,
            length: 5,
            buffers: [6, 7].into_iter().map(buffer).collect(),
            remote: Some(buffer(8)),
        };
        let completed = Completed {
            cq: 1,
            qp: 2,
            wr_id: 3,
            status: 4,
            is_receive: true,
            byte_len: 5,
        };
        let (stamp, mut out) = (
            Stamp {
                time: 9,
                thread: 10,
                site: 11,
            },
            [0; 256],
        );
        for event in [
            Event::Posting(request),
            Event::Posting(Request::default()),
            Event::Completed(completed),
            Event::Empty { cq: 12 },
        ] {
            let length = encode(stamp, &event, &mut out).unwrap();
            assert_eq!(decode(&mut &out[..length - 1]), None);
            let mut bytes = &out[..length];
            assert_eq!(decode(&mut bytes), Some((stamp, event)));
            assert!(bytes.is_empty());
        }
    }
}
