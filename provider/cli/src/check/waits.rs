//! Waits that will not end. Each is reported only once it has lasted, since a right program may
//! pass through the same state.

use super::{
    connections::{Connections, QpId},
    finding::{Finding, Kind},
};
use crate::{
    observe::job::{Job, Live, Moment},
    system::attribute,
};
use ferroce_events::{Completed, Event, Id, Object, Stamp};
use rustc_hash::FxHashMap;

const SECOND: u64 = 1_000_000_000;
const STALL: u64 = 5 * SECOND;
/// A stall has to outlast the outstanding bytes at 10 MB/s.
const NANOSECONDS_PER_BYTE: u64 = 100;

/// A process's position, and a thread of it.
type Thread = (usize, u32);

#[derive(Default)]
pub struct Waits {
    cqs: FxHashMap<(usize, Id), Cq>,
    /// With the channel.
    sleepers: FxHashMap<Thread, (Id, Moment)>,
    /// With the object, and the count of its events.
    destroys: FxHashMap<Thread, (Id, u32, Moment)>,
    last_send_completion: FxHashMap<QpId, u64>,
    /// When the request was posted whose stall has been reported.
    reported: FxHashMap<QpId, u64>,
}

#[derive(Default)]
struct Cq {
    /// The next completion will raise an event.
    is_armed_for_all: bool,
    /// It was armed with completions in it, and none has been polled since.
    armed_late: Option<Moment>,
    last_poll: Stamp,
    found_empty: Option<Moment>,
}

/// A thread that a debugger holds is not waiting by its own fault.
fn is_stopped(job: &Job, at: Moment) -> bool {
    let (pid, thread) = (job.processes[at.process].pid, at.stamp.thread);
    let stat = attribute(format!("/proc/{pid}/task/{thread}/stat")).unwrap_or_default();
    (stat.rsplit_once(") ")).is_some_and(|(_, rest)| rest.starts_with(['T', 't']))
}

impl Waits {
    pub fn completed(&mut self, at: Moment, completed: &Completed) {
        let cq = self.cqs.entry((at.process, completed.cq)).or_default();
        (cq.armed_late, cq.last_poll) = (None, at.stamp);
        if !completed.is_receive {
            self.last_send_completion
                .insert((at.process, completed.qp), at.time());
        }
    }

    pub fn event(&mut self, job: &Job, at: Moment, event: &Event) {
        let thread = (at.process, at.stamp.thread);
        match *event {
            Event::Armed {
                cq,
                solicited_only,
                was_empty,
            } => {
                let cq = self.cqs.entry((at.process, cq)).or_default();
                // Another thread may have taken them while this one was arming.
                let is_raced =
                    cq.last_poll.thread != thread.1 && at.time() < cq.last_poll.time + SECOND / 10;
                cq.is_armed_for_all = !solicited_only;
                cq.armed_late = (!was_empty && !is_raced).then_some(at);
            }
            Event::Empty { cq } => {
                let cq = self.cqs.entry((at.process, cq)).or_default();
                (cq.armed_late, cq.found_empty) = (None, Some(at));
            }
            Event::Sleeping { channel } => _ = self.sleepers.insert(thread, (channel, at)),
            Event::Woken { cq } => {
                self.sleepers.remove(&thread);
                let cq = self.cqs.entry((at.process, cq)).or_default();
                (cq.is_armed_for_all, cq.armed_late) = (false, None);
            }
            Event::Unacknowledged { id, count } => {
                _ = self.destroys.insert(thread, (id, count, at))
            }
            Event::Destroyed { id, errno: 0, .. } => {
                self.destroys.remove(&thread);
                self.cqs.remove(&(at.process, id));
                self.last_send_completion.remove(&(at.process, id));
                self.reported.remove(&(at.process, id));
                // A thread that was cancelled in its sleep never wakes.
                if let Some(Object::Cq { channel, .. }) =
                    job.live(at.process, id).map(|it| it.object)
                {
                    self.sleepers
                        .retain(|thread, sleep| (thread.0, sleep.0) != (at.process, channel));
                }
            }
            _ => {}
        }
    }

