//! `FERROCE_LOG`: one line on stderr for each event, and nothing unless asked.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub enum Level {
    Off,
    Error,
    Info,
    Trace,
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Off as u8);

macro_rules! log {
    ($level:ident, $($line:tt)+) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            $crate::log::write(format_args!($($line)+));
        }
    };
}

macro_rules! info {
    ($($line:tt)+) => { log!(Info, $($line)+) };
}

pub fn configure() {
    let Some(setting) = std::env::var_os("FERROCE_LOG") else {
        return;
    };
    let level = match setting
        .to_string_lossy()
        .trim()
        .to_ascii_lowercase()
        .as_str()
    {
        "" | "off" | "0" => Level::Off,
        "error" => Level::Error,
        "info" => Level::Info,
        "trace" => Level::Trace,
        other => {
            write(format_args!(
                "FERROCE_LOG is {other:?}, not off, error, info or trace; using error"
            ));
            Level::Error
        }
    };
    LEVEL.store(level as u8, Relaxed);
}

#[inline]
pub fn enabled(level: Level) -> bool {
    LEVEL.load(Relaxed) >= level as u8
}

#[cold]
pub fn write(line: Arguments<'_>) {
    // One write, so that lines from several threads or processes do not mix.
    crate::write::write_to_stderr(format!("ferroce: {line}\n").as_bytes());
}
