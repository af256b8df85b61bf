//! Queues that are fuller than a card allows.

use super::finding::{Finding, Kind};
use crate::observe::job::{Job, Live, Moment};
use ferroce_abi::sys::{IBV_EVENT_CQ_ERR, IBV_QPS_RESET};
use ferroce_events::{Event, Id, Object, Request};
use rustc_hash::FxHashSet;

#[derive(Default)]
pub struct Queues {
    /// SRQs that may have lost completions with one of their QPs, so that they seem fuller.
    uncounted: FxHashSet<(usize, Id)>,
}

impl Queues {
    pub fn check_room(&self, at: Moment, queue: &Live, request: &Request) -> Option<Finding> {
        let (requests, field, capacity) = match (queue.object, request.opcode) {
            (Object::Qp(qp), Some(_)) => (&queue.sends, "max_send_wr", qp.max_send_wr),
            (Object::Qp(qp), None) => (&queue.receives, "max_recv_wr", qp.max_recv_wr),
            (Object::Srq { capacity, .. }, _) => (&queue.receives, "max_wr", capacity),
            _ => return None,
        };
        if requests.len() < capacity as usize
            || self.uncounted.contains(&(at.process, request.queue))
        {
            return None;
        }
        let any_signalled = requests
            .iter()
            .take(capacity as usize)
            .any(|it| it.request.signalled);
        let (kind, cause) = match request.opcode {
            Some(_) if any_signalled => {
                (Kind::SendQueueOverflow, "their completions were not polled")
            }
            Some(_) => (Kind::SendQueueOverflow, "none of them is signalled"),
            None => (
                Kind::ReceiveQueueOverflow,
                "their completions were not polled",
            ),
        };
        let (object, count) = (queue.object, requests.len());
        let what = format!(
            "{object} has {count} requests outstanding already, and its {field} is {capacity}: {cause}"
        );
        Some(
            kind.found(what, "posted", at)
                .and("queue created", queue.made),
        )
    }

    pub fn event(&mut self, job: &Job, at: Moment, event: &Event) -> Option<Finding> {
        let mut purged = |qp| {
            if let Object::Qp(qp) = job.live(at.process, qp)?.object {
                self.uncounted.insert((at.process, qp.srq));
            }
            None
        };
        match *event {
            Event::Destroyed { id, errno: 0, .. } => purged(id),
            Event::Modified { qp, ref attributes } if attributes.state == Some(IBV_QPS_RESET) => {
                purged(qp)
            }
            Event::Created { id, .. } => {
                self.uncounted.remove(&(at.process, id));
                None
            }
            Event::Async {
                event_type: IBV_EVENT_CQ_ERR,
                element,
            } => overflow(job, at, element, true),
            Event::Full {
                cq,
                async_event_waits,
            } => overflow(job, at, cq, async_event_waits),
            _ => None,
        }
    }
}

/// A full CQ has overflowed if sends are still to complete on it. Receives may never be used, so
/// for them it takes the device's event.
fn overflow(job: &Job, at: Moment, cq: Id, has_event: bool) -> Option<Finding> {
    let live = job.live(at.process, cq)?;
    let Object::Cq { capacity, .. } = live.object else {
        return None;
    };
    let (mut sends, mut receiving) = (0, FxHashSet::default());
    for (&id, queue) in &job.processes[at.process].objects {
        if let Object::Qp(qp) = queue.object {
            let signalled = || queue.sends.iter().filter(|it| it.request.signalled).count();
            sends += if qp.send_cq == cq { signalled() } else { 0 };
            receiving.extend((qp.recv_cq == cq).then_some(if qp.srq == 0 { id } else { qp.srq }));
        }
    }
    let receiving = receiving.iter().filter_map(|&id| job.live(at.process, id));
    let receives: usize = receiving.map(|queue| queue.receives.len()).sum();
    (sends + receives * usize::from(has_event) > capacity as usize).then(|| {
        let what = format!(
            "{} holds {capacity} completions and is full, with {sends} signalled sends and {receives} receives outstanding",
            live.object
        );
        Kind::CqOverflow.found(what, "seen", at).and("CQ created", live.made)
    })
}
