//! Completion queues. A CQ is a set of *subrings*, each with one producer, so that no producer
//! can hold up another. Every CQE takes a ticket, and the consumer merges the subrings by those.

mod producer;

use ferroce_abi::verbs::Completion;

pub use self::producer::{Full, Producer};
use crate::arena::{Arena, Padded, Ring, Shape, U32, U64, prefetch};
use crate::key::Key;
use crate::sync::{Counter, Hold, Notify, Published};

pub const SUBRINGS: usize = 128;
/// The longest message that travels in its CQE, with the routing header of a datagram.
pub const MAX_INLINE: u32 = 256 + 40;
/// In a subring's place in [`Cq::subrings`]: its producer has gone, and the consumer clears the place
/// once the subring is empty. The rest is the subring's offset, in units of its alignment.
pub const RETIRED: u32 = 1;
/// The holders of [`Consumed::placing`].
pub const BY_POLLER: u32 = 1;
pub const BY_DEVICE: u32 = 2;
/// The status of a CQE that was purged.
const VOID: u32 = 0xff;

#[repr(C)]
pub struct Cq {
    pub capacity: U32,
    pub has_channel: U32,
    /// No place at or after this one has ever had a subring.
    pub subring_count: Published,
    pub subrings: [Published; SUBRINGS],
    pub tickets: Padded<Tickets>,
    pub consumed: Padded<Consumed>,
    pub notify: Padded<Notify>,
}

#[repr(C)]
pub struct Tickets {
    pub issued: Counter,
    /// Those of turns that failed.
    pub abandoned: Counter,
}

#[repr(C)]
pub struct Consumed {
    /// CQEs that were polled or purged.
    pub count: U32,
    /// CQEs that were purged and still lie in a subring.
    pub voids: U32,
    /// Held while messages are copied out of CQEs.
    pub placing: Hold,
}

#[repr(C)]
pub struct Subring {
    pub cqes: Shape,
    pub cq: U64,
    pub cq_handle: U32,
    pub tail: Padded<Published>,
    pub head: Padded<Published>,
    pub producer: Padded<SubringProducer>,
}

impl Subring {
    /// If not, this also asks for the first CQE, which is on its producer's core.
    #[inline]
    fn is_empty(&self, arena: &Arena) -> bool {
        let head = self.head.get();
        let is_empty = self.tail.get() == head;
        if !is_empty && let Some(ring) = arena.ring::<Cqe>(&self.cqes) {
            first_lines(ring.at(head), prefetch);
        }
        is_empty
    }
}

/// Passes a word of each cache line that a CQE and a message of 64 bytes lie in.
#[inline]
fn first_lines((cqe, data): (&Cqe, &[U64]), fetch: impl Fn(&U64)) {
    fetch(&cqe.wr_id);
    data.get(2).inspect(|second_line| fetch(second_line));
}

/// The producer's own line. Its copies spare it the lines that the consumer uses.
#[repr(C)]
pub struct SubringProducer {
    pub tail: U32,
    pub head: U32,
    pub consumed: U32,
    /// Set by a producer that needs a longer subring. No later turn uses this one.
    pub outgrown: U32,
    /// Every message that waits in this subring is for addresses in this range.
    pub lowest: U64,
    pub highest: U64,
}

/// The words of a message follow it, in a subring that has room for them.
#[repr(C)]
pub struct Cqe {
    pub wr_id: U64,
    pub ticket: U32,
    /// The status, the opcode, the flags and the service level, a byte each.
    pub kind: U32,
    pub byte_len: U32,
    pub imm_data: U32,
    pub qp_num: U32,
    pub src_qp: U32,
    /// The length of a message that has yet to be copied to `address`, which `key` covers.
    pub inline_length: Published,
    pub key: U32,
    pub address: U64,
}

impl Cqe {
    #[inline]
    pub fn store(&self, it: &Completion) {
        let kind = [it.status as u8, it.opcode as u8, it.wc_flags as u8, it.sl];
        self.wr_id.set(it.wr_id);
        self.kind.set(u32::from_le_bytes(kind));
        self.byte_len.set(it.byte_len);
        self.imm_data.set(it.imm_data);
        self.qp_num.set(it.qp_num);
        self.src_qp.set(it.src_qp);
        self.inline_length.set(0);
    }

