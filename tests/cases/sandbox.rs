//! `ferroce sandbox`, as a user's CI job runs it. The bodies are in `tests/setup/sandbox.sh`.

use crate::setup::on_host;
use ferroce_tests::Case;

pub fn cases() -> Vec<Case> {
    let case = |name: &'static str| {
        let body = move || on_host(&format!(". tests/setup/sandbox.sh; {name}")).map(drop);
        Case::host(format!("sandbox::{name}"), body)
    };
    let slow = [
        "interrupt",
        "kill_outright",
        "failures",
        "aborted_boot",
        "direct_device",
        "both_types",
        "traced",
    ];
    let slow = slow.map(|name| case(name).slow());
    let quick = ["ci_job", "packages_that_depend_on_each_other"].map(case);
    quick.into_iter().chain(slow).collect()
}
