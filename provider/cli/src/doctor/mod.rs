//! `ferroce doctor`: what is wrong with the set-up, and the command that mends it.

mod direct;
pub mod exercise;
mod local;
mod machine;
mod path;
mod peer;
mod provider;
mod transfer;
mod veth;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("pair").args(["listen", "peer"])))]
pub struct Options {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Check the direct device only, as under `ferroce run` on it
    #[arg(long, conflicts_with_all = ["pair", "device"])]
    direct: bool,
    /// Wait for `ferroce doctor --peer` on another host, and test the path to it
    #[arg(long)]
    listen: bool,
    /// Test the path to a host that runs `ferroce doctor --listen`
    #[arg(long, value_name = "HOST")]
    peer: Option<String>,
    /// The TCP port on which the two doctors meet; siw's data takes the next one
    #[arg(long, default_value_t = 18600, requires = "pair", value_parser = clap::value_parser!(u16).range(1..65535))]
    port: u16,
    /// Check this device only
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Try the GID index that your program uses, instead of the right one
    #[arg(short, long, value_name = "N", requires = "pair")]
    gid_index: Option<u8>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Programs work, but something may surprise.
    Warning,
    Problem,
}

#[derive(Deserialize, Serialize)]
pub struct Finding {
    level: Level,
    /// A fixed word for the kind of check.
    check: String,
    device: Option<String>,
    message: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(check: &str, message: impl Into<String>) -> Self {
        Self {
            level: Level::Ok,
            check: check.into(),
            device: None,
            message: message.into(),
            fix: None,
        }
    }

    fn warning(check: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            level: Level::Warning,
            fix: Some(fix.into()),
            ..Self::ok(check, message)
        }
    }

    fn problem(check: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            level: Level::Problem,
            ..Self::warning(check, message, fix)
        }
    }

    fn about(self, device: &str) -> Self {
        Self {
            device: Some(device.into()),
            ..self
        }
    }
}

fn count(findings: &[Finding], level: Level) -> usize {
    findings
        .iter()
        .filter(|finding| finding.level == level)
        .count()
}

fn any_problem(findings: &[Finding]) -> bool {
    count(findings, Level::Problem) > 0
}

pub fn run(options: &Options) -> Result<u8> {
    let findings = if options.listen || options.peer.is_some() {
        peer::examine(options)
    } else if options.direct || crate::direct::is_selected() && options.device.is_none() {
        direct::examine()
    } else {
        machine::examine(options.device.as_deref())?
    };
    let problems = count(&findings, Level::Problem);
    if options.json {
        let report = serde_json::json!({ "ok": problems == 0, "findings": findings });
        println!("{report:#}");
    } else {
        findings.iter().for_each(print);
        println!(
            "problems: {problems}, warnings: {}",
            count(&findings, Level::Warning)
        );
    }
    Ok(u8::from(problems > 0))
}

fn print(finding: &Finding) {
    let level = match finding.level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Problem => "PROBLEM",
    };
    let device = finding
        .device
        .as_ref()
        .map(|name| format!("{name}: "))
        .unwrap_or_default();
    println!("{level:<9}{device}{}", finding.message);
    if let Some(fix) = &finding.fix {
        println!("{:<9}fix: {fix}", "");
    }
}
