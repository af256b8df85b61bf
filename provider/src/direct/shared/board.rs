//! What senders tell a CQ: which QPs have messages, and in which order those came.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::direct::arena::Place;
use crate::ring::Slots;

const HEAD: usize = 64;
const NEWS: usize = 0;
const TICKET: usize = 8;
const LAST_TICKET_WITH_ROOM: usize = 12;
const ARMED: usize = 16;

/// What the program has asked events for.
pub const ANY: u32 = 1;
pub const SOLICITED: u32 = 2;

/// QPs share this many bits of news, by their numbers.
pub const GROUPS: usize = 64;

#[inline]
pub fn group(qp_num: u32) -> usize {
    qp_num as usize % GROUPS
}

pub struct Board(pub Slots<HEAD, 8>);

impl Board {
    pub fn place(offset: u64) -> Place {
        Place {
            offset,
            count: 1,
            stride: 8,
        }
    }

    /// A sender draws one before it delivers a message.
    #[inline]
    pub fn draw_ticket(&self) -> u32 {
        self.0.mapping.header::<TICKET>().fetch_add(1, SeqCst)
    }

    #[inline]
    pub fn next_ticket(&self) -> u32 {
        self.0.mapping.header::<TICKET>().load(SeqCst)
    }

    /// Tells of a delivered message. True if the CQ is armed for it. The owner arms and then takes
    /// the news, so one sees the other.
    #[inline]
    pub fn announce(&self, qp_num: u32, solicited: bool) -> bool {
        self.0
            .mapping
            .head()
            .word::<NEWS>()
            .fetch_or(1 << group(qp_num), SeqCst);
        self.0.mapping.header::<ARMED>().load(SeqCst) & events_for(solicited) != 0
    }

    /// Whether the message with this ticket may overflow the CQ.
    #[inline]
    pub fn lacks_room_for(&self, ticket: u32) -> bool {
        let last = self.0.mapping.header::<LAST_TICKET_WITH_ROOM>();
        is_before(last.load(Relaxed), ticket)
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.0.mapping.head().word::<NEWS>().load(SeqCst) != 0
    }

    #[inline]
    pub fn take_news(&self) -> u64 {
        if self.has_news() {
            self.0.mapping.head().word::<NEWS>().swap(0, SeqCst)
        } else {
            0
        }
    }

    pub fn set_armed(&self, events: u32) {
        self.0.mapping.header::<ARMED>().store(events, SeqCst);
    }

    /// There is room for `room` messages from the one with `ticket` on.
    #[inline]
    pub fn set_room(&self, ticket: u32, room: u32) {
        let last = ticket.wrapping_add(room).wrapping_sub(1);
        self.0
            .mapping
            .header::<LAST_TICKET_WITH_ROOM>()
            .store(last, Relaxed);
    }
}

/// The kinds of arming that a completion answers.
#[inline]
pub fn events_for(solicited: bool) -> u32 {
    if solicited { ANY | SOLICITED } else { ANY }
}

/// For counters that wrap.
#[inline]
pub fn is_before(one: u32, other: u32) -> bool {
    (one.wrapping_sub(other) as i32) < 0
}
