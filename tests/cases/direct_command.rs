//! `ferroce run` and `ferroce env` on the direct device. The bodies are in `tests/setup/run.sh`.

use crate::setup::on_host;
use ferroce_tests::{Case, Direct, Guest, Release, Result};

/// Under Yama's scope 1, a sibling may open a process's memory only if that one has let it.
const TRACERS: &str = r#"
export GUEST=$ROOT/build/guest
# sibling_is open|closed VARIABLE...: while a server that has registered memory waits.
sibling_is() {
    env "${@:2}" LD_PRELOAD="$LD_PRELOAD $GUEST/name_tracer.so $GUEST/announce_listen.so" \
        ibv_rc_pingpong -g 1 -s 65536 -n 20 -c >served &
    await_server $!
    if head -c 0 "/proc/$!/mem"; then seen=open; else seen=closed; fi
    [[ $seen == "$1" ]] || fail "$seen with ${*:2}"
    ibv_rc_pingpong -g 1 -s 65536 -n 20 -c 127.0.0.1
    wait $!
    if grep 'invalid data' served; then fail "wrong data with ${*:2}"; fi
}
sibling_is closed
sibling_is open FERROCE_DIRECT_PTRACE=1
sibling_is open TRACER_FIRST=-1
sibling_is open TRACER_FIRST=$$
sibling_is open TRACER_LATER=$$
sibling_is closed TRACER_FIRST=-1 TRACER_LATER=0
sleep 999 &
sibling_is closed TRACER_LATER=$!
ferroce doctor >said
grep 'ptrace_scope is 1' said
"#;

fn tracers(guest: &mut Guest) -> Result<()> {
    guest.run("sysctl -w kernel.yama.ptrace_scope=1")?;
    Direct::Guest(guest).run(TRACERS)?;
    guest.run("sysctl -w kernel.yama.ptrace_scope=0").map(drop)
}

pub fn cases() -> Vec<Case> {
    let case = |name: &'static str| {
        let script = format!(". tests/setup/run.sh; unprivileged {name}");
        Case::host(format!("direct::command::{name}"), move || {
            on_host(&script).map(drop)
        })
    };
    let on_the_host = [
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
        "under_address_sanitizer",
        "libibverbs_by_dlopen",
        "bystanders_see_nothing",
    ];
    let yama = Case::new("direct::command::tracers_under_yama", tracers);
    let yama = yama.bare().on(&[Release::Debian12, Release::Sid]);
    on_the_host.map(case).into_iter().chain([yama]).collect()
}
