//! Loom runs the lock word and the ordering rules, from their own source, through every
//! interleaving and every stale read that the memory model allows.
#![expect(
    clippy::duplicate_mod,
    reason = "the same source, built on loom's atomics"
)]
#![allow(
    unsafe_code,
    clippy::undocumented_unsafe_blocks,
    reason = "loom checks each access"
)]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use self::order::{Ours, Ownership, Theirs, after_publishing};
use self::owner::Owner;
use self::sync::{AtomicU32, AtomicU64, fence};

#[path = "order.rs"]
mod order;
#[expect(dead_code, reason = "a lock that is not shared has nothing to model")]
#[path = "owner.rs"]
mod owner;

mod sync {
    pub use loom::hint::spin_loop;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
    pub use loom::thread::yield_now;
}

/// Runs `left` and `right` at once on the shared state, in every order, then `check`.
fn race<S: 'static, L: 'static, R>(
    new: fn() -> S,
    left: fn(&S) -> L,
    right: fn(&S) -> R,
    check: fn(&S, L, R),
) where
    R: 'static,
{
    loom::model(move || {
        let shared = Arc::new(new());
        let theirs = shared.clone();
        let other = thread::spawn(move || left(&theirs));
        let right = right(&shared);
        check(&shared, other.join().unwrap(), right);
    });
}

type Locked = (Owner, UnsafeCell<u32>);

fn add_one((_, count): &Locked) {
    count.with_mut(|count| unsafe { *count += 1 });
}

#[test]
fn a_parked_lock_keeps_other_threads_out_and_knows_its_owner() {
    race(
        || (Owner::new(), UnsafeCell::new(0)),
        |shared @ (lock, _)| {
            lock.acquire();
            lock.park(2);
            assert!(lock.is_parked_by(2));
            add_one(shared);
            lock.release();
        },
        |shared @ (lock, _)| {
            assert!(
                !lock.is_parked_by(4),
                "another thread's batch is not ours to end"
            );
            if !lock.try_acquire() {
                lock.acquire();
            }
            add_one(shared);
            lock.release();
        },
        |(_, count), (), ()| assert_eq!(count.with(|count| unsafe { *count }), 2),
    );
}

#[test]
fn an_entry_is_whole_when_read_and_read_before_it_is_reused() {
    race(
        || (AtomicU32::new(0), AtomicU32::new(0), UnsafeCell::new(0)),
        |(producer, consumer, entry)| {
            for value in 1..=2 {
                if Theirs(consumer).get() == Ours(producer).get() {
                    entry.with_mut(|entry| unsafe { *entry = Ours(producer).get() + 100 });
                    Ours(producer).advance(Ours(producer).get() + 1);
                } else {
                    assert_eq!(value, 2, "an empty ring has room");
                }
            }
        },
        |(producer, consumer, entry)| {
            for _ in 0..2 {
                let index = Ours(consumer).get();
                if Theirs(producer).get() != index {
                    assert_eq!(entry.with(|entry| unsafe { *entry }), index + 100);
                    Ours(consumer).advance(index + 1);
                }
            }
        },
        |(producer, consumer, _), (), ()| {
            assert!(producer.load(Relaxed) - consumer.load(Relaxed) <= 1)
        },
    );
}

#[test]
fn an_entry_with_an_ownership_word_is_whole_when_read() {
    race(
        || (AtomicU64::new(0), UnsafeCell::new(0)),
        |(word, entry)| {
            entry.with_mut(|entry| unsafe { *entry = 7 });
            Ownership(word).set(1);
        },
        |(word, entry)| (Ownership(word).get() == 1).then(|| entry.with(|entry| unsafe { *entry })),
        |_, (), seen| assert!(matches!(seen, None | Some(7))),
    );
}

/// A send ring with entry 0 published, and the kernel's worker running on its account.
struct SendRing {
    producer: AtomicU32,
    consumer: AtomicU32,
    first_state: AtomicU64,
}

impl SendRing {
    fn new() -> Self {
        Self {
            producer: AtomicU32::new(1),
            consumer: AtomicU32::new(0),
            first_state: AtomicU64::new(0),
        }
    }

    fn first_entry_waits(&self) -> bool {
        Ownership(&self.first_state).get() < 2 && Theirs(&self.consumer).get() == 0
    }

    /// Publishes entry 1, and tells whether it rang.
    fn post(&self) -> bool {
        Ours(&self.producer).advance(2);
        !after_publishing(|| self.first_entry_waits())
    }

    /// The worker takes its lock, and tells whether it finds entry 1.
    fn next_pass(&self) -> bool {
        fence(SeqCst);
        Theirs(&self.producer).get() == 2
    }

    fn send(&self) -> bool {
        self.first_state.store(2, Relaxed);
        self.next_pass()
    }

    fn assert_not_lost(&self, found: bool, rang: bool) {
        assert!(found || rang, "lost wake-up");
    }
}

#[test]
fn a_running_worker_finds_the_entry_or_the_doorbell_is_rung() {
    race(
        SendRing::new,
        SendRing::send,
        SendRing::post,
        SendRing::assert_not_lost,
    );
}

#[test]
fn a_retry_that_sets_the_entry_back_loses_no_wake_up() {
    let send_twice = |ring: &SendRing| {
        let found = ring.send();
        ring.first_state.store(0, Relaxed);
        ring.send() || found
    };
    race(
        SendRing::new,
        send_twice,
        SendRing::post,
        SendRing::assert_not_lost,
    );
}

#[test]
fn a_flush_that_leaves_the_state_alone_loses_no_wake_up() {
    let flush = |ring: &SendRing| {
        Ours(&ring.consumer).advance(1);
        Theirs(&ring.producer).get() == 2 || ring.next_pass()
    };
    race(
        SendRing::new,
        flush,
        SendRing::post,
        SendRing::assert_not_lost,
    );
}

/// Shows that the models above can fail.
#[test]
#[should_panic = "lost wake-up"]
fn without_the_fence_a_wake_up_is_lost() {
    let post_without_fence = |ring: &SendRing| {
        Ours(&ring.producer).advance(2);
        !ring.first_entry_waits()
    };
    race(
        SendRing::new,
        SendRing::send,
        post_without_fence,
        SendRing::assert_not_lost,
    );
}
