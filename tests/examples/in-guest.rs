//! Runs a bash script in a guest and shows its output as it comes.

use clap::Parser;
use ferroce_tests::{Device, Guest, Image, Machine, Provider, Release, Result, Setup, host};
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{io, process::ExitCode, thread};

/// Runs a bash script in a test guest. FERROCE_* variables are passed on.
#[derive(Parser)]
struct Options {
    /// debian12, debian13, sid or linux5.10
    #[arg(value_parser = Release::parse)]
    release: Release,
    /// The script, as one argument
    script: String,
    /// Use the stock provider, not ferroce
    #[arg(long)]
    stock: bool,
    /// Make siw0, not rxe0
    #[arg(long)]
    siw: bool,
    /// Make no device, and leave stock installed
    #[arg(long)]
    bare: bool,
    /// As --bare, under systemd (debian13)
    #[arg(long)]
    systemd: bool,
    /// Have UCX, libfabric, both MPIs and a compiler
    #[arg(long)]
    middleware: bool,
    /// Boot a second guest on the same link, and run this there meanwhile
    #[arg(long, value_name = "SCRIPT")]
    peer: Option<String>,
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    timeout: u64,
}

impl Options {
    fn machine(&self) -> Machine {
        let setup = match (self.systemd, self.bare) {
            (true, _) => Setup::Systemd,
            (_, true) => Setup::Bare,
            _ => Setup::Ready,
        };
        let device = if self.siw { Device::Siw } else { Device::Rxe };
        let image = match self.middleware {
            true => Image::Middleware,
            false => Image::Standard,
        };
        Machine {
            release: self.release,
            image,
            device,
            setup,
        }
    }
}

fn main() -> ExitCode {
    host::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<ExitCode> {
    let mut guests = match options.peer {
        Some(_) => Guest::boot_pair(options.machine())?.into(),
        None => vec![Guest::boot(options.machine())?],
    };
    for guest in &mut guests {
        // Selecting ferroce afterwards skips the proof that it works, which may be the question.
        guest.reset(Provider::Stock)?;
        if !options.stock && guest.machine().setup == Setup::Ready {
            guest.serve(Provider::Ferroce);
        }
        guest.allow(Duration::from_secs(options.timeout));
    }

    let (mut jobs, mut files) = (Vec::new(), Vec::new());
    let scripts = [Some(&options.script), options.peer.as_ref()];
    for (guest, script) in guests.iter_mut().zip(scripts.into_iter().flatten()) {
        let job = guest.spawn(script)?;
        let [stdout, stderr] = guest.output_files(job);
        files.push((File::open(stdout)?, File::open(stderr)?));
        jobs.push(job);
    }

    let ended = AtomicBool::new(false);
    let status = thread::scope(|scope| {
        scope.spawn(|| follow(&mut files, &ended));
        let status = guests
            .iter_mut()
            .zip(jobs)
            .try_fold(0, |worst, (guest, job)| {
                guest.wait(job).map(|output| output.status.max(worst))
            });
        ended.store(true, SeqCst);
        status
    })?;
    Ok(ExitCode::from(u8::try_from(status)?))
}

fn follow(files: &mut [(File, File)], ended: &AtomicBool) -> io::Result<()> {
    loop {
        let last_round = ended.load(SeqCst);
        for (stdout, stderr) in &mut *files {
            io::copy(stdout, &mut io::stdout())?;
            io::copy(stderr, &mut io::stderr())?;
        }
        if last_round {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(100));
    }
}