    pub fn forget(&mut self, process: usize) {
        self.cqs.retain(|key, _| key.0 != process);
        self.sleepers.retain(|key, _| key.0 != process);
        self.destroys.retain(|key, _| key.0 != process);
        self.last_send_completion.retain(|key, _| key.0 != process);
    }

    pub fn check(&mut self, job: &Job, now: u64, connections: &Connections) -> Vec<Finding> {
        let has_lasted = |at: Moment| now > at.time() + SECOND && !is_stopped(job, at);
        let blocked = self.destroys.extract_if(|_, destroy| has_lasted(destroy.2));
        let blocked = blocked.filter_map(|(_, (id, count, at))| {
            let live = job.live(at.process, id)?;
            let what = format!(
                "destroying {} waits for {count} of its events to be acknowledged",
                live.object
            );
            Some(
                Kind::UnacknowledgedEvents
                    .found(what, "blocked", at)
                    .and("created", live.made),
            )
        });
        let mut found: Vec<_> = blocked.collect();

        let sleeps: FxHashMap<_, _> = (self.sleepers.values())
            .filter(|(_, at)| has_lasted(*at))
            .map(|&(channel, at)| ((at.process, channel), at))
            .collect();
        // For each CQ, the last time that it was known to be empty, and the call that showed it.
        let mut empty = FxHashMap::default();
        for (&(process, id), cq) in &mut self.cqs {
            let Some(object @ Object::Cq { channel, .. }) =
                job.live(process, id).map(|it| it.object)
            else {
                continue;
            };
            match (sleeps.get(&(process, channel)), cq.armed_late) {
                (Some(&sleep), Some(armed)) if has_lasted(armed) => {
                    let what = format!(
                        "a thread sleeps for an event, but {object} was armed with completions in it that are still not polled"
                    );
                    found.push(
                        Kind::MissedEvent
                            .found(what, "sleeping", sleep)
                            .and("armed", armed),
                    );
                    (cq.is_armed_for_all, cq.armed_late) = (false, None);
                }
                (Some(&sleep), None) if cq.is_armed_for_all => {
                    _ = empty.insert((process, id), (now, sleep))
                }
                _ => empty.extend(cq.found_empty.map(|at| ((process, id), (at.time(), at)))),
            }
        }

        for (process, objects) in job.processes.iter().map(|it| &it.objects).enumerate() {
            let mut bytes = None;
            for (&id, live) in objects {
                let (Object::Qp(qp), id) = (live.object, (process, id)) else {
                    continue;
                };
                let Some((&(until, seen), awaited)) = (empty.get(&(process, qp.send_cq)))
                    .zip(live.sends.iter().find(|it| it.request.signalled))
                else {
                    continue;
                };
                let progress = self.last_send_completion.get(&id).copied().unwrap_or(0);
                let waited = until.saturating_sub(progress.max(awaited.at.time()));
                let all_sends = || {
                    objects
                        .values()
                        .flat_map(|it| &it.sends)
                        .map(|it| it.request.length)
                        .sum()
                };
                if waited > STALL
                    && (waited - STALL) / NANOSECONDS_PER_BYTE
                        > *bytes.get_or_insert_with(all_sends)
                    && self.reported.insert(id, awaited.at.time()) != Some(awaited.at.time())
                {
                    let (request, cause) = (&awaited.request, cause(job, connections, id, live));
                    let what = format!(
                        "the {request} on {} has not completed for {} s{cause}",
                        live.object,
                        waited / SECOND
                    );
                    found.push(
                        Kind::Stall
                            .found(what, "waiting", seen)
                            .and("posted", awaited.at),
                    );
                }
            }
        }
        found
    }
}

fn cause(job: &Job, connections: &Connections, id: QpId, live: &Live) -> &'static str {
    let lacks_receives = |(process, peer)| {
        job.receives_of(process, peer)
            .is_some_and(|it| it.is_empty())
    };
    let needs_receive = live.sends.iter().any(|it| it.request.needs_receive());
    match connections.peer(id) {
        Some(peer) if needs_receive && lacks_receives(peer) => ": its peer has no receive posted",
        Some(_) => "",
        None if connections.had_peer(id) => ": its peer has failed, or is gone",
        None => ": no QP of this job is connected back to it",
    }
}
