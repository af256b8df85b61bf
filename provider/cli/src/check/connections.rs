//! Which QPs of the job are connected to which, and whether the two ends agree.

use super::{
    finding::{Finding, Kind},
    rights::remote_right,
};
use crate::observe::job::{Job, Moment};
use ferroce_abi::sys::*;
use ferroce_events::{Completed, Endpoint, Event, Id, Object, Request};
use rustc_hash::FxHashMap;

/// A process's position, and a QP of it.
pub type QpId = (usize, Id);

#[derive(Default)]
pub struct Connections {
    links: FxHashMap<QpId, Link>,
    by_own_end: FxHashMap<Endpoint, QpId>,
    by_far_end: FxHashMap<Endpoint, QpId>,
}

/// An attribute's value, and the call that set it.
type Setting = Option<(u32, Moment)>;

#[derive(Default)]
struct Link {
    ends: Option<Ends>,
    /// The QP that was connected back to this one. It may be gone.
    peer: Option<QpId>,
    has_failed: bool,
    /// The attributes have been compared with the peer's.
    is_compared: bool,
    last_write: u64,
    /// Posted by its peer, for receives whose completions have not been polled.
    messages: u64,
    access: Setting,
    path_mtu: Setting,
    sq_psn: Setting,
    rq_psn: Setting,
    max_rd_atomic: Setting,
    max_dest_rd_atomic: Setting,
}

#[derive(Clone, Copy)]
struct Ends {
    own: Endpoint,
    far: Endpoint,
    at: Moment,
}

impl Connections {
    pub fn event(&mut self, job: &Job, at: Moment, event: &Event) {
        match *event {
            Event::Modified { qp, ref attributes } => {
                let id = (at.process, qp);
                if attributes.state == Some(IBV_QPS_RESET) {
                    return self.remove(id);
                }
                let link = self.links.entry(id).or_default();
                link.has_failed |= attributes.state == Some(IBV_QPS_ERR);
                macro_rules! keep {
                    ($($field:ident),*) => { $(link.$field = attributes.$field.map(|it| (it, at)).or(link.$field);)* };
                }
                keep!(
                    access,
                    path_mtu,
                    sq_psn,
                    rq_psn,
                    max_rd_atomic,
                    max_dest_rd_atomic
                );
                if let Some(((own, far), far_number)) = attributes.gids.zip(attributes.dest_qp_num)
                    && let Some(Object::Qp(qp)) = job.live(at.process, qp).map(|it| it.object)
                {
                    let (own, far) = ((own, qp.number), (far, far_number));
                    self.connect(id, Ends { own, far, at });
                }
            }
            Event::Connected { qp, own, peer: far } => {
                // An iWARP QP has its rights and depths from the kernel.
                self.remove((at.process, qp));
                self.connect((at.process, qp), Ends { own, far, at });
            }
            Event::Created { id, .. } => self.remove((at.process, id)),
            Event::Destroyed {
                id,
                since,
                errno: 0,
            } if job.processes[at.process].destroyed(id, since).is_some() => {
                self.remove((at.process, id));
            }
            Event::Closing { context } => self.forget(|(process, id)| {
                process == at.process
                    && job.live(process, id).is_none_or(|it| it.context == context)
            }),
            _ => {}
        }
    }

    fn connect(&mut self, id: QpId, ends: Ends) {
        self.links.entry(id).or_default().ends = Some(ends);
        self.by_own_end.insert(ends.own, id);
        self.by_far_end.insert(ends.far, id);
        if let Some(&peer) = self.by_own_end.get(&ends.far)
            && self.ends(peer).is_some_and(|back| back.far == ends.own)
        {
            for (end, other) in [(id, peer), (peer, id)] {
                let link = self.links.entry(end).or_default();
                (link.peer, link.is_compared) = (Some(other), false);
            }
        }
    }

    fn ends(&self, id: QpId) -> Option<Ends> {
        self.links.get(&id)?.ends
    }

    fn remove(&mut self, id: QpId) {
        if let Some(ends) = self.links.remove(&id).and_then(|link| link.ends) {
            for (index, end) in [
                (&mut self.by_own_end, ends.own),
                (&mut self.by_far_end, ends.far),
            ] {
                if index.get(&end) == Some(&id) {
                    index.remove(&end);
                }
            }
        }
    }

    pub fn forget(&mut self, is_gone: impl Fn(QpId) -> bool) {
        let gone: Vec<_> = self
            .links
            .keys()
            .copied()
            .filter(|&id| is_gone(id))
            .collect();
        gone.into_iter().for_each(|id| self.remove(id));
    }

    pub fn completed(&mut self, at: Moment, completed: &Completed) {
        let failed = completed.status != IBV_WC_SUCCESS;
        if failed || completed.is_receive {
            let link = self.links.entry((at.process, completed.qp)).or_default();
            link.has_failed |= failed;
            link.messages = link.messages.saturating_sub(1);
        }
    }

    pub fn note_message_to(&mut self, id: QpId) {
        self.links.entry(id).or_default().messages += 1;
    }