    #[inline]
    pub fn load(&self) -> Completion {
        let [status, opcode, wc_flags, sl] = self.kind.get().to_le_bytes();
        Completion {
            wr_id: self.wr_id.get(),
            status: status.into(),
            opcode: opcode.into(),
            byte_len: self.byte_len.get(),
            imm_data: self.imm_data.get(),
            qp_num: self.qp_num.get(),
            src_qp: self.src_qp.get(),
            wc_flags: wc_flags.into(),
            sl,
            ..Default::default()
        }
    }

    /// The region, the address and the length of the message that waits here, if the region
    /// covers it.
    #[inline]
    pub fn waiting_message<'a>(
        &self,
        arena: &'a Arena,
        data: &[U64],
    ) -> Option<(&'a Key, u64, usize)> {
        let length = Some(self.inline_length.get()).filter(|&length| length != 0)?;
        let (region, address) = (arena.key_entry(self.key.get())?, self.address.get());
        let end = (address.checked_sub(region.address.get())?).checked_add(length.into())?;
        let fits = end <= region.length.get() && length as usize <= size_of_val(data);
        fits.then_some((region, address, length as usize))
    }
}

pub fn subring_place(offset: u64) -> u32 {
    (offset / 64) as u32
}

#[inline]
fn subring_at(arena: &Arena, place: u32) -> Option<&Subring> {
    arena.get(u64::from(place & !RETIRED) * 64)
}

/// Whether ticket `a` was taken before `b`.
#[inline]
fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// A subring lies in a segment that this process has yet to map.
pub struct Unmapped;

/// The CQEs that a subring holds.
pub struct Backlog<'a> {
    subring: &'a Subring,
    ring: Ring<'a, Cqe>,
    head: u32,
    count: u32,
}

impl<'a> Backlog<'a> {
    #[inline]
    pub fn of(arena: &'a Arena, subring: &'a Subring) -> Option<Self> {
        let (ring, head) = (arena.ring::<Cqe>(&subring.cqes)?, subring.head.get());
        let count = subring.tail.get().wrapping_sub(head).min(ring.capacity());
        Some(Self {
            subring,
            ring,
            head,
            count,
        })
    }

    pub fn cqes(self) -> impl Iterator<Item = (&'a Cqe, &'a [U64])> {
        (0..self.count).map(move |position| self.ring.at(self.head.wrapping_add(position)))
    }

    #[inline]
    fn first_ticket(&self) -> u32 {
        self.ring.at(self.head).0.ticket.get()
    }
}

impl Cq {
    #[inline]
    fn places(&self) -> impl Iterator<Item = &Published> {
        self.subrings.iter().take(self.subring_count.get() as usize)
    }

    pub fn backlogs<'a>(&'a self, arena: &'a Arena) -> impl Iterator<Item = Backlog<'a>> {
        let places = self
            .places()
            .map(Published::get)
            .filter(|&place| place != 0);
        places.filter_map(|place| Backlog::of(arena, subring_at(arena, place)?))
    }

    /// Whether this process has mapped every subring.
    pub fn is_mapped(&self, arena: &Arena) -> bool {
        let mut places = self
            .places()
            .map(Published::get)
            .filter(|&place| place != 0);
        places.all(|place| {
            subring_at(arena, place)
                .and_then(|subring| Backlog::of(arena, subring))
                .is_some()
        })
    }

    /// The completions that a poll would find.
    pub fn count(&self, arena: &Arena) -> u32 {
        let all = (self.backlogs(arena)).fold(0, |sum, it| it.count.saturating_add(sum));
        all.saturating_sub(self.consumed.voids.get())
    }

    /// At least `count`, given a count of those consumed that may be old.
    #[inline]
    fn count_at_most(&self, consumed: u32) -> u32 {
        let abandoned = self.tickets.abandoned.get();
        (self.tickets.issued.get())
            .wrapping_sub(abandoned)
            .wrapping_sub(consumed)
    }

    /// Needs no lock. True only if `take` would have nothing to do.
    #[inline]
    pub fn is_idle(&self, arena: &Arena) -> bool {
        if self.subring_count.get() > 4 && self.count_at_most(self.consumed.count.get()) == 0 {
            return true;
        }
        self.places().all(|place| match place.get() {
            0 => true,
            place if place & RETIRED != 0 => false,
            place => subring_at(arena, place).is_some_and(|subring| subring.is_empty(arena)),
        })
    }

