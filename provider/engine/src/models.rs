//! Loom runs the words of `sync`, from their own source, through every interleaving and every stale
//! read that the memory model allows. Each model plays one argument of `docs/direct-protocol.md`.
#![expect(
    clippy::duplicate_mod,
    reason = "the same source, built on loom's atomics"
)]

use std::sync::atomic::Ordering::Relaxed;

use loom::sync::Arc;
use loom::thread;

use self::atomic::AtomicU32;
use self::sync::*;

#[expect(dead_code, reason = "some of it has no ordering to model")]
#[path = "sync.rs"]
mod sync;

mod atomic {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
}

/// Runs `left` and `right` at once on the shared state, in every order, then `check`.
fn race<S: Default + 'static, L: 'static, R: 'static>(
    left: fn(&S) -> L,
    right: fn(&S) -> R,
    check: fn(&S, L, R),
) {
    loom::model(move || {
        let shared = Arc::new(S::default());
        let theirs = shared.clone();
        let other = thread::spawn(move || left(&theirs));
        let right = right(&shared);
        check(&shared, other.join().unwrap(), right);
    });
}

#[test]
fn a_turn_that_copies_under_a_withdrawn_key_is_one_that_the_device_waits_for() {
    #[derive(Default)]
    struct State {
        turn: TurnWord,
        withdrawn: Published,
        copied: AtomicU32,
    }
    race(
        |it: &State| {
            let turn = it.turn.begin().unwrap();
            if it.withdrawn.get() == 0 && it.turn.advance(turn, Phase::Copying).is_some() {
                it.copied.store(1, Relaxed);
            }
            it.turn.end(turn);
        },
        |it| {
            it.withdrawn.set(1);
            (it.turn.revoke().phase(), it.copied.load(Relaxed))
        },
        |it, (), (phase, seen)| assert!(phase == Phase::Copying || seen == it.copied.load(Relaxed)),
    );
}

#[test]
fn a_turn_is_committed_or_revoked_and_never_both() {
    race(
        |turn: &TurnWord| {
            turn.advance(turn.begin().unwrap(), Phase::Committed)
                .is_some()
        },
        |turn| turn.revoke().phase(),
        |_, committed, found| assert_eq!(committed, found != Phase::Planning),
    );
}

#[test]
fn the_device_finishes_only_the_journal_of_the_turn_that_it_found() {
    type State = (TurnWord, AtomicU32);
    race(
        |(word, journal): &State| {
            for _ in 0..2 {
                let turn = word.begin().unwrap();
                word.before_journal();
                journal.store(turn.number() + 1, Relaxed);
                word.advance(turn, Phase::Committed);
                word.end(turn);
            }
        },
        |(word, journal)| {
            let (turn, read) = (word.get(), journal.load(Relaxed));
            if turn.phase() == Phase::Committed && word.is_still(turn) {
                assert_eq!(read, turn.number() + 1);
            }
        },
        |_, (), ()| {},
    );
}

#[test]
fn a_commit_that_both_sides_finish_consumes_once() {
    fn finish(word: &ConsumerWord) -> bool {
        let held = Consumer::new(0, 0, 0);
        word.replace(held, held.advanced(3, Consumer::NOBODY))
    }
    race(finish, finish, |word, left, right| {
        assert_ne!(left, right);
        assert_eq!(word.get().index(), 3);
    });
}

#[test]
fn two_senders_never_take_the_same_receive() {
    fn consume(word: &ConsumerWord, holder: u32) -> Option<u32> {
        let found = word.get();
        let held = Consumer::new(found.index(), holder, 0);
        let has_it = found.holder() == Consumer::NOBODY && word.replace(found, held);
        (has_it && word.replace(held, held.advanced(1, Consumer::NOBODY))).then(|| held.index())
    }
    race(
        |word| consume(word, 1),
        |word| consume(word, 2),
        |word, left, right| {
            assert_ne!(left, right);
            assert_eq!(
                word.get().index() as usize,
                left.iter().chain(&right).count()
            );
        },
    );
}

#[test]
fn the_next_holder_of_a_queue_sees_what_the_last_one_did() {
    type State = (Hold, AtomicU32);
    fn count((hold, count): &State) -> u32 {
        let held = hold.acquire(1).is_ok();
        if held {
            count.store(count.load(Relaxed) + 1, Relaxed);
            hold.release();
        }
        held.into()
    }
    race(count, count, |(_, count), left, right| {
        assert_eq!(count.load(Relaxed), left + right)
    });
}

#[test]
fn a_published_index_hands_over_its_entry() {
    race(
        |(index, entry): &(Published, AtomicU32)| {
            entry.store(7, Relaxed);
            index.set(1);
        },
        |(index, entry)| (index.get(), entry.load(Relaxed)),
        |_, (), (index, entry)| assert!(index == 0 || entry == 7),
    );
}

#[test]
fn a_request_is_seen_by_the_device_or_rings_its_doorbell() {
    struct State(AttentionWord, Published);
    impl Default for State {
        fn default() -> Self {
            let attention = AttentionWord::default();
            attention.set(Attention::Now);
            Self(attention, Published::default())
        }
    }
    race(
        |State(attention, producer)| {
            producer.set(1);
            attention.raise(Attention::Later)
        },
        |State(attention, producer)| {
            attention.set(Attention::None);
            producer.get() == 1
        },
        |_, rang, seen| assert!(rang || seen),
    );
}

#[test]
fn a_completion_raises_an_event_or_is_seen_by_the_poll_after_arming() {
    race(
        |(notify, tail): &(Notify, Published)| {
            tail.set(1);
            notify.fire(false)
        },
        |(notify, tail)| {
            notify.arm(false);
            tail.get() == 1
        },
        |_, fired, polled| assert!(fired || polled),
    );
}

#[test]
fn one_arming_raises_one_event() {
    race(
        |notify: &Notify| {
            notify.arm(true);
            notify.fire(true)
        },
        |notify| notify.fire(true),
        |notify, left, right| {
            assert_ne!(left, right);
            assert_eq!(notify.events_since(&mut 0), 1);
        },
    );
}
