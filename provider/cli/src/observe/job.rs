//! What the events add up to: the job's processes, their objects, and the outstanding requests.

use ferroce_abi::sys::{IBV_QPS_RESET, IBV_WC_SUCCESS};
use ferroce_events::{
    Completed, Event, Frame, Id, Object, Outstanding, Request, Site, Stamp, retire,
};
use rustc_hash::FxHashMap;
use std::{collections::VecDeque, fmt};

/// More than any queue holds. A program that never signals goes past it.
const MOST_OUTSTANDING: usize = 1 << 21;

#[derive(Clone, Copy, PartialEq)]
pub struct Moment {
    /// Its position in [`Job::processes`].
    pub process: usize,
    pub stamp: Stamp,
}

impl Moment {
    pub fn time(self) -> u64 {
        self.stamp.time
    }
}

#[derive(Default)]
pub struct Job {
    pub processes: Vec<Process>,
}

#[derive(Default)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub is_whole: bool,
    pub stacks: FxHashMap<Site, Vec<Frame>>,
    pub objects: FxHashMap<Id, Live>,
}

pub struct Live {
    pub object: Object,
    pub made: Moment,
    pub context: Id,
    pub pd: Id,
    pub sends: VecDeque<Posted>,
    pub receives: VecDeque<Posted>,
}

pub struct Posted {
    pub request: Request,
    pub at: Moment,
}

impl Outstanding for Posted {
    fn wr_id(&self) -> u64 {
        self.request.wr_id
    }

    fn signalled(&self) -> bool {
        self.request.signalled
    }
}

pub struct Retired {
    pub posted: Posted,
    pub queue: Object,
    pub end: End,
}

#[derive(Clone, Copy)]
pub enum End {
    Completed(Completed),
    /// It was not signalled, and a later request has completed.
    Covered,
    Refused,
    /// Its queue was reset or destroyed, or its process has ended.
    Abandoned,
}

impl Live {
    fn abandon(&mut self, retired: &mut Vec<Retired>) {
        let requests = self.sends.drain(..).chain(self.receives.drain(..));
        retired.extend(requests.map(|posted| Retired {
            posted,
            queue: self.object,
            end: End::Abandoned,
        }));
    }

    fn complete(
        &mut self,
        completed: Completed,
        receive: bool,
        retired: &mut Vec<Retired>,
    ) -> bool {
        let requests = if receive {
            &mut self.receives
        } else {
            &mut self.sends
        };
        retire(requests, &completed, |posted, is_it| {
            retired.push(Retired {
                posted,
                queue: self.object,
                end: if is_it {
                    End::Completed(completed)
                } else {
                    End::Covered
                },
            });
        })
    }
}

impl Process {
    pub fn name_of(&self, id: Id) -> String {
        let live = self.objects.get(&id);
        live.map_or("an object of its parent's".into(), |it| {
            it.object.to_string()
        })
    }

    /// Unless another thread has made a new object at that address `since`.
    pub fn destroyed(&self, id: Id, since: u64) -> Option<&Live> {
        self.objects
            .get(&id)
            .filter(|live| live.made.time() <= since)
    }

    fn post(&mut self, posted: Posted, retired: &mut Vec<Retired>) -> Option<()> {
        let live = self.objects.get_mut(&posted.request.queue)?;
        let requests = match posted.request.opcode {
            Some(_) => &mut live.sends,
            None => &mut live.receives,
        };
        requests.push_back(posted);
        if requests.len() > MOST_OUTSTANDING {
            let (posted, queue, end) = (requests.pop_front()?, live.object, End::Abandoned);
            retired.push(Retired { posted, queue, end });
        }
        Some(())
    }

    /// Takes back the last request of a thread.
    fn refuse(&mut self, queue: Id, thread: u32) -> Option<Retired> {
        let live = self.objects.get_mut(&queue)?;
        let last = |requests: &VecDeque<Posted>| {
            let position = requests
                .iter()
                .rposition(|it| it.at.stamp.thread == thread)?;
            Some((requests[position].at.time(), position))
        };
        let (send, receive) = (last(&live.sends), last(&live.receives));
        let requests = if send > receive {
            &mut live.sends
        } else {
            &mut live.receives
        };
        Some(Retired {
            posted: requests.remove(send.max(receive)?.1)?,
            queue: live.object,
            end: End::Refused,
        })
    }

