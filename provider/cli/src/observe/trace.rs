//! The timeline, in the JSON array form of the Trace Event Format. Viewers accept that with no
//! closing bracket, so the file is good after every write, whoever is killed.

use super::{
    Observer,
    job::{End, Job, Moment, Retired},
};
use anyhow::{Context, Result};
use ferroce_abi::{names, sys::IBV_WC_SUCCESS};
use ferroce_events::{Event, Object};
use nix::errno::Errno;
use serde_json::{Value, json};
use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

/// Kept for the note that the limit was reached.
const RESERVE: u64 = 1024;
const BATCH: usize = 1 << 16;

pub struct Trace {
    file: File,
    path: PathBuf,
    /// Whole entries, not yet written.
    pending: Vec<u8>,
    limit_in_mib: u32,
    size: u64,
    start: u64,
    spans: u64,
    is_full: bool,
    error: Option<io::Error>,
}

impl Trace {
    pub fn create(path: &Path, limit_in_mib: u32, start: u64) -> Result<Self> {
        let mut trace = Self {
            file: File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
            path: path.into(),
            pending: Vec::new(),
            limit_in_mib,
            size: 0,
            start,
            spans: 0,
            is_full: false,
            error: None,
        };
        let first = r#"[{"ph":"M","name":"process_name","pid":0,"args":{"name":"ferroce"}}"#;
        trace.pending.extend(first.as_bytes());
        trace.flush();
        Ok(trace)
    }

    fn microseconds(&self, time: u64) -> f64 {
        time.saturating_sub(self.start) as f64 / 1e3
    }

    /// Writes all the entries or none.
    fn add(&mut self, time: u64, entries: &[Value]) {
        let before = self.pending.len();
        entries.iter().for_each(|entry| self.append(entry));
        let limit = u64::from(self.limit_in_mib) << 20;
        if self.size + self.pending.len() as u64 + RESERVE > limit {
            self.pending.truncate(before);
            self.is_full = true;
            let (mib, ts) = (self.limit_in_mib, self.microseconds(time));
            let note = format!("the trace reached its limit of {mib} MiB, and ends");
            eprintln!(
                "ferroce: {note} at {:.3} s; --trace-limit raises it",
                ts / 1e6
            );
            self.append(&json!({"ph": "i", "s": "g", "name": note, "pid": 0, "tid": 0, "ts": ts}));
        }
        if self.pending.len() > BATCH {
            self.flush();
        }
    }

    fn append(&mut self, entry: &Value) {
        self.pending.extend(b",\n");
        let _ = serde_json::to_writer(&mut self.pending, entry);
    }

    fn flush(&mut self) {
        if self.error.is_none() {
            self.error = self.file.write_all(&self.pending).err();
            self.is_full |= self.error.is_some();
        }
        self.size += self.pending.len() as u64;
        self.pending.clear();
    }

    pub fn finish(mut self) -> Result<()> {
        self.pending.extend(b"]\n");
        self.flush();
        let written = self.error.map_or(Ok(()), Err);
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Observer for Trace {
    fn event(&mut self, job: &Job, at: Moment, event: &Event) {
        if self.is_full {
            return;
        }
        if let Event::Started { pid, name } = event {
            let entry =
                json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}});
            return self.add(at.time(), &[entry]);
        }
        let Some(process) = job.processes.get(at.process) else {
            return;
        };
        let (name, since, args) = match *event {
            Event::Verb {
                ref name,
                ref subject,
                errno,
                since,
            } => {
                let result = match errno {
                    0 => "done".into(),
                    _ => format!("{:?}", Errno::from_raw(errno)),
                };
                (
                    name.clone(),
                    since,
                    json!({"object": subject, "result": result}),
                )
            }
            Event::Async {
                event_type,
                element,
            } => {
                let object = process
                    .objects
                    .get(&element)
                    .map(|it| it.object.to_string());
                (
                    names::event(event_type),
                    at.time(),
                    json!({"object": object}),
                )
            }
            Event::Woken { cq: cq @ 1.. } => (
                "completion event".into(),
                at.time(),
                json!({"object": process.name_of(cq)}),
            ),
            _ => return,
        };
        let entry = json!({
            "ph": "X", "name": name, "pid": process.pid, "tid": at.stamp.thread, "args": args,
            "ts": self.microseconds(since), "dur": at.time().saturating_sub(since) as f64 / 1e3,
        });
        self.add(at.time(), &[entry]);
    }

    /// Requests overlap without nesting, so each is an asynchronous span. Viewers gather those
    /// into a track by the outer span's name, and the inner one is the request's label.
    fn retired(&mut self, job: &Job, at: Moment, retired: &Retired) {
        if self.is_full {
            return;
        }
        let Retired { posted, queue, end } = retired;
        let request = &posted.request;
        let mut size = request.length;
        let status = match *end {
            End::Completed(completed) => {
                if completed.status == IBV_WC_SUCCESS && completed.is_receive {
                    size = completed.byte_len.into();
                }
                names::status(completed.status)
            }
            End::Covered => "not signalled; a later request completed".into(),
            End::Refused => "refused by the post".into(),
            End::Abandoned => "no completion was polled".into(),
        };
        let track = match (queue, request.opcode) {
            (Object::Srq { .. }, _) => queue.to_string(),
            (_, Some(_)) => format!("{queue} send"),
            (_, None) => format!("{queue} receive"),
        };
        let opcode = request.operation();
        let label = format!("{opcode} {size} B");
        let args = json!({"opcode": opcode, "size": size, "wr_id": request.wr_id.to_string(), "status": status});
        self.spans += 1;
        let edge = |phase, name: &str, time| {
            json!({
                "ph": phase, "cat": "request", "name": name, "id2": {"local": format!("{:#x}", self.spans)},
                "pid": job.processes[at.process].pid, "tid": posted.at.stamp.thread,
                "ts": self.microseconds(time),
            })
        };
        let (begin, end) = (posted.at.time(), at.time());
        let mut entries = [
            edge("b", &track, begin),
            edge("b", &label, begin),
            edge("e", &label, end),
            edge("e", &track, end),
        ];
        entries[1]["args"] = args;
        self.add(end, &entries);
    }

    fn tick(&mut self, _: &Job, _: u64) {
        self.flush();
    }
}
