//! The cases of `tests/programs/verbs`, which lists them itself, with what each needs.

use ferroce_tests::{Case, Direct, Guest, Provider, Release, Result, ensure, host};
use std::process::Command;
use std::time::Duration;

pub fn cases() -> Vec<Case> {
    match listing() {
        Ok(listing) => listing.lines().flat_map(cases_of).collect(),
        Err(error) => panic!("cannot list the verbs cases: {error:#}"),
    }
}

fn listing() -> Result<String> {
    host::build()?;
    host::stdout_of(Command::new(host::target().join("guest/verbs")).arg("--list"))
}

/// The oldest Linux, as `major * 100 + minor`, and rdma-core that a release can have.
fn versions(release: Release) -> [u32; 2] {
    match release {
        Release::Linux5_10 => [510, 44],
        Release::Debian12 => [601, 44],
        Release::Debian13 => [612, 56],
        Release::Sid => [702, 65],
    }
}

/// `line` is a name, the Linux and the rdma-core that it needs, and its marks.
fn cases_of(line: &str) -> Vec<Case> {
    let words: Vec<_> = line.split(' ').collect();
    let name = words[0].to_owned();
    let needs = [words[1], words[2]].map(|word| word.parse::<u32>().expect("a version"));
    let marked = |mark| words[3..].contains(&mark);
    if let Some(topic) = name.strip_prefix("direct::") {
        return on_direct_device(topic, needs[1], marked);
    }
    let siw = name.starts_with("siw::");
    let fits = |release: &Release| {
        let [linux, library] = versions(*release);
        linux >= needs[0] && library >= needs[1]
    };
    let releases: Vec<_> = Release::ALL.into_iter().filter(fits).collect();
    let on_its_device = |case: Case| if siw { case.siw() } else { case };

    let (title, command) = (format!("verbs::{name}"), format!("verbs {name}"));
    let stock_command = format!("verbs --stock {name}");
    let mut case = if marked("like-stock") {
        let stock_command = stock_command.clone();
        Case::new(title, move |guest| compare(guest, &command, &stock_command))
    } else {
        Case::script(title, command)
    };
    case = on_its_device(case.on(&releases)).deadline(600);
    if marked("slow") {
        return vec![case.slow().deadline(3600)];
    }
    if !marked("stock-fails") || !releases.contains(&Release::Debian12) {
        return vec![case];
    }
    // A case that stands for a fault of stock's must be able to see that fault.
    let script = format!(
        "{stock_command} >report && fail 'stock passed'
         grep -E '^iwarp.c|serves the device|there is no' report && fail 'it never got that far'
         grep ^FAILED report"
    );
    let control = on_its_device(Case::script(format!("stock_fails::{name}"), script));
    vec![case, control.stock().on(&[Release::Debian12]).slow()]
}

/// The host has the oldest rdma-core, so a case that needs a later one runs in a guest.
fn on_direct_device(topic: &str, library: u32, marked: impl Fn(&'static str) -> bool) -> Vec<Case> {
    let command = format!("verbs direct::{topic}");
    let mut case = Case::direct_script(format!("verbs::{topic}"), &command);
    if library > versions(Release::Debian12)[1] {
        case = case.in_guest().on(&[Release::Sid]);
    }
    let mut cases = vec![case];
    if marked("like-stock") && topic.starts_with("random::") {
        let kernel_command = format!("verbs rxe::{topic}");
        let like_kernel = move |guest: &mut Guest| {
            let direct = Direct::Host(Duration::from_secs(600)).run(&command)?.stdout;
            same_lines(&direct, &transcript(guest, &kernel_command)?)
        };
        cases.push(
            Case::new(format!("direct::like_kernel::{topic}"), like_kernel).on(&[Release::Sid]),
        );
    }
    let paced = |case: Case| {
        if marked("slow") {
            case.slow().deadline(3600)
        } else {
            case.deadline(600)
        }
    };
    cases.into_iter().map(paced).collect()
}

fn compare(guest: &mut Guest, command: &str, stock_command: &str) -> Result<()> {
    let ours = transcript(guest, command)?;
    guest.serve(Provider::Stock);
    same_lines(&ours, &transcript(guest, stock_command)?)
}

/// Gathered in the guest first: each small write to the host's folder takes milliseconds.
fn transcript(guest: &mut Guest, command: &str) -> Result<String> {
    let gathered = format!("trap 'cat transcript' EXIT; {command} >transcript");
    Ok(guest.run(&gathered)?.stdout)
}

fn same_lines(tested: &str, reference: &str) -> Result<()> {
    ensure!(!reference.is_empty(), "the case printed nothing to compare");
    let difference = tested.lines().zip(reference.lines()).find(|(a, b)| a != b);
    ensure!(
        tested == reference,
        "as tested, then the reference: {difference:#?}"
    );
    Ok(())
}
