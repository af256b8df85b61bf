//! The checks of the direct device. They use one of their own, and so disturb no program.

use super::{Finding, any_problem, exercise, provider};
use crate::{
    direct::{self, policy},
    environment::Environment,
    probe,
    system::attribute,
};
use anyhow::Result;
use ferroce_wire::launch::LOG_VARIABLE;
use std::fs;

const CHECK: &str = "direct";

pub fn examine() -> Vec<Finding> {
    let name = direct::name();
    let mut findings = match (policy::check(), provider::missing_libibverbs()) {
        (Err(error), _) => vec![Finding::problem("policy", error.to_string(), policy::FIX)],
        (_, Some(finding)) => vec![finding],
        _ => use_it(&name).unwrap_or_else(|error| {
            let text = format!("{error:#}");
            let (cause, fix) = text.split_once("\n  fix: ").unwrap_or((&text, SANDBOX));
            vec![Finding::problem(CHECK, cause, fix)]
        }),
    };
    if !any_problem(&findings) {
        findings.extend(speed());
    }
    let about = |finding: Finding| finding.about("direct");
    findings.into_iter().map(about).collect()
}

const SANDBOX: &str = "run programs in a guest instead: ferroce sandbox -- CMD";

fn use_it(name: &str) -> Result<Vec<Finding>> {
    let mut environment = Environment::on_direct_device(true)?;
    let log = tempfile::NamedTempFile::new_in(crate::cache::folder()?)?;
    environment.set(direct::os_str(LOG_VARIABLE), Some(log.path()));
    let probe = probe::open_in(name, &environment);
    let cause = match probe.opened {
        Ok(opened) if opened.is_ferroce() => {
            let message = format!(
                "`ferroce run{}` gives programs {name}, at 127.0.0.1 with GID index 1 ({})",
                if direct::is_chosen() { "" } else { " --direct" },
                opened.provider_file.display()
            );
            let moved = exercise::run_direct(name, &environment, SANDBOX);
            return Ok([Finding::ok(CHECK, message)]
                .into_iter()
                .chain(moved)
                .collect());
        }
        Ok(opened) => format!("{} takes it", opened.provider_file.display()),
        Err(failure) => failure.to_string(),
    };
    // If the device gave up, the rest follows from that.
    let cause = match fs::read_to_string(&log)?.lines().next() {
        Some(line) => line.to_owned(),
        None => [vec![cause], probe.messages].concat().join("; "),
    };
    let message = format!("it does not open: {cause}");
    Ok(vec![Finding::problem(CHECK, message, SANDBOX)])
}

/// What leaves it working, but slower.
fn speed() -> Option<Finding> {
    let scope = attribute("/proc/sys/kernel/yama/ptrace_scope");
    let (cause, fix) = match (policy::copy_between_processes(), scope.as_deref()) {
        (Err(errno), _) => (
            format!("process_vm_readv gives {errno}, so data goes through /proc, more slowly"),
            "allow process_vm_readv and process_vm_writev",
        ),
        (_, Some("1")) if std::env::var_os("FERROCE_DIRECT_PTRACE").is_none_or(|it| it != "1") => (
            "Yama's ptrace_scope is 1, so the device copies large messages twice".into(),
            "FERROCE_DIRECT_PTRACE=1, which lets all your processes trace those that use the device",
        ),
        (_, Some(scope @ ("2" | "3"))) => (
            format!("Yama's ptrace_scope is {scope}, so data goes through /proc, more slowly"),
            "boot with kernel.yama.ptrace_scope=1 or 0",
        ),
        _ => return None,
    };
    Some(Finding::warning("policy", cause, fix))
}
