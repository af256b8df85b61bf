//! What the command handed over, read before the program can change its environment.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hasher};
use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use ferroce_wire::launch;

use crate::stack_path::Path;

pub struct Settings {
    /// Where the command laid out this library and its companions.
    pub folder: &'static [u8],
    /// Stands for the token of a private device.
    pub job: u64,
    /// The device's whole environment: one `NAME=VALUE`.
    pub device_variable: Option<Path>,
    pub any_tracer: bool,
    log: bool,
}

pub fn get() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings {
        folder: own_folder().unwrap_or_default(),
        job: variable(launch::TOKEN_VARIABLE, |token| {
            let mut hash = DefaultHasher::new();
            hash.write(token);
            hash.finish()
        })
        .unwrap_or(0),
        device_variable: variable(launch::LOG_VARIABLE, |file| {
            Path::join(&[launch::LOG_VARIABLE.to_bytes(), b"=", file]).ok()
        })
        .flatten(),
        any_tracer: variable(c"FERROCE_DIRECT_PTRACE", |value| value.trim_ascii() == b"1")
            == Some(true),
        log: variable(c"FERROCE_LOG", |level| {
            !matches!(level.trim_ascii(), b"" | b"0")
                && !level.trim_ascii().eq_ignore_ascii_case(b"off")
        }) == Some(true),
    })
}

/// An empty variable counts as none.
fn variable<T>(name: &CStr, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    // SAFETY: `getenv` returns null or a C string, which is read at once.
    let value = unsafe { CStr::from_ptr(libc::getenv(name.as_ptr()).as_ref()?) };
    (!value.is_empty()).then(|| read(value.to_bytes()))
}

fn own_folder() -> Option<&'static [u8]> {
    // SAFETY: zeros are a valid `Dl_info`. The loader keeps a file's name while it is loaded.
    let file = unsafe {
        let mut found = std::mem::zeroed::<libc::Dl_info>();
        libc::dladdr(own_folder as *const _, &raw mut found);
        CStr::from_ptr(found.dli_fname.as_ref()?).to_bytes()
    };
    file.get(..file.iter().rposition(|byte| *byte == b'/')?)
}

/// One line of the error log, if `FERROCE_LOG` asks for it.
pub fn log(message: &str) {
    if get().log {
        let line = ["ferroce: ", message, "\n"].map(|part| IoSlice::new(part.as_bytes()));
        // SAFETY: at worst the program has closed it, and the write fails.
        let stderr = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
        let _ = rustix::io::writev(stderr, &line);
    }
}
