//! `ferroce run` and `ferroce env` on the direct device. The bodies are in `tests/setup/run.sh`.

use crate::setup::on_host;
use ferroce_tests::Case;

pub fn cases() -> Vec<Case> {
    let case = |name: &'static str| {
        let script = format!(". tests/setup/run.sh; unprivileged {name}");
        Case::host(format!("direct::command::{name}"), move || {
            on_host(&script).map(drop)
        })
    };
    [
        "separate_runs_meet",
        "the_choice_is_named_on_a_terminal",
        "streams_signals_and_status",
        "children_and_nested_runs",
        "env_serves_a_shell",
        "sysfs_is_there",
        "any_home_will_do",
        "nothing_is_left",
        "status_and_doctor",
        "policy_is_explained",
        "under_gdb",
        "under_strace",
        "under_valgrind",
        "under_sanitizers",
        "libibverbs_by_dlopen",
        "bystanders_see_nothing",
    ]
    .map(case)
    .into()
}
