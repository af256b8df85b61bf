//! The rings of all processes, merged by time.
//!
//! A round notes the time, then looks for rings and empties them, and gives out the events from
//! before that time. Whatever led to one of those was written before it, and so is among them.

use super::job::Moment;
use crate::system::entries;
use anyhow::{Context, Result};
use ferroce_events::{
    Event, Stamp,
    ring::{READY, Reader},
};
use nix::time::ClockId;
use std::{path::Path, time::Duration};
use tempfile::TempDir;

/// In milliseconds. The longest is less than a busy process takes to fill its ring.
const PAUSES: [u8; 3] = [0, 1, 4];
const BETWEEN_LOOKS_FOR_ENDS: u64 = 200_000_000;

pub struct Feed {
    folder: TempDir,
    sources: Vec<Source>,
    processes: usize,
    next_look_for_ends: u64,
}

struct Source {
    process: usize,
    ring: Reader,
    has_ended: bool,
    is_damaged: bool,
}

pub enum Item {
    Event(Event),
    Ended { is_whole: bool },
}

pub struct Round {
    pub until: u64,
    pub pause: u8,
}

pub fn now() -> u64 {
    let now = ClockId::CLOCK_MONOTONIC.now();
    now.map_or(0, |now| Duration::from(now).as_nanos() as u64)
}

impl Feed {
    pub fn new() -> Result<Self> {
        let folder = TempDir::with_prefix("ferroce-events-");
        Ok(Self {
            folder: folder.context("cannot make a temporary folder; set TMPDIR")?,
            sources: Vec::new(),
            processes: 0,
            next_look_for_ends: 0,
        })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn find_rings(&mut self) {
        for path in entries(self.folder()) {
            if path.extension().is_some_and(|it| it == READY)
                && let Ok(ring) = Reader::open(&path)
            {
                self.sources.push(Source {
                    process: self.processes,
                    ring,
                    has_ended: false,
                    is_damaged: false,
                });
                self.processes += 1;
            }
        }
    }

    /// The last round ends every process.
    pub fn read(&mut self, is_last: bool, mut sink: impl FnMut(Moment, Item)) -> Round {
        let time = now();
        let until = if is_last { u64::MAX } else { time };
        self.find_rings();
        let looks_for_ends = time >= self.next_look_for_ends;
        if looks_for_ends {
            self.next_look_for_ends = time + BETWEEN_LOOKS_FOR_ENDS;
        }
        let mut urgency = 0;
        for source in &mut self.sources {
            source.has_ended |= is_last || looks_for_ends && source.ring.writer_has_gone();
            let is_filling = source.ring.fetch();
            urgency = urgency
                .max(usize::from(is_filling) + usize::from(source.ring.next_time().is_some()));
        }

        loop {
            let (mut first, mut bound) = (None, until);
            for source in self.sources.iter_mut().filter(|source| !source.is_damaged) {
                let next = source.ring.next_time().unwrap_or(u64::MAX);
                match first {
                    Some((earliest, _)) if next >= earliest => bound = bound.min(next),
                    _ => {
                        bound = first
                            .replace((next, source))
                            .map_or(bound, |it| bound.min(it.0))
                    }
                }
            }
            let Some((_, source)) = first.filter(|&(next, _)| next < until) else {
                break;
            };
            let process = source.process;
            while source.ring.next_time().is_some_and(|next| next <= bound) {
                match source.ring.take() {
                    Some((stamp, event)) => sink(Moment { process, stamp }, Item::Event(event)),
                    None => source.is_damaged = true,
                }
            }
        }

        self.sources.retain(|source| {
            let ends = source.is_damaged || source.has_ended && source.ring.next_time().is_none();
            if ends {
                let is_whole = !source.is_damaged && !source.ring.was_given_up();
                let (process, stamp) = (
                    source.process,
                    Stamp {
                        time,
                        ..Default::default()
                    },
                );
                sink(Moment { process, stamp }, Item::Ended { is_whole });
            }
            !ends
        });
        Round {
            until: time,
            pause: PAUSES[PAUSES.len() - 1 - urgency],
        }
    }
}
