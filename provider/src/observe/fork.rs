//! A child of `fork` is a new process to the reader, and must find the recorder unlocked.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;

use super::{RECORDER, RECORDING, Recorder, THREAD, stack};
use crate::ring::locked;

type Held = ManuallyDrop<MutexGuard<'static, Recorder>>;

thread_local! {
    static HELD: Cell<Option<Held>> = const { Cell::new(None) };
}

pub fn has_raised_rights() -> bool {
    // SAFETY: takes no pointer.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

pub fn prepare() {
    // SAFETY: the handlers stay loaded, since libibverbs never unloads a provider.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

extern "C" fn before() {
    // A signal handler may fork while this thread has the lock.
    if !RECORDING.replace(true) {
        HELD.set(Some(ManuallyDrop::new(locked(&RECORDER))));
    }
}

fn after(change: impl FnOnce(&mut Recorder)) {
    if let Some(held) = HELD.take() {
        let mut recorder = ManuallyDrop::into_inner(held);
        change(&mut recorder);
        drop(recorder);
        RECORDING.set(false);
    }
}

extern "C" fn in_parent() {
    after(|_| {});
}

extern "C" fn in_child() {
    after(|recorder| {
        // The objects stay, for the log to name.
        *recorder = Recorder {
            objects: std::mem::take(&mut recorder.objects),
            qps: std::mem::take(&mut recorder.qps),
            ..Default::default()
        };
        THREAD.set(0);
        stack::forget();
    });
}
