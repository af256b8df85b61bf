//! The guest tests. Each module lists its cases; see docs/testing.md.

use ferroce_tests::{Case, Guests, races};
use libtest_mimic::{Arguments, Trial};
use std::cell::RefCell;
use std::process::ExitCode;

mod addresses;
mod check;
mod direct_command;
mod direct_device;
mod how_to;
mod layouts;
mod middleware;
mod programs;
mod rdma_core_suite;
mod runner;
mod sandbox;
mod setup;
mod two_hosts;
mod verbs;

thread_local! {
    /// Cases hand their guests on, and a guest lives only as long as the thread that booted it.
    static GUESTS: RefCell<Guests> = RefCell::default();
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(runner::cases());
    cases.extend(sandbox::cases());
    cases.extend(setup::cases());
    cases.extend(two_hosts::cases());
    cases.extend(programs::cases());
    cases.extend(addresses::cases());
    cases.extend(check::cases());
    cases.extend(direct_command::cases());
    cases.extend(how_to::cases());
    cases.extend(direct_device::cases());
    cases.extend(layouts::cases());
    cases.extend(middleware::cases());
    cases.extend(rdma_core_suite::cases());
    cases.extend(verbs::cases());
    cases
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Guests often wait, so two are quicker than one even on two cores.
    arguments.test_threads.get_or_insert(2);
    let named = arguments.filter.is_some();
    let everything = arguments.include_ignored || arguments.ignored || named;

    let mut runs = Case::plan(&cases());
    runs.retain(|run| run.quick || everything);
    let trials = runs.into_iter().map(|run| {
        let ignored = !run.quick && arguments.ignored;
        let trial = Trial::test(run.name.clone(), move || {
            // The summary repeats a failure, but that can be an hour away.
            GUESTS
                .with_borrow_mut(|guests| run.execute(guests))
                .inspect_err(|error| eprintln!("{} failed: {error:#}", run.name))
                .map_err(|error| format!("{error:#}").into())
        });
        trial.with_ignored_flag(ignored)
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    if !arguments.list && conclusion.num_passed + conclusion.num_failed == 0 {
        eprintln!("no guest test ran; --list shows their names");
        return ExitCode::FAILURE;
    }
    if !arguments.list {
        races::print_retries();
    }
    conclusion.exit_code()
}
