//! The runner itself: a verdict must be able to go wrong, and each kind of guest must work.

use ferroce_tests::{Case, Guest, Release, Result, ensure};
use std::time::Duration;

pub fn cases() -> Vec<Case> {
    let cases = [
        Case::new("runner::failure_is_seen", failure_is_seen),
        Case::new("runner::hang_is_seen", hang_is_seen).slow(),
        Case::new("runner::panic_is_seen", panic_is_seen).slow(),
        Case::pair("runner::link", |first, _| {
            first.run("ping -c 1 -w 60 $PEER").map(drop)
        })
        .slow(),
    ];
    let mut cases = Vec::from(cases.map(|case| case.stock().on(&[Release::Debian12])));
    cases.push(Case::new("runner::reboot", reboot).systemd().deadline(400));
    cases
}

fn failure_is_seen(guest: &mut Guest) -> Result<()> {
    for script in [
        "false; true",
        "false | true",
        "kill -SEGV $$",
        "serve_and_connect false true",
    ] {
        ensure!(guest.run(script).is_err(), "`{script}` passed");
    }
    Ok(())
}

fn hang_is_seen(guest: &mut Guest) -> Result<()> {
    guest.allow(Duration::from_secs(1));
    fails_with(guest, "sleep infinity", "the deadline passed")
}

fn panic_is_seen(guest: &mut Guest) -> Result<()> {
    fails_with(guest, "echo c >/proc/sysrq-trigger", "Kernel panic")
}

fn fails_with(guest: &mut Guest, script: &str, cause: &str) -> Result<()> {
    let error = guest.run(script).err().map(|error| error.to_string());
    ensure!(
        error.as_ref().is_some_and(|text| text.contains(cause)),
        "{error:?}"
    );
    Ok(())
}

fn reboot(guest: &mut Guest) -> Result<()> {
    guest.run("grep -x 0 /proc/sys/kernel/panic")?;
    guest.run("cat /proc/sys/kernel/random/boot_id >/root/first-boot")?;
    guest.reboot()?;
    guest.run(
        "[[ $(</root/first-boot) != $(</proc/sys/kernel/random/boot_id) && -s /root/first-boot ]]",
    )?;
    Ok(())
}
