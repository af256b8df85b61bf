//! Prints each finding once, and counts its repeats.

use super::{
    finding::{Finding, Kind},
    symbols::{Location, Symbols},
};
use crate::observe::{Outcome, job::Job};
use ferroce_events::Site;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

/// The places that tell one finding from another: where it showed, and where it began.
const TELLING_PLACES: usize = 2;

pub struct Report {
    allowed: Vec<Kind>,
    symbols: Symbols,
    entries: Vec<Entry>,
    /// Positions among the entries. The first map spares repeats the look-up of their lines.
    by_sites: FxHashMap<(Kind, Vec<(usize, Site)>), usize>,
    by_lines: FxHashMap<(Kind, Vec<Option<String>>), usize>,
}

struct Entry {
    kind: Kind,
    what: String,
    places: Vec<Place>,
    count: u64,
}

#[derive(serde::Serialize)]
struct Place {
    what: String,
    program: String,
    pid: u32,
    stack: Vec<Location>,
}

fn severity(kind: Kind) -> &'static str {
    if kind.is_warning() {
        "warning"
    } else {
        "error"
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

impl Report {
    pub fn new(allowed: Vec<Kind>) -> Self {
        Self {
            allowed,
            symbols: Symbols::default(),
            entries: Vec::new(),
            by_sites: FxHashMap::default(),
            by_lines: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, job: &Job, finding: Finding) {
        if self.allowed.contains(&finding.kind) {
            return;
        }
        let telling = finding.places.iter().take(TELLING_PLACES);
        let sites = (
            finding.kind,
            telling.map(|(_, at)| (at.process, at.stamp.site)).collect(),
        );
        let position = self.by_sites.get(&sites).copied().unwrap_or_else(|| {
            let position = self.enter(job, finding);
            *self.by_sites.entry(sites).or_insert(position)
        });
        self.entries[position].count += 1;
    }

    fn enter(&mut self, job: &Job, Finding { kind, what, places }: Finding) -> usize {
        let places = places.into_iter().map(|(what, at)| {
            let process = &job.processes[at.process];
            let frames = process
                .stacks
                .get(&at.stamp.site)
                .map_or(&[][..], Vec::as_slice);
            let (program, pid, stack) = (
                process.name.clone(),
                process.pid,
                self.symbols.resolve(frames),
            );
            Place {
                what,
                program,
                pid,
                stack,
            }
        });
        let places: Vec<_> = places.collect();
        let line = |place: &Place| place.stack.first().map(Location::identity);
        let lines = places.iter().take(TELLING_PLACES).map(line).collect();
        *self.by_lines.entry((kind, lines)).or_insert_with(|| {
            let entry = Entry {
                kind,
                what,
                places,
                count: 0,
            };
            eprint!("{}", entry.text());
            self.entries.push(entry);
            self.entries.len() - 1
        })
    }

    pub fn has_errors(&self) -> bool {
        self.entries.iter().any(|entry| !entry.kind.is_warning())
    }

    /// A program that is right, and ends well, gets no line.
    pub fn print_summary(&self, outcome: &Outcome) {
        if self.entries.is_empty() && outcome.signal.is_none() {
            return;
        }
        let warnings = self
            .entries
            .iter()
            .filter(|it| it.kind.is_warning())
            .count();
        let mut text = format!(
            "ferroce: {} and {} in {}{}\n",
            counted(self.entries.len() - warnings, "error", "errors"),
            counted(warnings, "warning", "warnings"),
            counted(outcome.job.processes.len(), "process", "processes"),
            outcome.signal.map_or(String::new(), |it| format!(
                "; the program was ended by {it}"
            )),
        );
        for entry in &self.entries {
            let place = entry.places.first().and_then(|place| place.stack.first());
            let place = place.map_or(String::new(), |it| format!(" at {it}"));
            text += &format!("  {:>6} x {}{place}\n", entry.count, entry.kind);
        }
        let mut places = self.entries.iter().flat_map(|entry| &entry.places);
        if places.any(|place| place.stack.first().is_none_or(|it| it.line.is_none())) {
            text += "ferroce: for files and lines, build the program with -g\n";
        }
        eprint!("{text}");
    }

    pub fn json(&self, outcome: &Outcome, status: u8) -> Value {
        let findings = self.entries.iter().map(|entry| {
            json!({
                "kind": entry.kind.to_string(),
                "severity": severity(entry.kind),
                "count": entry.count,
                "what": entry.what,
                "on_a_card": entry.kind.on_a_card(),
                "fix": entry.kind.remedy(),
                "places": entry.places,
            })
        });
        json!({
            "status": status,
            "program_status": outcome.status,
            "processes": outcome.job.processes.len(),
            "findings": findings.collect::<Vec<_>>(),
        })
    }
}

impl Entry {
    fn text(&self) -> String {
        let kind = self.kind;
        let mut text = format!("ferroce: {}: {kind}: {}\n", severity(kind), self.what);
        let mut last_pid = None;
        for Place {
            what,
            program,
            pid,
            stack,
        } in &self.places
        {
            let line = stack
                .first()
                .map_or("an unknown place".into(), ToString::to_string);
            text += &format!("  {what} at {line}");
            if last_pid.replace(pid) != Some(pid) {
                text += &format!(" ({program}, process {pid})");
            }
            text += "\n";
            for caller in stack.iter().skip(1) {
                text += &format!("      called from {caller}\n");
            }
        }
        text + &format!(
            "  on a card: {}\n  fix: {}\n",
            kind.on_a_card(),
            kind.remedy()
        )
    }
}
