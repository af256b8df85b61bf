//! One binary on conda-forge's builds of rdma-core, which cover the layouts that Debian skips.

use ferroce_tests::{Case, Context, Guest, Output, Release, Result, ensure, host};
use std::{fs, path::PathBuf, process::Command};

const SUPPORTED: [&str; 11] = [
    "53.0", "54.0", "55.0", "56.0", "57.0", "59.0", "60.0", "61.0", "63.1", "64.0", "65.0",
];
const TOO_OLD: &str = "28.9";
const CONFIRMED: &str = "registered with libibverbs";

/// Reaches the ops table, extended QPs and CQs, SRQs, address handles and events.
const TRAFFIC: &str = r#"
for options in 'rc' 'rc -N -t' 'rc -e' 'ud' 'srq'; do
    read -r kind flags <<<"$options"
    program="ibv_${kind}_pingpong -d $DEV -g $GID -n 50 $flags"
    serve_and_connect "$program" "$program $PEER"
done
serve_and_connect 'rping -s -C 10 -V' 'rping -c -a $PEER -C 10 -V -v | grep rdma-ping-9:'
"#;

pub fn cases() -> Vec<Case> {
    let name = |version| format!("layouts::rdma_core_{version}");
    let mut cases = vec![Case::host(name(TOO_OLD), || {
        constructor_says(TOO_OLD, "standing aside")
    })];
    for version in SUPPORTED {
        cases.push(Case::host(name(version), move || {
            constructor_says(version, CONFIRMED)
        }));
        let case = Case::new(name(version), move |guest| carries_traffic(guest, version));
        cases.push(case.on(&[Release::Debian12]).deadline(600));
    }
    cases.into_iter().map(Case::slow).collect()
}

/// Fetches a build, and gives its libibverbs' real file, relative to the cache.
fn libibverbs(version: &str) -> Result<PathBuf> {
    let folder = host::conda_package("rdma-core", version, &[])?.join("lib");
    let link = host::cache().join(&folder).join("libibverbs.so.1");
    Ok(folder.join(fs::read_link(link)?))
}

/// Needs no device: the library decides as it is loaded.
fn constructor_says(version: &str, verdict: &str) -> Result<()> {
    let library = host::cache().join(libibverbs(version)?);
    let ferroce = host::target().join("release/libferroce.so");
    let preload = std::env::join_paths([ferroce, library])?;
    let output = Command::new("true")
        .env("LD_PRELOAD", preload)
        .env("FERROCE_LOG", "info")
        .output()?;
    let output = Output::from(output).success()?;
    ensure!(output.stderr.contains(verdict), "{output}");
    Ok(())
}

fn carries_traffic(guest: &mut Guest, version: &str) -> Result<()> {
    let library = PathBuf::from("/cache").join(libibverbs(version)?);
    let folder = library.parent().context("no folder")?.display();
    guest.set_env("LD_LIBRARY_PATH", &folder.to_string());
    guest.run(&format!(
        "ldd /usr/bin/rping | grep -F {folder}/libibverbs.so.1"
    ))?;
    guest.set_env("FERROCE_LOG", "info");
    let output = guest.run(TRAFFIC)?;
    ensure!(output.stderr.contains("is served by ferroce"), "{output}");
    Ok(())
}
