//! The printing macros of this crate. Those of `std` panic when the disk is full.
//!
//! These let the command finish its work, so that no change to the machine is left half made.
//! `finish` then reports the failure.

use anyhow::{Context, Result};
use std::{
    fmt::Arguments,
    io::{self, Write},
    sync::Mutex,
};

static FIRST_ERROR: Mutex<Option<io::Error>> = Mutex::new(None);

macro_rules! print {
    ($($text:tt)+) => { $crate::output::to_stdout(format_args!($($text)+)) };
}

macro_rules! println {
    ($($text:tt)+) => { print!("{}\n", format_args!($($text)+)) };
}

macro_rules! eprint {
    ($($text:tt)+) => { $crate::output::to_stderr(format_args!($($text)+)) };
}

macro_rules! eprintln {
    ($($text:tt)+) => { eprint!("{}\n", format_args!($($text)+)) };
}

pub fn to_stdout(text: Arguments<'_>) {
    if let Err(error) = io::stdout().write_fmt(text)
        && let Ok(mut first) = FIRST_ERROR.lock()
    {
        first.get_or_insert(error);
    }
}

/// A failure here has nowhere to be reported.
pub fn to_stderr(text: Arguments<'_>) {
    let _ = io::stderr().write_all(text.to_string().as_bytes());
}

/// Fails if any output was lost.
pub fn finish() -> Result<()> {
    let first = FIRST_ERROR.lock().ok().and_then(|mut first| first.take());
    let outcome = first.map_or_else(|| io::stdout().flush(), Err);
    outcome.context("cannot write the output")
}
