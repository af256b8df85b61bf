//! Keys, and the memory behind them.

use super::{
    connections::{Connections, QpId},
    finding::{Finding, Kind},
    rights::{remote_right, right_name},
};
use crate::observe::job::{Job, Live, Moment, Posted};
use ferroce_abi::{names, sys::*};
use ferroce_events::{Buffer, Completed, Event, Id, MemoryChange, Object, Region, Request, Stamp};
use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use std::{collections::VecDeque, ops::Range};

/// A key that was given up longer ago is merely unknown.
const DEREGISTERED_KEPT: usize = 4096;

#[derive(Default)]
pub struct Memory {
    spaces: Vec<Space>,
    /// A key that we have not seen registered may be valid all the same.
    may_miss_keys: bool,
}

/// One process's memory.
#[derive(Default)]
struct Space {
    /// By context and lkey.
    regions: FxHashMap<(Id, u32), Registration>,
    lkeys_by_rkey: FxHashMap<(Id, u32), u32>,
    deregistered: VecDeque<(Id, u32)>,
    /// The rkeys of windows, without the low byte that each bind changes.
    windows: FxHashMap<(Id, u32), Id>,
    /// With whether it has been allocated again.
    freed: RangeMap<u64, (Release, bool)>,
    unmapped: RangeMap<u64, Release>,
    last_receive: u64,
}

struct Registration {
    id: Id,
    region: Region,
    pd: Option<u32>,
    made: Moment,
    deregistered: Option<Release>,
}

#[derive(Clone, Copy, PartialEq)]
struct Release {
    at: Moment,
    /// When the process had last polled a receive, which may have told it that its data arrived.
    last_receive: u64,
}

impl Eq for Release {}

fn pd_handle(job: &Job, process: usize, pd: Id) -> Option<u32> {
    match job.live(process, pd)?.object {
        Object::Pd { handle } => Some(handle),
        _ => None,
    }
}

/// The use of one buffer by a request that is being posted.
struct Access<'a> {
    at: Moment,
    buffer: Buffer,
    pd: Option<u32>,
    right: u32,
    is_remote: bool,
    describe: &'a dyn Fn() -> String,
}

impl Access<'_> {
    fn fault(&self, kind: Option<Kind>, fault: &str) -> Finding {
        let (bad_key, key_name) = match self.is_remote {
            true => (Kind::RemoteKey, "rkey"),
            false => (Kind::LocalKey, "lkey"),
        };
        let Buffer { addr, length, key } = self.buffer;
        let request = (self.describe)();
        let what = format!(
            "{request} uses {length} bytes at {addr:#x} with {key_name} {key:#x}, but {fault}"
        );
        kind.unwrap_or(bad_key).found(what, "posted", self.at)
    }
}

impl Space {
    fn by_rkey(&self, context: Id, rkey: u32) -> Option<&Registration> {
        let lkey = *self.lkeys_by_rkey.get(&(context, rkey))?;
        self.regions.get(&(context, lkey))
    }

    fn check(&self, access: &Access<'_>, mr: &Registration) -> Option<Finding> {
        let fault = |kind, fault: &str| access.fault(kind, fault);
        let (region, buffer) = (&mr.region, access.buffer);
        let finding = if let Some(release) = mr.deregistered {
            fault(
                Some(Kind::MemoryDeregistered),
                "that MR has been deregistered",
            )
            .and("deregistered", release.at)
        } else if let Some((theirs, ours)) = mr.pd.zip(access.pd).filter(|(a, b)| a != b) {
            fault(
                None,
                &format!("that MR is in PD {theirs} and the queue in PD {ours}"),
            )
        } else if region.access & access.right != access.right {
            fault(None, &format!("that MR lacks {}", right_name(access.right)))
        } else if let Some(range) = region.locate(buffer.addr, buffer.length.into()) {
            let (kind, word, release) = self.loss(mr, &range, mr.made.time(), true)?;
            fault(
                Some(kind),
                &format!("that memory was {word} after it was registered"),
            )
            .and(word, release.at)
        } else {
            fault(
                None,
                &format!("that MR has {} bytes at {:#x}", region.length, region.iova),
            )
        };
        Some(finding.and("MR registered", mr.made))
    }

    /// How some of the range was given up `since` a time.
    fn loss(
        &self,
        mr: &Registration,
        range: &Range<u64>,
        since: u64,
        unless_reused: bool,
    ) -> Option<(Kind, &'static str, Release)> {
        if self.unmapped.is_empty() && self.freed.is_empty()
            || mr.region.access & IBV_ACCESS_ON_DEMAND != 0
        {
            return None;
        }
        let is_later = |release: &Release| release.at.time() > since;
        let unmapped = self
            .unmapped
            .overlapping(range)
            .map(|(_, it)| *it)
            .find(is_later);
        let freed = self
            .freed
            .overlapping(range)
            .filter(|(_, (_, reused))| !(*reused && unless_reused));
        let freed = freed.map(|(_, (it, _))| *it).find(is_later);
        (unmapped.map(|it| (Kind::MemoryUnmapped, "unmapped", it)))
            .or(freed.map(|it| (Kind::MemoryFreed, "freed", it)))
    }

