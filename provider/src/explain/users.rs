//! Which objects use a PD, a CQ or an SRQ, for the line that says why it cannot be destroyed.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::log::{self, Level};
use crate::ring::locked;

const MOST_NAMED: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum User {
    /// By its number.
    Qp(u32),
    Srq(u32),
    /// By its lkey.
    Mr(u32),
    Window(u32),
    Ah(u32),
}

type Set = Arc<Mutex<BTreeSet<(User, u64)>>>;

/// Kept only while the log is on.
pub struct Users(Option<Set>);

/// Keeps an object among the users until it is dropped.
pub struct Use(Option<(Set, (User, u64))>);

pub static NO_USERS: Users = Users(None);

impl Users {
    pub fn new() -> Self {
        Self(log::enabled(Level::Error).then(Set::default))
    }

    pub fn add(&self, user: User) -> Use {
        Use(self.0.clone().map(|set| {
            let mut users = locked(&set);
            // An MR can be imported twice, and a new object can get the number of one just destroyed.
            let twin = users.range((user, 0)..=(user, u64::MAX)).next_back();
            let entry = (user, twin.map_or(0, |(_, serial)| serial + 1));
            users.insert(entry);
            drop(users);
            (set, entry)
        }))
    }

    pub fn still_in_use(&self) -> Option<String> {
        let users = locked(self.0.as_ref()?);
        let mut names: Vec<_> = (users.iter().take(MOST_NAMED))
            .map(|(user, _)| user.to_string())
            .collect();
        if users.len() > MOST_NAMED {
            names.push(format!("and {} more", users.len() - MOST_NAMED));
        }
        (!names.is_empty()).then(|| {
            format!(
                "it is still used by {}; destroy those first",
                names.join(", ")
            )
        })
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        if let Some((set, entry)) = &self.0 {
            locked(set).remove(entry);
        }
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qp(number) => write!(f, "QP {number}"),
            Self::Srq(handle) => write!(f, "SRQ {handle}"),
            Self::Mr(lkey) => write!(f, "MR {lkey:#x}"),
            Self::Window(handle) => write!(f, "window {handle}"),
            Self::Ah(handle) => write!(f, "AH {handle}"),
        }
    }
}
