//! The QPs of a context whose requests wait for a later call: to make a batch, or for a receive.
//! Any poll takes them up. If none comes the device does, at its next tick.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use triomphe::Arc;

use super::requester::{Occasion, Requester};
use crate::ring::{Lock, Sharing};

/// The most QPs that one poll sees to.
const PER_POLL: usize = 4;

/// A requester, with its place in the list.
pub struct Member {
    pub requester: Requester,
    listed: AtomicBool,
}

impl Member {
    pub fn new(requester: Requester) -> Self {
        Self {
            requester,
            listed: false.into(),
        }
    }
}

pub struct Deferred {
    any: AtomicBool,
    list: Lock<List>,
}

#[derive(Default)]
struct List {
    members: VecDeque<Arc<Member>>,
    /// The address space that listed them. A forked child leaves them to its parent.
    space: u32,
}

impl Deferred {
    pub fn new() -> Self {
        Self {
            any: false.into(),
            list: Lock::new(List::default(), Sharing::ANY_THREAD),
        }
    }

    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    fn with_list<T>(&self, space: u32, work: impl FnOnce(&mut VecDeque<Arc<Member>>) -> T) -> T {
        let mut list = self.list.lock();
        if std::mem::replace(&mut list.space, space) != space {
            list.members
                .drain(..)
                .for_each(|member| member.listed.store(false, Relaxed));
        }
        let result = work(&mut list.members);
        self.any.store(!list.members.is_empty(), Relaxed);
        result
    }

    #[inline]
    pub fn add(&self, member: &Arc<Member>, space: u32) {
        if !member.listed.load(Relaxed) {
            self.with_list(space, |members| {
                if members.try_reserve(1).is_ok() && !member.listed.swap(true, Relaxed) {
                    members.push_back(member.clone());
                }
            });
        }
    }

    pub fn remove(&self, member: &Arc<Member>) {
        if member.listed.swap(false, Relaxed) {
            self.list
                .lock()
                .members
                .retain(|it| !Arc::ptr_eq(it, member));
        }
    }

    pub fn run(&self, space: u32, occasion: Occasion) {
        let most = if occasion == Occasion::Poll {
            PER_POLL
        } else {
            usize::MAX
        };
        for _ in 0..self.with_list(space, |members| members.len()).min(most) {
            self.run_next(space, occasion, None);
        }
    }

    /// Sees to the QP that has waited longest, apart from `own`.
    pub fn run_another(&self, own: &Arc<Member>, space: u32) {
        self.run_next(space, Occasion::Poll, Some(own));
    }

    fn run_next(&self, space: u32, occasion: Occasion, except: Option<&Arc<Member>>) {
        let next = self.with_list(space, |members| {
            let is_other = |it| except.is_none_or(|own| !Arc::ptr_eq(it, own));
            let position = members.iter().position(is_other)?;
            members.remove(position)
        });
        if let Some(member) = next {
            member.listed.store(false, Relaxed);
            if member.requester.run(space, occasion) {
                self.add(&member, space);
            }
        }
    }
}
