//! Which provider serves a device, and what keeps ferroce from doing so.

use super::Finding;
use crate::{
    enable::{self, STOCK_PROVIDERS},
    library::Library,
    probe::{self, Failure, Opened},
    system::{
        device::Device,
        distribution::{Package, how_to_install},
    },
    verbs,
};

const CHECK: &str = "provider";

pub fn missing_libibverbs() -> Option<Finding> {
    let error = verbs::require_library().err()?;
    let fix = how_to_install(&[Package::new("libibverbs1", "libibverbs")]);
    Some(Finding::problem(CHECK, error.to_string(), fix))
}

/// Also returns what opening the device showed.
pub fn examine(device: &Device) -> (Finding, Option<Opened>) {
    if let Some(finding) = missing_libibverbs() {
        return (finding, None);
    }
    let probe = probe::open(&device.name);
    let served = |opened: &Opened| {
        format!(
            "{} serves it ({})",
            opened.provider(),
            opened.provider_file.display()
        )
    };
    let finding = match &probe.opened {
        Ok(opened) if opened.is_ferroce() => Finding::ok(CHECK, served(opened)),
        Ok(opened) => {
            let (cause, fix) = why_not_ferroce(device, &probe);
            if enable::configured("ferroce") {
                let message = format!("{}, although ferroce is enabled: {cause}", served(opened));
                Finding::problem(CHECK, message, fix)
            } else {
                Finding::warning(CHECK, format!("{}: {cause}", served(opened)), fix)
            }
        }
        Err(Failure::Broken(cause)) => {
            let message = [vec![cause.clone()], probe.messages].concat().join("; ");
            Finding::problem(
                CHECK,
                message,
                "see whether stock opens it: sudo ferroce disable",
            )
        }
        Err(unclaimed) => {
            let (mut cause, fix) = why_not_ferroce(device, &probe);
            if !enable::configured(&device.driver.to_string()) {
                cause += &format!("; no file in libibverbs.d names stock lib{}", device.driver);
            }
            Finding::problem(CHECK, format!("{unclaimed}; {cause}"), fix)
        }
    };
    (finding, probe.opened.ok())
}

/// The cause and the fix.
fn why_not_ferroce(device: &Device, probe: &probe::Probe) -> (String, String) {
    let enable = match Library::find() {
        Ok(_) => "sudo ferroce enable",
        Err(_) => {
            "libferroce.so is missing: install the ferroce package again, or run `sudo make install` in its checkout"
        }
    };
    let Some(driver) = &probe.ferroce_driver else {
        let cause = if enable::configured("ferroce") {
            "libibverbs does not load ferroce"
        } else {
            "no file in libibverbs.d names ferroce"
        };
        let causes = [vec![cause.to_owned()], probe.messages.clone()].concat();
        return (causes.join("; "), enable.into());
    };
    // It is loaded and does not serve: either another provider came first, or it declines.
    let first = probe::open_with_first(&device.name, driver);
    if first.opened.is_ok_and(|opened| opened.is_ferroce()) {
        return (
            "libibverbs loads stock before ferroce".into(),
            enable.into(),
        );
    }
    let stock = how_to_install(&[STOCK_PROVIDERS]);
    (
        first.messages.join("; "),
        format!("install a newer ferroce, or use stock: {stock}"),
    )
}
