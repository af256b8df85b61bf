//! Whole set-ups between two guests, and what `ferroce doctor` says of the path between them.

use crate::setup::script;
use ferroce_tests::races::retry_after_known_races;
use ferroce_tests::{Case, Guest, Provider, Release, Result};

/// Which provider serves the server, and which the client.
const MIXES: [(Provider, Provider); 3] = [
    (Provider::Ferroce, Provider::Ferroce),
    (Provider::Ferroce, Provider::Stock),
    (Provider::Stock, Provider::Ferroce),
];

pub fn cases() -> Vec<Case> {
    let quick = [
        Case::pair("two_hosts::rping", |first, second| {
            in_every_mix(
                first,
                second,
                "rping -s -C 20 -S 20000 -V",
                "rping -c -a $PEER -C 20 -S 20000 -V",
            )
        }),
        Case::pair("two_hosts::doctor::healthy", healthy),
        Case::pair("two_hosts::doctor::wrong_gid", wrong_gid),
        Case::pair("two_hosts::doctor::mtu_mismatch", mtu_mismatch),
        Case::pair("two_hosts::doctor::blocked_port", blocked_port),
    ];
    let slow = [
        Case::pair("two_hosts::perftest", |first, second| {
            perftest(
                first,
                second,
                &["ib_send_bw", "ib_write_bw", "ib_write_bw -R", "ib_read_bw"],
            )
        }),
        // On Linux 5.10 this hangs on stock too; see docs/verbs.md.
        Case::pair("two_hosts::atomics", |first, second| {
            perftest(first, second, &["ib_atomic_lat"])
        })
        .on(&[Release::Debian12, Release::Debian13, Release::Sid]),
        Case::pair("two_hosts::multicast", multicast),
        Case::pair("two_hosts::lossy_link", lossy_link),
        Case::pair("two_hosts::doctor::narrow_network", narrow_network),
    ];
    let mut cases = Vec::from(quick.map(|case| case.quick_on(&[Release::Debian12])));
    cases.extend(slow.map(Case::slow));
    let nfs = Case::pair("two_hosts::nfs", nfs).bare().spoils_guest();
    cases.push(nfs.on(&[Release::Debian13]));
    cases.push(
        Case::pair("two_hosts::doctor::siw", siw)
            .siw()
            .on(&[Release::Debian12])
            .slow(),
    );
    cases.into_iter().map(|case| case.deadline(600)).collect()
}

fn run(guest: &mut Guest, commands: &str) -> Result<()> {
    guest.run(&script("two_hosts", commands)).map(drop)
}

/// Starts the client once the server listens. Both must succeed.
pub fn serve_and_connect(
    first: &mut Guest,
    second: &mut Guest,
    server: &str,
    client: &str,
) -> Result<()> {
    let job = first.spawn(&script("two_hosts", server))?;
    first.run("await listening")?;
    run(second, client)?;
    first.wait(job)?.success().map(drop)
}

pub fn in_every_mix(
    first: &mut Guest,
    second: &mut Guest,
    server: &str,
    client: &str,
) -> Result<()> {
    for (serving, calling) in MIXES {
        first.serve(serving);
        second.serve(calling);
        retry_after_known_races(|| {
            serve_and_connect(first, second, server, client)
                .or_else(|error| first.end_jobs().and(Err(error)))
        })?;
    }
    Ok(())
}

fn perftest(first: &mut Guest, second: &mut Guest, programs: &[&str]) -> Result<()> {
    for program in programs {
        let server = format!("{program} -F -n 50 -x $GID");
        in_every_mix(first, second, &server, &format!("{server} $PEER"))?;
    }
    Ok(())
}

fn multicast(first: &mut Guest, second: &mut Guest) -> Result<()> {
    for (receiving, sending) in MIXES {
        first.serve(receiving);
        second.serve(sending);
        let sender = second.spawn(&script("two_hosts", "send_to_group"))?;
        run(first, "receive_from_group")?;
        second.run("touch enough")?;
        second.wait(sender)?.success()?;
    }
    Ok(())
}

fn lossy_link(first: &mut Guest, second: &mut Guest) -> Result<()> {
    for guest in [&mut *first, &mut *second] {
        run(
            guest,
            "ip link set eth0 mtu 1500; drop 'udp dport 4791 @th,104,24 != 1 numgen random mod 100 0'",
        )?;
    }
    let options = "-C 40 -S 30000 -V";
    in_every_mix(
        first,
        second,
        &format!("rping -s {options}"),
        &format!("rping -c -a $PEER {options}"),
    )?;
    [first, second]
        .into_iter()
        .try_for_each(|guest| run(guest, "something_was_dropped; mend_link"))
}

/// Runs the two doctors as ordinary users. Both must give the status, and pass the checks.
fn doctors(
    first: &mut Guest,
    second: &mut Guest,
    options: &str,
    status: u8,
    checks: &str,
) -> Result<()> {
    let doctor = |role| format!("exits {status} as_user ferroce doctor {role} {options}; {checks}");
    serve_and_connect(first, second, &doctor("--listen"), &doctor("--peer $PEER"))
}

fn healthy(first: &mut Guest, second: &mut Guest) -> Result<()> {
    doctors(
        first,
        second,
        "",
        0,
        "said '4791 is open' 'reach each other' 'arrived whole'",
    )
}

fn wrong_gid(first: &mut Guest, second: &mut Guest) -> Result<()> {
    first.run("ip -6 address save dev eth0 >addresses; ip -6 address flush dev eth0")?;
    let checks = "only_problem 'wrong GID: .*on 10.0.0.1, GID index 0 is dead'; said 'fix: here, use GID index 1'";
    doctors(first, second, "--gid-index 0", 1, checks)?;
    first.run("ip -6 address restore <addresses").map(drop)
}

fn mtu_mismatch(first: &mut Guest, second: &mut Guest) -> Result<()> {
    second.run("ip link set eth0 mtu 1500")?;
    let checks = "only_problem 'MTU mismatch'; said '4096 on 10.0.0.1 .*MTU 9000' '1024 on 10.0.0.2 .*MTU 1500' \
                  'fix: on 10.0.0.1: sudo ip link set eth0 mtu 1500'";
    doctors(first, second, "", 1, checks)?;
    run(second, "mend_link")
}

fn narrow_network(first: &mut Guest, second: &mut Guest) -> Result<()> {
    run(first, "drop 'meta length > 1500'")?;
    doctors(
        first,
        second,
        "",
        1,
        "only_problem 'MTU mismatch: .* passes no more than 1024'",
    )?;
    run(first, "mend_link")
}

fn blocked_port(first: &mut Guest, second: &mut Guest) -> Result<()> {
    run(first, "drop 'udp dport 4791'")?;
    doctors(
        first,
        second,
        "",
        1,
        "only_problem 'from 10.0.0.2 reaches 10.0.0.1 .* UDP port 4791 is most likely blocked'",
    )?;
    run(first, "mend_link")
}

fn siw(first: &mut Guest, second: &mut Guest) -> Result<()> {
    doctors(first, second, "", 0, "said 'siw0: .* arrived whole'")?;
    run(first, "drop 'tcp dport 18601'")?;
    doctors(
        first,
        second,
        "",
        1,
        "only_problem 'TCP port 18601 is blocked'",
    )?;
    run(first, "mend_link")
}

fn nfs(first: &mut Guest, second: &mut Guest) -> Result<()> {
    run(first, "fresh; ferroce add eth0; export_over_rdma")?;
    run(second, "fresh; ferroce add eth0; copy_over_rdma")?;
    run(first, "cd /srv/export; sha256sum --check returned.sum")
}