    pub fn with_unpolled_messages(&self, process: usize) -> impl Iterator<Item = QpId> {
        let links = self
            .links
            .iter()
            .filter(|(_, link)| link.messages != 0 && !link.has_failed);
        links.map(|(&id, _)| id).filter(move |id| id.0 == process)
    }

    pub fn has_failed(&self, id: QpId) -> bool {
        self.links.get(&id).is_some_and(|link| link.has_failed)
    }

    /// The QP that is still connected back to this one, though it may have failed.
    pub fn last_peer(&self, id: QpId) -> Option<QpId> {
        let peer = self.links.get(&id)?.peer?;
        (self.links.get(&peer)?.peer == Some(id)).then_some(peer)
    }

    pub fn peer(&self, id: QpId) -> Option<QpId> {
        self.last_peer(id).filter(|&peer| !self.has_failed(peer))
    }

    pub fn had_peer(&self, id: QpId) -> bool {
        self.links.get(&id).is_some_and(|link| link.peer.is_some())
    }

    pub fn note_write_to(&mut self, id: QpId, time: u64) {
        self.links.entry(id).or_default().last_write = time;
    }

    /// When its peer last posted a write to a QP. Programs poll memory for such an answer.
    pub fn last_write_to(&self, id: QpId) -> u64 {
        self.links.get(&id).map_or(0, |link| link.last_write)
    }

    /// Compares the ends when a request is about to depend on them.
    pub fn check(&mut self, job: &Job, at: Moment, request: &Request) -> Option<Finding> {
        let id = (at.process, request.queue);
        let link = self.links.get_mut(&id)?;
        let is_first = !std::mem::replace(&mut link.is_compared, true);
        if !is_first && request.remote.is_none() {
            return None;
        }
        let name = |(process, id): QpId| job.processes[process].name_of(id);
        let mismatch = |what, ours: Moment, theirs: Moment| {
            let finding = Kind::ConnectionMismatch.found(what, "posted", at);
            finding
                .and("this end set", ours)
                .and("the other end set", theirs)
        };
        let Some(peer) = self.peer(id) else {
            let (other, ours, theirs) = self.crossed(job, id).filter(|_| is_first)?;
            let (us, them) = (name(id), name(other));
            let what = format!(
                "{us} has dest_qp_num {}, and {them} has dest_qp_num {}: they do not name each other",
                ours.far.1, theirs.far.1
            );
            return Some(mismatch(what, ours.at, theirs.at));
        };

        let (ours, theirs) = (&self.links[&id], &self.links[&peer]);
        let differ = |[our_name, their_name]: [&str; 2],
                      settings: Option<_>,
                      is_wrong: fn(u32, u32) -> bool| {
            let ((a, our_call), (b, their_call)): ((u32, Moment), (u32, Moment)) = settings?;
            is_wrong(a, b).then(|| {
                let what = format!(
                    "{} has {our_name} {a}, but its peer {} has {their_name} {b}",
                    name(id),
                    name(peer)
                );
                mismatch(what, our_call, their_call)
            })
        };
        if is_first {
            let bytes = |mtu: Setting| mtu.map(|(mtu, at)| (128 << mtu.min(5), at));
            // An unreliable responder takes its PSN from each message.
            let is_reliable =
                matches!(job.live(id.0, id.1)?.object, Object::Qp(qp) if qp.qp_type == IBV_QPT_RC);
            let psns = ours.sq_psn.zip(theirs.rq_psn).filter(|_| is_reliable);
            let mtus = bytes(ours.path_mtu).zip(bytes(theirs.path_mtu));
            let found = differ(["sq_psn", "rq_psn"], psns, |a, b| a != b)
                .or_else(|| differ(["path_mtu"; 2], mtus, |a, b| a != b));
            if found.is_some() {
                return found;
            }
        }
        request.remote?;
        let (right, right_name) = remote_right(request);
        if let Some((_, call)) = theirs.access.filter(|(access, _)| access & right == 0) {
            let what = format!(
                "the {request} goes to {}, whose qp_access_flags lack {right_name}",
                name(peer)
            );
            return Some(
                Kind::RemoteKey
                    .found(what, "posted", at)
                    .and("flags set", call),
            );
        }
        let depths = ours
            .max_rd_atomic
            .zip(theirs.max_dest_rd_atomic)
            .filter(|_| request.fills_buffers());
        differ(["max_rd_atomic", "max_dest_rd_atomic"], depths, |a, b| {
            a > b || b == 0
        })
    }

    /// A QP that this one names, or that names this one, without the other doing the same.
    fn crossed(&self, job: &Job, id: QpId) -> Option<(QpId, Ends, Ends)> {
        let ours = self.ends(id).filter(|_| !self.had_peer(id))?;
        let other = *self
            .by_own_end
            .get(&ours.far)
            .or(self.by_far_end.get(&ours.own))?;
        let theirs = self.ends(other).filter(|_| !self.has_failed(other))?;
        // An older connection may name the number that this QP has been given since.
        let is_current = theirs.at.time() > job.live(id.0, id.1)?.made.time();
        (is_current && ours.far.0 == theirs.own.0 && theirs.far.0 == ours.own.0)
            .then_some((other, ours, theirs))
    }
}