    fn release(&self, at: Moment) -> Release {
        let last_receive = self.last_receive;
        Release { at, last_receive }
    }

    fn deregister(&mut self, at: Moment, id: Id, live: &Live) {
        let release = self.release(at);
        match live.object {
            Object::Mr(region) => {
                let key = (live.context, region.lkey);
                if let Some(mr) = self.regions.get_mut(&key).filter(|mr| mr.id == id) {
                    mr.deregistered = Some(release);
                    self.deregistered.push_back(key);
                }
            }
            Object::Window { rkey }
                if self.windows.get(&(live.context, rkey >> 8)) == Some(&id) =>
            {
                self.windows.remove(&(live.context, rkey >> 8));
            }
            _ => {}
        }
        if self.deregistered.len() > DEREGISTERED_KEPT
            && let Some(key) = self.deregistered.pop_front()
            && self
                .regions
                .get(&key)
                .is_some_and(|mr| mr.deregistered.is_some())
            && let Some(mr) = self.regions.remove(&key)
        {
            self.lkeys_by_rkey.remove(&(key.0, mr.region.rkey));
        }
    }

    fn change(&mut self, at: Moment, change: MemoryChange, range: Range<u64>) {
        let release = self.release(at);
        match change {
            _ if range.is_empty() => {}
            MemoryChange::Freed => self.freed.insert(range, (release, false)),
            MemoryChange::Unmapped => self.unmapped.insert(range, release),
            MemoryChange::Allocated => {
                let parts = self.freed.overlapping(&range).map(|(part, &(release, _))| {
                    (
                        part.start.max(range.start)..part.end.min(range.end),
                        (release, true),
                    )
                });
                let parts: Vec<_> = parts.collect();
                self.freed.extend(parts);
            }
        }
    }
}

impl Memory {
    fn space(&mut self, process: usize) -> &mut Space {
        if process >= self.spaces.len() {
            self.spaces.resize_with(process + 1, Space::default);
        }
        &mut self.spaces[process]
    }

    pub fn forget(&mut self, process: usize) {
        *self.space(process) = Space::default();
    }

    pub fn completed(&mut self, at: Moment, completed: &Completed) {
        if completed.is_receive && completed.status == IBV_WC_SUCCESS {
            self.space(at.process).last_receive = at.time();
        }
    }

    pub fn event(
        &mut self,
        job: &Job,
        at: Moment,
        event: &Event,
        connections: &Connections,
    ) -> Option<Finding> {
        self.may_miss_keys |= matches!(event, Event::ContextShared);
        let space = self.space(at.process);
        match *event {
            Event::Created {
                id,
                context,
                pd,
                object,
            } => {
                job.live(at.process, id)
                    .inspect(|old| space.deregister(at, id, old));
                if let Object::Mr(region) = object {
                    let (pd, made, deregistered) = (pd_handle(job, at.process, pd), at, None);
                    let mr = Registration {
                        id,
                        region,
                        pd,
                        made,
                        deregistered,
                    };
                    space.regions.insert((context, region.lkey), mr);
                    space
                        .lkeys_by_rkey
                        .insert((context, region.rkey), region.lkey);
                } else if let Object::Window { rkey } = object {
                    space.windows.insert((context, rkey >> 8), id);
                }
            }
            Event::Destroyed {
                id,
                since,
                errno: 0,
            } => {
                space.deregister(at, id, job.processes[at.process].destroyed(id, since)?);
            }
            Event::Closing { context } => {
                space.regions.retain(|key, _| key.0 != context);
                space.lkeys_by_rkey.retain(|key, _| key.0 != context);
                space.windows.retain(|key, _| key.0 != context);
            }
            Event::Memory { change, ref range } => space.change(at, change, range.clone()),
            Event::Changed {
                qp,
                wr_id,
                opcode,
                ref buffers,
                posted,
            } if connections.last_write_to((at.process, qp)) <= posted.time => {
                return self.changed(job, at, qp, (opcode, wr_id, posted), buffers);
            }
            _ => {}
        }
        None
    }

    /// The device itself changes a buffer that is also posted to be filled.
    fn changed(
        &self,
        job: &Job,
        at: Moment,
        qp: Id,
        request: (u32, u64, Stamp),
        buffers: &[Range<u64>],
    ) -> Option<Finding> {
        let (process, space) = (&job.processes[at.process], &self.spaces[at.process]);
        let fills_it = |queue: &Live, posted: &Posted| {
            let places = posted.request.buffers.iter().filter_map(|buffer| {
                let mr = space.regions.get(&(queue.context, buffer.key))?;
                mr.region.locate(buffer.addr, buffer.length.into())
            });
            let mut places = places.filter(|_| posted.request.fills_buffers());
            places.any(|place| {
                buffers
                    .iter()
                    .any(|it| it.start < place.end && place.start < it.end)
            })
        };
        let is_filled = |queue: &Live| {
            queue
                .receives
                .iter()
                .chain(&queue.sends)
                .any(|it| fills_it(queue, it))
        };
        if process.objects.values().any(is_filled) {
            return None;
        }
        let (opcode, wr_id, stamp) = request;
        let what = format!(
            "the buffer at {:#x} changed before its {} with wr_id {wr_id} on {} was known to be complete",
            buffers.first()?.start,
            names::opcode(opcode).replace("IBV_WR_", ""),
            process.name_of(qp),
        );
        Some(
            Kind::BufferChanged
                .found(what, "seen", at)
                .and("posted", Moment { stamp, ..at }),
        )
    }

