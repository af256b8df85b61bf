//! The error of a call that was made through libc.

use rustix::io::Errno;

pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
