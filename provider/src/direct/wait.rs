//! Waiting for another process, which may never do its part: every wait here ends.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

/// For something that takes a running peer microseconds, before asking why it has not happened.
pub const MOMENT: Duration = Duration::from_micros(100);
/// For something that a peer does unasked, unless it is stopped.
pub const WHILE: Duration = Duration::from_millis(200);
/// For something whose lateness has to be reported as a failure.
pub const LONG: Duration = Duration::from_secs(2);

const SPINS: u32 = 64;
const NAP: Duration = Duration::from_micros(200);

/// Whether `done` came to hold within `limit`.
#[inline]
pub fn until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    done() || keep_trying(limit, &mut done)
}

#[cold]
fn keep_trying(limit: Duration, done: &mut dyn FnMut() -> bool) -> bool {
    let start = Instant::now();
    for tries in 0_u32.. {
        // Read first, so that being stopped for longer than the limit is not taken for a failure.
        let waited = start.elapsed();
        if done() {
            return true;
        } else if waited > limit {
            break;
        } else if tries < SPINS {
            std::hint::spin_loop();
        } else if waited < 10 * NAP {
            std::thread::yield_now();
        } else {
            std::thread::sleep(NAP);
        }
    }
    false
}

/// Waits for `done` for as long as `thread` may be inside a copy. One that is stopped, asleep or
/// gone is not: a copy neither stops nor sleeps interruptibly half way.
pub fn while_running(thread: u32, mut done: impl FnMut() -> bool) {
    // Far longer than the longest copy. It is for an id that is garbage, and names a busy thread.
    for _ in 0..10_000 {
        if !is_running(thread) || until(Duration::from_millis(1), &mut done) {
            return;
        }
    }
}

fn is_running(thread: u32) -> bool {
    let (mut path, mut text) = ([0; 32], [0; 128]);
    let mut cursor = std::io::Cursor::new(&mut path[..]);
    let length = write!(cursor, "/proc/{thread}/stat").map_or(0, |()| cursor.position() as usize);
    let path = str::from_utf8(&path[..length]).unwrap_or_default();
    match std::fs::File::open(path).and_then(|mut file| file.read(&mut text)) {
        // The state follows the name, which is in brackets and may hold any character.
        Ok(_) => matches!(
            text.rsplit(|&byte| byte == b')').next(),
            Some([b' ', b'R' | b'D', ..])
        ),
        Err(error) => {
            error.kind() != ErrorKind::NotFound && error.raw_os_error() != Some(libc::ESRCH)
        }
    }
}