    /// The subring, other than `except`, whose first CQE is the oldest.
    #[inline]
    fn oldest<'a>(
        &self,
        arena: &'a Arena,
        except: Option<&Subring>,
    ) -> Result<Option<Backlog<'a>>, Unmapped> {
        let mut oldest = None::<Backlog<'a>>;
        for place in self.places() {
            let value = place.get();
            if value == 0 {
                continue;
            }
            let subring = subring_at(arena, value).ok_or(Unmapped)?;
            if except.is_some_and(|except| std::ptr::eq(except, subring)) {
                continue;
            }
            if subring.tail.get() == subring.head.get() {
                if value & RETIRED != 0 {
                    place.set(0);
                }
                continue;
            }
            let backlog = Backlog::of(arena, subring).ok_or(Unmapped)?;
            if (oldest.as_ref())
                .is_none_or(|it| precedes(backlog.first_ticket(), it.first_ticket()))
            {
                oldest = Some(backlog);
            }
        }
        Ok(oldest)
    }

    /// Removes up to `limit` CQEs, oldest first, and returns how many. It stops at one that `sink`
    /// refuses. One caller at a time.
    ///
    /// A CQE is passed only if the other subrings had none older *after* it was seen. An earlier
    /// completion of the same QP was published before this one, so it cannot be missed.
    #[inline]
    pub fn take(
        &self,
        arena: &Arena,
        mut limit: usize,
        mut sink: impl FnMut(&Cqe, &[U64]) -> bool,
    ) -> Result<usize, Unmapped> {
        let mut taken = 0;
        while taken < limit {
            let found = self.oldest(arena, None).and_then(|oldest| match oldest {
                Some(it) => Ok(Some((self.oldest(arena, Some(it.subring))?, it))),
                None => Ok(None),
            });
            let (rival, backlog) = match found {
                Ok(Some(found)) => found,
                Err(unmapped) if taken == 0 => return Err(unmapped),
                _ => break,
            };
            let (rival, before) = (rival.map(|it| it.first_ticket()), taken);
            let mut passed = 0;
            while passed < backlog.count && taken < limit {
                let index = backlog.head.wrapping_add(passed);
                let (cqe, data) = backlog.ring.at(index);
                if passed + 4 < backlog.count {
                    first_lines(backlog.ring.at(index.wrapping_add(4)), prefetch);
                }
                if rival.is_some_and(|rival| precedes(rival, cqe.ticket.get())) {
                    break;
                }
                if cqe.kind.get() == VOID {
                    self.consumed
                        .voids
                        .set(self.consumed.voids.get().saturating_sub(1));
                } else if sink(cqe, data) {
                    taken += 1;
                } else {
                    limit = taken;
                    break;
                }
                passed += 1;
            }
            backlog.subring.head.set(backlog.head.wrapping_add(passed));
            self.note_consumed((taken - before) as u32);
            if rival.is_none() && taken != 0 {
                break;
            }
        }
        Ok(taken)
    }

    #[inline]
    fn note_consumed(&self, count: u32) {
        self.consumed
            .count
            .set(self.consumed.count.get().wrapping_add(count));
    }

    /// Drops a QP's CQEs, with their messages. The caller is the consumer.
    pub fn purge(&self, arena: &Arena, qp_num: u32) {
        for backlog in self.backlogs(arena) {
            let (subring, head) = (backlog.subring, backlog.head);
            let (mut purged, mut leading, mut kept_one) = (0_u32, 0, false);
            for (cqe, _) in backlog.cqes() {
                if cqe.kind.get() != VOID && cqe.qp_num.get() == qp_num {
                    cqe.kind.set(VOID);
                    cqe.inline_length.set(0);
                    purged += 1;
                }
                kept_one |= cqe.kind.get() != VOID;
                leading += u32::from(!kept_one);
            }
            subring.head.set(head.wrapping_add(leading));
            let voids = self.consumed.voids.get().saturating_add(purged);
            self.consumed.voids.set(voids.saturating_sub(leading));
            self.note_consumed(purged);
        }
    }
}
