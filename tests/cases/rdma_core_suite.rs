//! rdma-core's own test suite, on stock and on ferroce in the same boot.

use ferroce_tests::{Case, Guest, Provider, Release, Result, ensure};
use std::collections::BTreeSet;

pub fn cases() -> Vec<Case> {
    let releases = [Release::Debian12, Release::Sid, Release::Debian13];
    let cases = [
        Case::new("rdma_core_suite", |guest| compare(guest, 5)).on(&releases),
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
    Ok(())
}

/// The names of the tests that pass, and what the others said.
fn passes(guest: &mut Guest) -> Result<(BTreeSet<String>, String)> {
    let output = guest.run("python3 /repo/tests/guest/rdma_core_suite.py")?;
    let names = output
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("pass "));
    Ok((names.map(String::from).collect(), output.stderr))
}
