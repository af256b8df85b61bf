//! rdma-core's own test suite, on stock, on ferroce and on the direct device in the same boot.

use ferroce_tests::{Case, Device, Direct, Guest, Output, Provider, Release, Result, ensure};
use std::collections::BTreeSet;

/// Newer suites start each test with iproute2's `rdma`, which asks the kernel and fails if that
/// has no RDMA. With no links from it, they read `/sys`.
const ON_THE_DIRECT_DEVICE: &str = r#"
printf '%s\n' '#!/bin/sh' 'echo []' >rdma
chmod +x rdma
PATH=$PWD:$PATH python3 "$ROOT/repo/tests/guest/rdma_core_suite.py"
"#;

/// Parts of the names of the tests that need the kernel itself. This one skips itself without `CAP_NET_RAW`.
const KERNEL_ONLY: [&str; 1] = ["test_create_ud_qp_with_privileged_qkey"];

pub fn cases() -> Vec<Case> {
    let releases = [Release::Debian12, Release::Sid, Release::Debian13];
    let cases = [
        Case::new("rdma_core_suite", |guest| compare(guest, 5))
            .on(&releases)
            .quick_on(&[Release::Debian12]),
        Case::new("rdma_core_suite", |guest| compare(guest, 0)).on(&[Release::Linux5_10]),
        Case::new("siw::rdma_core_suite", |guest| compare(guest, 1))
            .siw()
            .slow(),
    ];
    cases.map(|case| case.deadline(1500).spoils_guest()).into()
}

fn compare(guest: &mut Guest, least_gain: usize) -> Result<()> {
    let (ours, complaints) = passes(guest)?;
    guest.serve(Provider::Stock);
    let (stock, _) = passes(guest)?;
    print!("(stock passes {}, ferroce {}) ", stock.len(), ours.len());

    ensure!(stock.len() >= 20, "the suite hardly ran on stock");
    let mut lost: Vec<_> = stock.difference(&ours).collect();
    if guest.machine().release == Release::Linux5_10 {
        // This kernel does not check a QP's type, so stock makes raw packet QPs that can carry
        // nothing. ferroce refuses them, as later kernels do.
        lost.retain(|name| !name.contains("_raw_qp"));
    }
    ensure!(
        lost.is_empty(),
        "these pass on stock only: {lost:#?}\n{complaints}"
    );
    let gained: Vec<_> = ours.difference(&stock).collect();
    ensure!(
        gained.len() >= least_gain,
        "ferroce gains only {gained:#?}\n{complaints}"
    );
    if guest.machine().device == Device::Rxe {
        compare_direct(guest, &ours)?;
    }
    Ok(())
}

fn compare_direct(guest: &mut Guest, on_kernel: &BTreeSet<String>) -> Result<()> {
    let (direct, complaints) = verdicts(Direct::Guest(guest).run(ON_THE_DIRECT_DEVICE)?);
    print!("(the direct device {}) ", direct.len());
    let mut lost: Vec<_> = on_kernel.difference(&direct).collect();
    lost.retain(|name| !KERNEL_ONLY.iter().any(|part| name.contains(part)));
    ensure!(
        lost.is_empty(),
        "these pass on the kernel's device only: {lost:#?}\n{complaints}"
    );
    Ok(())
}

fn passes(guest: &mut Guest) -> Result<(BTreeSet<String>, String)> {
    (guest.run("python3 /repo/tests/guest/rdma_core_suite.py")).map(verdicts)
}

/// The names of the tests that pass, and what the others said.
fn verdicts(output: Output) -> (BTreeSet<String>, String) {
    let names = output
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("pass "));
    (names.map(String::from).collect(), output.stderr)
}