    pub fn check_local(
        &self,
        job: &Job,
        at: Moment,
        queue: &Live,
        request: &Request,
    ) -> Option<Finding> {
        let space = self.spaces.get(at.process)?;
        request.buffers.iter().find_map(|&buffer| {
            let access = Access {
                at,
                buffer,
                pd: pd_handle(job, at.process, queue.pd),
                right: if request.fills_buffers() {
                    IBV_ACCESS_LOCAL_WRITE
                } else {
                    0
                },
                is_remote: false,
                describe: &|| format!("the {request} on {}", queue.object),
            };
            match space.regions.get(&(queue.context, buffer.key)) {
                Some(mr) => space.check(&access, mr),
                None if self.may_miss_keys => None,
                None => Some(
                    access
                        .fault(None, "no MR has that key")
                        .and("queue created", queue.made),
                ),
            }
        })
    }

    pub fn check_remote(
        &self,
        job: &Job,
        at: Moment,
        request: &Request,
        peer: QpId,
    ) -> Option<Finding> {
        let buffer = request.remote.filter(|buffer| buffer.length != 0)?;
        let (space, target) = (self.spaces.get(peer.0)?, job.live(peer.0, peer.1)?);
        let access = Access {
            at,
            buffer,
            pd: pd_handle(job, peer.0, target.pd),
            right: remote_right(request).0,
            is_remote: true,
            describe: &|| format!("the {request} to {}", target.object),
        };
        let is_window = || {
            space
                .windows
                .contains_key(&(target.context, buffer.key >> 8))
        };
        match space.by_rkey(target.context, buffer.key) {
            Some(mr) if mr.deregistered.is_none() || !is_window() => space.check(&access, mr),
            _ if self.may_miss_keys || is_window() => None,
            _ => Some(
                access
                    .fault(None, "the peer has no MR or window with that key")
                    .and("peer's QP created", target.made),
            ),
        }
    }

    /// The peer has refused a request whose key was good at the post.
    pub fn explain_refusal(&self, job: &Job, posted: &Posted, peer: QpId) -> Option<Finding> {
        let (context, rkey) = (
            job.live(peer.0, peer.1)?.context,
            posted.request.remote?.key,
        );
        let mr = self.spaces.get(peer.0)?.by_rkey(context, rkey)?;
        let is_later = |release: &Release| release.at.time() > posted.at.time();
        let range = mr.region.locate(mr.region.iova, mr.region.length)?;
        let (kind, word, release) = (mr.deregistered.filter(is_later))
            .map(|release| (Kind::MemoryDeregistered, "deregistered", release))
            .or_else(|| self.spaces[peer.0].loss(mr, &range, posted.at.time(), false))?;
        let what = format!(
            "the memory with rkey {rkey:#x} was {word} while a peer's {} was on its way",
            posted.request
        );
        Some(
            kind.found(what, word, release.at)
                .and("posted", posted.at)
                .and("MR registered", mr.made),
        )
    }

    /// A message is on its way to the QP.
    pub fn check_next_receive(
        &self,
        job: &Job,
        qp: QpId,
        connections: &Connections,
    ) -> Option<Finding> {
        self.check_kept(job, job.receives_of(qp.0, qp.1)?.front()?, connections)
    }

    /// The device uses a request, so its memory had to last until now.
    pub fn check_kept(
        &self,
        job: &Job,
        posted: &Posted,
        connections: &Connections,
    ) -> Option<Finding> {
        let (request, process, since) = (&posted.request, posted.at.process, posted.at.time());
        let space = self.spaces.get(process)?;
        if space.deregistered.is_empty() && space.freed.is_empty() && space.unmapped.is_empty() {
            return None;
        }
        let queue = job.live(process, request.queue)?;
        request.buffers.iter().find_map(|buffer| {
            let mr = space
                .regions
                .get(&(queue.context, buffer.key))
                .filter(|mr| mr.made.time() <= since)?;
            let range = mr.region.locate(buffer.addr, buffer.length.into())?;
            let (kind, word, release) = (mr.deregistered.filter(|it| it.at.time() > since))
                .map(|release| (Kind::MemoryDeregistered, "deregistered", release))
                .or_else(|| space.loss(mr, &range, since, false))?;
            let answered = release
                .last_receive
                .max(connections.last_write_to((process, request.queue)));
            (request.fills_buffers() || answered <= since).then(|| {
                let what = format!(
                    "the buffer at {:#x} was {word} while the {request} on {} still used it",
                    range.start, queue.object
                );
                kind.found(what, word, release.at)
                    .and("posted", posted.at)
                    .and("MR registered", mr.made)
            })
        })
    }
}
