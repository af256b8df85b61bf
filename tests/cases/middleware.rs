//! UCX, Open MPI, MPICH and libfabric. The jobs are in `tests/guest/middleware`.

use crate::two_hosts::{in_every_mix, serve_and_connect};
use ferroce_tests::{Case, Direct, Guest, Release, Result, host};
use std::fs;

/// Jobs that have a server and a client. The client's command ends in the server's address.
const EXCHANGES: [(&str, &[&str]); 4] = [
    (
        "ucx_perftest::rc",
        &["ucx rc tag_lat", "ucx rc ucp_put_lat"],
    ),
    (
        "ucx_perftest::ud_verbs",
        &["ucx ud_verbs tag_lat", "ucx ud_verbs ucp_am_lat"],
    ),
    ("fi_pingpong::msg", &["fabric verbs msg"]),
    ("fi_pingpong::rxm", &["fabric 'verbs;ofi_rxm' rdm"]),
];

/// Jobs that MPI launches, each with the MPI that it needs.
const MPI_JOBS: [(&str, &str, &str); 6] = [
    ("open_mpi::rc", "openmpi", "open_mpi_over_ucx rc"),
    (
        "open_mpi::ud_verbs",
        "openmpi",
        "open_mpi_over_ucx ud_verbs",
    ),
    ("open_mpi::rxm", "openmpi", "open_mpi_over_rxm"),
    ("open_mpi::rxd", "openmpi", "open_mpi_over_rxd"),
    ("mpich::rc", "mpich", "mpich_over_ucx rc"),
    ("mpich::ud_verbs", "mpich", "mpich_over_ucx ud_verbs"),
];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, ends) in EXCHANGES {
        cases.push(on_one_guest(name, both_ends(ends)));
        cases.push(between_two(name, move |first, second| {
            ends.iter().try_for_each(|end| {
                let (server, client) = (script(end), script(&format!("{end} $PEER")));
                serve_and_connect(first, second, &server, &client)
            })
        }));
    }
    for (name, mpi, job) in MPI_JOBS {
        cases.push(on_one_guest(name, job.into()));
        cases.push(between_two(name, move |first, second| {
            launch_across(first, second, mpi, job)
        }));
    }
    cases.push(between_two("fi_pingpong::with_stock", |first, second| {
        let server = "fi_pingpong -p verbs -e msg -d $DEV -I 5 -c";
        in_every_mix(first, second, server, &format!("{server} $PEER"))
    }));
    let cause = on_one_guest("stale_registrations", "stale_registrations".into());
    cases.push(cause);
    let checked = "open_mpi_checked";
    cases.push(on_one_guest(checked, checked.into()));
    cases.push(on_the_direct_device(checked, checked.into(), "true"));
    cases.extend(direct_cases());
    cases
}

fn direct_cases() -> Vec<Case> {
    let exchanges = EXCHANGES.map(|(name, ends)| (name, both_ends(ends)));
    let jobs = MPI_JOBS.map(|(name, _, job)| (name, job.to_owned()));
    let mut cases = Vec::new();
    for (name, commands) in exchanges.into_iter().chain(jobs) {
        let case = on_the_direct_device(name, commands, "true");
        if name.starts_with("ucx_perftest") || name == "open_mpi::rc" {
            cases.push(case.clone());
        }
        cases.push(case.in_guest().middleware());
    }
    let confined = format!(
        "confined '{}rping_works; open_mpi_over_ucx rc'",
        both_ends(&["ucx rc ucp_put_lat"])
    );
    cases.push(on_the_direct_device("confined", confined, "true"));
    let both_mpis =
        "same $(</proc/sys/kernel/yama/ptrace_scope) 1; open_mpi_over_ucx rc; mpich_over_ucx rc";
    let restrict = "echo 1 >/proc/sys/kernel/yama/ptrace_scope";
    let yama = on_the_direct_device("under_yama", both_mpis.into(), restrict);
    cases.push(yama.in_guest().middleware().spoils_guest());
    cases
}

/// In a guest, root runs `prepare` first.
fn on_the_direct_device(name: &str, commands: String, prepare: &'static str) -> Case {
    let body = move |direct: &mut Direct| {
        if let Direct::Guest(guest) = direct {
            provide_ucx(guest)?;
            guest.run(prepare)?;
        }
        direct.run(&script(&commands)).map(drop)
    };
    Case::direct(format!("middleware::{name}"), body).deadline(600)
}

fn script(commands: &str) -> String {
    let tests = "${ROOT-}/repo/tests";
    format!(". {tests}/setup/common.sh; . {tests}/guest/middleware/jobs.sh\n{commands}")
}

fn both_ends(ends: &[&str]) -> String {
    let both = |end| format!("serve_and_connect \"apart server {end}\" \"{end} $PEER\"\n");
    ends.iter().map(both).collect()
}

fn on_one_guest(name: &str, commands: String) -> Case {
    let body = move |guest: &mut Guest| {
        provide_ucx(guest)?;
        guest.run(&script(&commands)).map(drop)
    };
    let case = Case::new(format!("middleware::{name}"), body);
    case.middleware().deadline(600)
}

fn between_two(
    name: &str,
    body: impl Fn(&mut Guest, &mut Guest) -> Result<()> + Send + Sync + 'static,
) -> Case {
    let body = move |first: &mut Guest, second: &mut Guest| {
        provide_ucx(first)?;
        provide_ucx(second)?;
        body(first, second)
    };
    let case = Case::pair(format!("middleware::two_hosts::{name}"), body);
    case.middleware().deadline(600)
}

/// sid's UCX is built without its verbs transports, so conda-forge's goes ahead of it.
fn provide_ucx(guest: &mut Guest) -> Result<()> {
    if guest.machine().release == Release::Sid {
        let folder = host::conda_package("ucx", "1.22.0", &["--no-deps"])?;
        guest.run(&format!(
            "[[ -d /usr/local/lib/ucx ]] || {{ cp -a /cache/{}/{{bin,lib}} /usr/local; ldconfig; }}",
            folder.display()
        ))?;
    }
    Ok(())
}

fn launch_across(first: &mut Guest, second: &mut Guest, mpi: &str, job: &str) -> Result<()> {
    first.run("[[ -e /share/key ]] || ssh-keygen -q -t ed25519 -N '' -f /share/key")?;
    for file in ["key", "key.pub"] {
        fs::copy(first.share().join(file), second.share().join(file))?;
    }
    second.run(&script(&format!("meet second; build_job {mpi}")))?;
    first.set_env("HOSTS", "first,second");
    first.run(&script(&format!("meet first; {job}"))).map(drop)
}
