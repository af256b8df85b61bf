//! `make bench`: each subject and its baseline in turn, on one machine. See docs/performance.md.

mod place;
mod report;
mod rows;

use clap::Parser;
use ferroce_tests::{Context, Release, Result, ensure, host};
use place::Place;
use report::{Measured, Section};
use rows::{Probe, Row, Site};
use std::collections::HashMap;
use std::{fs, path::PathBuf, process::ExitCode};

/// Measures the direct device on this machine, and ferroce against the stock providers.
#[derive(Parser)]
struct Options {
    /// Measure only the rows whose names start with one of these; a final $ asks for a whole name
    rows: Vec<String>,
    /// Print the rows' names and commands
    #[arg(long)]
    list: bool,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The guest: debian12, debian13, sid or linux5.10
    #[arg(long, default_value = "debian13", value_parser = Release::parse)]
    release: Release,
    /// Use this device of the host, not a guest; its name starts with rxe or siw
    #[arg(long, requires = "address")]
    device: Option<String>,
    /// The IPv4 address of that device's interface
    #[arg(long)]
    address: Option<String>,
    /// The index of that address's GID on an rxe device
    #[arg(long, default_value_t = 1)]
    gid: u8,
    /// The folder for bench.md, bench.json and bench.svg [default: target/bench]
    #[arg(long)]
    out: Option<PathBuf>,
    /// Keep the rows in that folder that this run does not measure again
    #[arg(long)]
    update: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn wants(&self, row: &Row) -> bool {
        let whole = format!("{}$", row.name);
        let named = self.rows.is_empty() || self.rows.iter().any(|start| whole.starts_with(start));
        let fits = |name: &String| {
            row.site
                == if name.starts_with("siw") {
                    Site::Siw
                } else {
                    Site::Rxe
                }
        };
        named && self.device.as_ref().is_none_or(fits)
    }

    fn place(&self, site: Site) -> Result<Place> {
        Ok(
            match (site, self.device.as_ref().zip(self.address.as_ref())) {
                (Site::Host, _) => Place::host("rxe0", "127.0.0.1", 1),
                (Site::Rxe, Some((name, address))) => Place::host(name, address, self.gid),
                (Site::Siw, Some((name, address))) => Place::host(name, address, 0),
                (_, None) => Place::boot(self.release, site)?,
            },
        )
    }
}

fn main() -> ExitCode {
    host::exit_code(run(&Options::parse()).map(|()| ExitCode::SUCCESS))
}

fn run(options: &Options) -> Result<()> {
    let mut rows: Vec<_> = rows::all()
        .into_iter()
        .filter(|row| options.wants(row))
        .collect();
    ensure!(!rows.is_empty(), "no such rows; see --list");
    if options.list {
        for row in rows {
            println!("{:46} {}", row.name, row.subject.command);
        }
        return Ok(());
    }

    if options.device.is_none() || !host::target().join("guest/verbs-bench").exists() {
        host::build()?;
    }
    let mut sections = Vec::new();
    for site in [Site::Host, Site::Rxe, Site::Siw] {
        let here: Vec<_> = rows.extract_if(.., |row| row.site == site).collect();
        if !here.is_empty() {
            sections.push(measure(options.place(site)?, site, here, options.rounds)?);
        }
    }

    let out = host::repo().join(options.out.clone().unwrap_or(host::target().join("bench")));
    print!("{}", report::table(&sections)?);
    if options.update && out.join("bench.json").exists() {
        let earlier = serde_json::from_slice(&fs::read(out.join("bench.json"))?)?;
        sections = report::merge(
            report::from_json(&earlier).context("unreadable bench.json")?,
            sections,
        );
    }
    fs::create_dir_all(&out)?;
    fs::write(out.join("bench.md"), report::table(&sections)?)?;
    fs::write(
        out.join("bench.json"),
        format!("{:#}\n", report::json(&sections)),
    )?;
    report::chart(&sections, &out.join("bench.svg"))?;
    println!("Written to {}", out.display());
    Ok(())
}

fn measure(mut place: Place, site: Site, rows: Vec<Row>, rounds: u32) -> Result<Section> {
    let description = place.describe(site)?;
    let mut figures: HashMap<Probe, Vec<f64>> = HashMap::new();
    let mut measured = Vec::new();
    let total = rows.len();
    for (index, row) in rows.into_iter().enumerate() {
        eprintln!("[{}/{total}] {}", index + 1, row.name);
        // In a guest, where time is dear, rows that share a probe share its figures.
        if site == Site::Host {
            figures.clear();
        }
        let mut probes = vec![&row.baseline, &row.subject];
        probes.retain(|probe| !figures.contains_key(probe));
        for _ in 0..rounds {
            for &probe in &probes {
                let samples = place
                    .samples(site, probe)
                    .with_context(|| probe.command.clone())?;
                figures
                    .entry(probe.clone())
                    .or_default()
                    .push(report::median(&samples));
            }
            // Neither side always goes first.
            probes.reverse();
        }
        let (baseline, subject) = (
            figures[&row.baseline].clone(),
            figures[&row.subject].clone(),
        );
        measured.push(Measured {
            row,
            baseline,
            subject,
        });
    }
    Ok(Section {
        place: description,
        rows: measured,
    })
}