    fn complete(&mut self, completed: Completed, retired: &mut Vec<Retired>) -> Option<()> {
        let live = self.objects.get_mut(&completed.qp)?;
        let Object::Qp(qp) = live.object else {
            return None;
        };
        // An error does not say which queue it is from.
        let failed = completed.status != IBV_WC_SUCCESS;
        let may_be_send = if failed {
            completed.cq == qp.send_cq
        } else {
            !completed.is_receive
        };
        if may_be_send && (live.complete(completed, false, retired) || !failed) {
            return None;
        }
        let live = if qp.srq == 0 {
            live
        } else {
            self.objects.get_mut(&qp.srq)?
        };
        live.complete(completed, true, retired).then_some(())
    }

    fn remove(&mut self, is_gone: impl Fn(&Live) -> bool, retired: &mut Vec<Retired>) {
        for (_, mut live) in self.objects.extract_if(|_, live| is_gone(live)) {
            live.abandon(retired);
        }
    }
}

impl Job {
    fn process(&mut self, position: usize) -> &mut Process {
        if position >= self.processes.len() {
            self.processes.resize_with(position + 1, Process::default);
        }
        &mut self.processes[position]
    }

    pub fn live(&self, process: usize, id: Id) -> Option<&Live> {
        self.processes.get(process)?.objects.get(&id)
    }

    /// The QP's own, or its SRQ's.
    pub fn receives_of(&self, process: usize, qp: Id) -> Option<&VecDeque<Posted>> {
        let live = self.live(process, qp)?;
        match live.object {
            Object::Qp(qp) if qp.srq != 0 => Some(&self.live(process, qp.srq)?.receives),
            _ => Some(&live.receives),
        }
    }

    pub fn apply(&mut self, at: Moment, event: Event, retired: &mut Vec<Retired>) {
        let process = self.process(at.process);
        match event {
            Event::Posting(request) => _ = process.post(Posted { request, at }, retired),
            Event::Refused { queue, count } => {
                retired.extend((0..count).map_while(|_| process.refuse(queue, at.stamp.thread)));
            }
            Event::Completed(completed) => _ = process.complete(completed, retired),
            Event::Started { pid, name } => (process.pid, process.name) = (pid, name),
            Event::Stack { site, frames } => _ = process.stacks.insert(site, frames),
            Event::Closing { context } => process.remove(|live| live.context == context, retired),
            Event::Created {
                id,
                context,
                pd,
                object,
            } => {
                let mut live = Live {
                    object,
                    made: at,
                    context,
                    pd,
                    sends: VecDeque::new(),
                    receives: VecDeque::new(),
                };
                if let Some(mut old) = process.objects.remove(&id) {
                    // A resized SRQ keeps its requests.
                    if let (Object::Srq { .. }, Object::Srq { .. }) = (old.object, object) {
                        live.receives = std::mem::take(&mut old.receives);
                    }
                    old.abandon(retired);
                }
                process.objects.insert(id, live);
            }
            Event::Destroyed {
                id,
                since,
                errno: 0,
            } if process.destroyed(id, since).is_some() => {
                (process.objects.remove(&id).iter_mut()).for_each(|live| live.abandon(retired));
            }
            Event::Modified { qp, attributes } if attributes.state == Some(IBV_QPS_RESET) => {
                (process.objects.get_mut(&qp).into_iter()).for_each(|live| live.abandon(retired));
            }
            _ => {}
        }
    }

    pub fn end(&mut self, process: usize, is_whole: bool, retired: &mut Vec<Retired>) {
        let process = self.process(process);
        process.is_whole = is_whole;
        process.remove(|_| true, retired);
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (process {})", self.name, self.pid)
    }
}
