//! Tells a stream of requests, which gains from going many to a turn, from a request that its
//! program waits for.

use nix::time::ClockId;

use crate::kernel;

/// Posts further apart than this, in nanoseconds, are no stream.
const LONGEST_GAP: u64 = 5_000;
/// How many posts in a row, with no poll between them, start a stream: at first, and at most.
const FIRST_PATIENCE: u32 = 8;
const MOST_PATIENCE: u32 = 1 << 14;
/// A stream ends after this many batches in a row that a poll cut off at one request.
const MOST_SINGLES: u32 = 4;

/// What a QP has seen so far.
#[derive(Clone, Copy)]
pub struct Activity {
    /// Of its two CQs.
    pub polls: u32,
    /// The times that the device executed what the poster had put off.
    pub picked_up: u32,
    /// When this process last executed any of its requests.
    pub last_run: u64,
}

pub struct Stream {
    running: bool,
    streak: u32,
    patience: u32,
    singles: u32,
    /// The last batch had one post.
    single: bool,
    /// As they were at the last post.
    polls: u32,
    picked_up: u32,
}

pub fn now() -> u64 {
    kernel::now(ClockId::CLOCK_MONOTONIC)
}

impl Stream {
    pub fn new() -> Self {
        Self {
            running: false,
            streak: 0,
            patience: FIRST_PATIENCE,
            singles: 0,
            single: false,
            polls: 0,
            picked_up: 0,
        }
    }

    /// Notes a post, which may be `behind` requests that wait. True if it is part of a stream.
    #[inline]
    pub fn includes_post(&mut self, behind: bool, activity: impl FnOnce() -> Activity) -> bool {
        if self.running && behind {
            self.single = false;
        } else {
            self.judge(activity(), now);
        }
        self.running
    }

    #[inline]
    fn judge(&mut self, activity: Activity, now: impl FnOnce() -> u64) {
        let polled = std::mem::replace(&mut self.polls, activity.polls) != activity.polls;
        let picked_up = std::mem::replace(&mut self.picked_up, activity.picked_up);
        let paused = || now().saturating_sub(activity.last_run) > LONGEST_GAP;
        if self.running {
            self.singles = if self.single { self.singles + 1 } else { 0 };
            // The program stopped posting and did not poll in time, so its last requests were late.
            let late = activity.picked_up != picked_up;
            self.patience = match late {
                true => (self.patience * 4).min(MOST_PATIENCE),
                false => (self.patience - 1).max(FIRST_PATIENCE),
            };
            self.running = !(late || self.singles == MOST_SINGLES || paused());
        } else {
            self.streak = if polled || paused() {
                0
            } else {
                self.streak + 1
            };
            if self.streak >= self.patience {
                (self.running, self.streak, self.singles) = (true, 0, 0);
            }
        }
        self.single = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of `count` posts to an empty queue was put off.
    fn post(
        stream: &mut Stream,
        count: u32,
        gap: u64,
        mut between: impl FnMut(&mut Activity),
    ) -> Vec<bool> {
        let one = |_| {
            let Stream {
                polls, picked_up, ..
            } = *stream;
            let mut activity = Activity {
                polls,
                picked_up,
                last_run: 0,
            };
            between(&mut activity);
            stream.judge(activity, || activity.last_run + gap);
            let running = stream.running;
            // A second post joins each batch.
            stream.single &= !running;
            running
        };
        (0..count).map(one).collect()
    }

    #[test]
    fn a_lone_request_is_never_put_off() {
        assert!(!post(&mut Stream::new(), 100, LONGEST_GAP + 1, |_| {}).contains(&true));
        assert!(!post(&mut Stream::new(), 100, 0, |it| it.polls += 1).contains(&true));

        let stream = &mut Stream::new();
        assert!(post(stream, FIRST_PATIENCE, 0, |_| {}).ends_with(&[false, true]));
        assert_eq!(post(stream, 2, 0, |it| it.polls += 1), [true, true]);
        assert_eq!(post(stream, 1, LONGEST_GAP + 1, |_| {}), [false]);
    }

    #[test]
    fn bursts_that_nobody_polls_for_stop_being_put_off() {
        let stream = &mut Stream::new();
        let late = (0..10).map(|_| {
            let late = post(stream, 20, 0, |_| {}).contains(&true);
            post(stream, 1, 0, |it| {
                (it.picked_up, it.polls) = (it.picked_up + u32::from(late), it.polls + 1)
            });
            late
        });
        assert_eq!(late.filter(|&late| late).count(), 1);
    }
}
