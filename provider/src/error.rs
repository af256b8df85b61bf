//! A verb's failure: its errno, and its cause in words when the log is on.

use std::collections::TryReserveError;
use std::fmt::Display;

pub use nix::errno::Errno;

use crate::log::{self, Level};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    pub errno: Errno,
    /// A thin pointer, so that hot paths return an error in two registers.
    cause: Option<Box<Cause>>,
}

#[derive(Debug)]
struct Cause(String);

impl Cause {
    #[cold]
    #[inline(never)]
    fn if_logged(describe: impl FnOnce() -> String) -> Option<Box<Self>> {
        log::enabled(Level::Error).then(|| Box::new(Self(describe())))
    }
}

/// An [`Error`] from an errno's name and a format string, which is not used unless it is logged.
macro_rules! error {
    ($errno:ident, $($cause:tt)+) => {
        $crate::error::Error::new($crate::error::Errno::$errno, move || format!($($cause)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(error!($($error)+));
        }
    };
}

impl Error {
    /// The errno stays in the caller, where the compiler can see that this is no `Ok`.
    #[inline]
    pub fn new(errno: Errno, cause: impl FnOnce() -> String) -> Self {
        Self {
            errno,
            cause: Cause::if_logged(cause),
        }
    }

    /// Gives a cause to an error that has none. `diagnose` runs only when the log is on, so it
    /// may ask the kernel.
    pub fn explain(mut self, diagnose: impl FnOnce(Errno) -> Option<String>) -> Self {
        if self.cause.is_none() && log::enabled(Level::Error) {
            self.cause = diagnose(self.errno).map(|cause| Box::new(Cause(cause)));
        }
        self
    }

    pub fn cause(&self) -> &str {
        match (&self.cause, self.errno) {
            (Some(cause), _) => &cause.0,
            (None, Errno::EIO) => "the device was removed; close it and open another",
            (None, Errno::EOPNOTSUPP) => "this kernel's driver does not offer it",
            (None, errno) => errno.desc(),
        }
    }

    /// Logs the failure of `verb` on `subject`, sets `errno`, and returns it.
    #[cold]
    #[inline(never)]
    pub fn report(self, verb: &str, subject: &dyn Display) -> i32 {
        log!(
            Error,
            "{verb}: {subject}: {} ({:?})",
            self.cause(),
            self.errno
        );
        self.errno.set();
        self.errno as i32
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self { errno, cause: None }
    }
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Errno::ENOMEM.into()
    }
}

impl From<triomphe::AllocError> for Error {
    fn from(_: triomphe::AllocError) -> Self {
        Errno::ENOMEM.into()
    }
}
