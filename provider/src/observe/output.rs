//! This process's ring, which is made at its first event.

use std::time::Duration;

use ferroce_events::ring::Writer;
use ferroce_events::{Event, Stamp};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::SETTINGS;
use crate::error::Errno;
use crate::{kernel, log};

const PAUSE: Duration = Duration::from_micros(200);
/// A reader in another PID namespace looks dead, so it is given this many pauses to read.
const PATIENCE: u32 = 20_000;

#[derive(Default)]
pub enum Output {
    #[default]
    Unopened,
    Open(Writer),
    Closed,
}

impl Output {
    pub fn write(&mut self, stamp: Stamp, event: &Event) {
        if let Self::Unopened = self {
            self.open(stamp);
        }
        let mut pauses = 0;
        let wait = |reader| {
            kernel::sleep(PAUSE);
            pauses += 1;
            pauses < PATIENCE
                || reader != 0 && kill(Pid::from_raw(reader as i32), None) != Err(Errno::ESRCH)
        };
        if let Self::Open(writer) = self
            && !writer.write(stamp, event, wait)
        {
            *self = Self::Closed;
        }
    }

    #[cold]
    fn open(&mut self, stamp: Stamp) {
        *self = Self::Closed;
        let Some(folder) = SETTINGS.get().and_then(|it| it.folder.as_ref()) else {
            return;
        };
        let pid = std::process::id();
        match Writer::create(folder, &format!("{pid}-{}", super::now())) {
            Ok(writer) => *self = Self::Open(writer),
            Err(error) => log::write(format_args!(
                "process {pid} is neither checked nor traced: cannot write in {}: {error}",
                folder.display()
            )),
        }
        let program = std::env::current_exe().unwrap_or_default();
        let name = program.file_name().unwrap_or_default();
        let name = name.to_string_lossy().into();
        self.write(stamp, &Event::Started { pid, name });
    }
}
