//! Notices when the bytes of an outstanding request change, which only its own process can see.
//!
//! They are summed at the post, and once more just before the program first learns anything that
//! could tell it of their arrival: the completion, or any receive.

use std::collections::VecDeque;
use std::ops::Range;

use ferroce_events::{Completed, Event, Id, MemoryChange, Outstanding, Region, Request, Stamp};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use twox_hash::XxHash3_64;

use crate::abi::sys::{IBV_ACCESS_ON_DEMAND, IBV_WC_SUCCESS};

type Pieces = SmallVec<Range<u64>, 1>;

#[derive(Default)]
pub struct Buffers {
    memory: Memory,
    /// By context and lkey.
    regions: FxHashMap<(Id, u32), Region>,
    sends: FxHashMap<Id, Sends>,
    /// The QPs that have posted since the last receive.
    unverified: Vec<Id>,
}

#[derive(Default)]
struct Memory {
    /// Has been registered, and is still mapped as it was then.
    registered: RangeSet<u64>,
    freed: RangeSet<u64>,
    /// Counts the times that memory was given up.
    losses: u64,
    /// The piece that was last found readable, until the next loss. Programs reuse their buffers.
    readable: Range<u64>,
}

#[derive(Default)]
struct Sends {
    outstanding: VecDeque<Send>,
    is_listed: bool,
}

struct Send {
    wr_id: u64,
    opcode: u32,
    signalled: bool,
    posted: Stamp,
    pieces: Pieces,
    /// Until it is verified.
    sum: Option<u64>,
    losses: u64,
}

impl Outstanding for Send {
    fn wr_id(&self) -> u64 {
        self.wr_id
    }

    fn signalled(&self) -> bool {
        self.signalled
    }
}

impl Memory {
    fn can_read(&self, piece: &Range<u64>) -> bool {
        let around = self.registered.get(&piece.start);
        around.is_some_and(|around| piece.end <= around.end)
            && (self.freed.is_empty() || !self.freed.overlaps(piece))
    }

    fn lose(&mut self) {
        self.losses += 1;
        self.readable = 0..0;
    }

    fn can_watch(&mut self, piece: &Range<u64>) -> bool {
        if *piece != self.readable && self.can_read(piece) {
            self.readable = piece.clone();
        }
        *piece == self.readable
    }

    fn verify(&self, qp: Id, send: &mut Send, changed: &mut impl FnMut(Event)) {
        if let Some(before) = send.sum.take()
            && (send.losses == self.losses || send.pieces.iter().all(|it| self.can_read(it)))
            && sum(&send.pieces) != before
        {
            changed(Event::Changed {
                qp,
                wr_id: send.wr_id,
                opcode: send.opcode,
                buffers: send.pieces.to_vec(),
                posted: send.posted,
            });
        }
    }
}

/// The pieces are ones that [`Memory::can_read`].
#[allow(unsafe_code)]
fn sum(pieces: &[Range<u64>]) -> u64 {
    pieces.iter().fold(0, |sum, piece| {
        let start = std::ptr::with_exposed_provenance(piece.start as usize);
        // SAFETY: registering proved it mapped, and a call that unmaps it waits for the recorder's
        // lock first. A write meanwhile gives some other sum, which is what is looked for.
        let bytes =
            unsafe { std::slice::from_raw_parts(start, (piece.end - piece.start) as usize) };
        sum.rotate_left(1) ^ XxHash3_64::oneshot(bytes)
    })
}

impl Buffers {
    pub fn register(&mut self, context: Id, region: Region) {
        if region.access & IBV_ACCESS_ON_DEMAND == 0
            && let Some(range) = region.locate(region.iova, region.length)
            && !range.is_empty()
        {
            super::hooks::report_changes_to(&range);
            // The allocator may have given it back unseen, for the program to map again.
            self.memory.freed.remove(range.clone());
            self.memory.registered.insert(range);
            self.regions.insert((context, region.lkey), region);
        }
    }

    pub fn deregister(&mut self, context: Id, lkey: u32) {
        self.regions.remove(&(context, lkey));
    }

    /// Says whether the change concerns registered memory. The range is not empty.
    pub fn note(&mut self, change: MemoryChange, range: Range<u64>) -> bool {
        let memory = &mut self.memory;
        let matters = memory.freed.overlaps(&range)
            || change != MemoryChange::Allocated && memory.registered.overlaps(&range);
        match change {
            _ if !matters => {}
            MemoryChange::Freed => {
                memory.lose();
                memory.freed.insert(range);
            }
            MemoryChange::Allocated => memory.freed.remove(range),
            MemoryChange::Unmapped => {
                memory.freed.remove(range.clone());
                self.stop_reading(range);
            }
        }
        matters
    }

    pub fn stop_reading(&mut self, range: Range<u64>) {
        self.memory.lose();
        self.memory.registered.remove(range);
    }

    pub fn watch(&mut self, context: Id, capacity: u32, request: &Request, posted: Stamp) {
        let mut pieces = Pieces::new();
        for buffer in request.buffers.iter().filter(|_| !request.fills_buffers()) {
            if let Some(region) = self.regions.get(&(context, buffer.key))
                && let Some(piece) = region.locate(buffer.addr, buffer.length.into())
                && self.memory.can_watch(&piece)
            {
                pieces.push(piece);
            }
        }
        let sends = self.sends.entry(request.queue).or_default();
        if !std::mem::replace(&mut sends.is_listed, true) {
            self.unverified.push(request.queue);
        }
        // The queue is overfull, which is a finding of its own.
        if sends.outstanding.len() > 2 * capacity as usize {
            sends.outstanding.pop_front();
        }
        sends.outstanding.push_back(Send {
            wr_id: request.wr_id,
            opcode: request.opcode.unwrap_or_default(),
            signalled: request.signalled,
            posted,
            sum: Some(sum(&pieces)),
            pieces,
            losses: self.memory.losses,
        });
    }

    /// Takes back the last requests of a thread.
    pub fn withdraw(&mut self, qp: Id, thread: u32, count: u32) {
        if let Some(Sends { outstanding, .. }) = self.sends.get_mut(&qp) {
            for _ in 0..count {
                let last = outstanding
                    .iter()
                    .rposition(|it| it.posted.thread == thread);
                last.map(|last| outstanding.remove(last));
            }
        }
    }

    pub fn forget_sends(&mut self, qp: Id) {
        if self.sends.remove(&qp).is_some_and(|sends| sends.is_listed) {
            self.unverified.retain(|&listed| listed != qp);
        }
    }

    pub fn verify(&mut self, completed: &Completed, mut changed: impl FnMut(Event)) {
        let memory = &self.memory;
        if completed.status != IBV_WC_SUCCESS {
            self.forget_sends(completed.qp);
        } else if completed.is_receive {
            for qp in self.unverified.drain(..) {
                let sends = self.sends.entry(qp).or_default();
                sends.is_listed = false;
                let newest = sends.outstanding.iter_mut().rev();
                for send in newest.take_while(|send| send.sum.is_some()) {
                    memory.verify(qp, send, &mut changed);
                }
            }
        } else if let Some(sends) = self.sends.get_mut(&completed.qp) {
            ferroce_events::retire(&mut sends.outstanding, completed, |mut send, _| {
                memory.verify(completed.qp, &mut send, &mut changed);
            });
        }
    }
}
