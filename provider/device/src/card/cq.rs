//! Completion queues, and their subrings.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferroce_abi::sys::IBV_EVENT_CQ_ERR;
use ferroce_abi::verbs::Completion;
use ferroce_engine::arena::U64;
use ferroce_engine::cq::{self, BY_DEVICE, Backlog, Cqe, Full, Producer, RETIRED, SUBRINGS};
use ferroce_engine::turn_slot::{DEVICE, of_holder};
use nix::errno::Errno;
use nix::sys::uio::RemoteIoVec;
use rustc_hash::FxHashMap;

use super::events::Events;
use super::heap::{Owned, RingBlock};
use super::{Card, Context, Kind, Object, limits};
use crate::{Result, require};

/// A sender's subring for receives holds no more, and beyond it the device takes over. The other
/// subrings grow as they fill.
const SUBRING_DEPTH: u32 = 512;
/// Places that programs cannot take, so that the device's subring can always grow.
const PLACES_FOR_THE_DEVICE: usize = 24;

/// A turn fills a subring of each kind, and both may be of one CQ.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Queue {
    Send,
    Receive,
}

pub struct Subring {
    pub record: Owned<cq::Subring>,
    ring: RingBlock,
    place: usize,
    /// The subring that it replaced, to which routes may still lead.
    _outgrown: Option<Rc<Subring>>,
}

pub struct Cq {
    pub(super) context: Rc<Context>,
    pub record: Owned<cq::Cq>,
    pub(super) handle: u32,
    /// How many CQs its context had before it.
    pub(super) ordinal: u32,
    pub capacity: Cell<u32>,
    /// By the holder's number of the turn slot that produces.
    subrings: RefCell<FxHashMap<(u32, Queue), Rc<Subring>>>,
    /// Those that the consumer has yet to empty.
    retired: RefCell<Vec<Rc<Subring>>>,
    completion_events: Events,
    events_seen: Cell<u32>,
    async_events: Events,
    /// The overflow was reported, and no completion has fitted since.
    overflowing: Cell<bool>,
}

impl Object for Cq {
    const KIND: Kind = Kind::Cq;
}

impl Cq {
    fn add_subring(&self, holder: u32, queue: Queue, depth: u32) -> Result<Rc<Subring>> {
        let (places, mut retired) = (&self.record.subrings, self.retired.borrow_mut());
        retired.retain(|subring| places[subring.place].get() != 0);
        let mut taken = [false; SUBRINGS];
        (self.subrings.borrow().values().chain(&*retired))
            .for_each(|subring| taken[subring.place] = true);
        let allowed = if holder == DEVICE {
            SUBRINGS
        } else {
            SUBRINGS - PLACES_FOR_THE_DEVICE
        };
        let place = taken[..allowed]
            .iter()
            .position(|taken| !taken)
            .ok_or(Errno::ENOMEM)?;

        let heap = &self.context.heap;
        let has_messages = holder != DEVICE && queue == Queue::Receive;
        let ring = heap.ring::<Cqe>(depth, if has_messages { cq::MAX_INLINE } else { 0 })?;
        let record = heap.record::<cq::Subring>()?;
        ring.describe(&record.cqes);
        record.cq.set(self.record.offset());
        record.cq_handle.set(self.handle);
        places[place].set(cq::subring_place(record.offset()));
        self.record
            .subring_count
            .set(self.record.subring_count.get().max(place as u32 + 1));
        let subring = Rc::new(Subring {
            record,
            ring,
            place,
            _outgrown: self
                .existing_subring(holder, queue)
                .filter(|_| holder != DEVICE),
        });
        if let Some(old) = self
            .subrings
            .borrow_mut()
            .insert((holder, queue), subring.clone())
        {
            retired.push(self.retire(old));
        }
        Ok(subring)
    }

    fn retire(&self, subring: Rc<Subring>) -> Rc<Subring> {
        self.record.subrings[subring.place]
            .set(cq::subring_place(subring.record.offset()) | RETIRED);
        subring
    }

    pub(super) fn existing_subring(&self, holder: u32, queue: Queue) -> Option<Rc<Subring>> {
        self.subrings.borrow().get(&(holder, queue)).cloned()
    }

    pub(super) fn subring(&self, holder: u32, queue: Queue) -> Result<Rc<Subring>> {
        let depth = if holder != DEVICE && queue == Queue::Receive {
            SUBRING_DEPTH
        } else {
            64
        };
        match self.existing_subring(holder, queue) {
            Some(subring) if holder == DEVICE || subring.record.producer.outgrown.get() == 0 => {
                Ok(subring)
            }
            Some(_) => self.grow(holder, queue),
            None => self.add_subring(holder, queue, depth.min(self.capacity.get())),
        }
    }

    fn grow(&self, holder: u32, queue: Queue) -> Result<Rc<Subring>> {
        let depth = self
            .existing_subring(holder, queue)
            .map_or(1, |subring| subring.ring.entries);
        require(depth <= 2 * limits::CQES, Errno::ENOMEM)?;
        self.add_subring(holder, queue, depth * 4)
    }

    pub(super) fn retire_subrings_of(&self, context: u32) {
        let mut subrings = self.subrings.borrow_mut();
        let gone = subrings
            .extract_if(|&(holder, _), _| holder != DEVICE && of_holder(holder).0 == context);
        self.retired
            .borrow_mut()
            .extend(gone.map(|(_, subring)| self.retire(subring)));
    }

    pub(super) fn producer<'a>(&'a self, subring: &'a Subring) -> Option<Producer<'a>> {
        Producer::new(self.context.arena(), &subring.record)
    }

    /// False if the CQ has overflowed, which it then reports.
    pub(super) fn make_room(&self, queue: Queue, full: Full) -> bool {
        if full == Full::Subring && self.grow(DEVICE, queue).is_ok() {
            return true;
        }
        if !self.overflowing.replace(true) {
            self.async_events.raise(IBV_EVENT_CQ_ERR);
        }
        false
    }

    /// Adds a completion of the device's own making.
    pub(super) fn complete(&self, queue: Queue, completion: &Completion) {
        while let Ok(subring) = self.subring(DEVICE, queue)
            && let Some(mut producer) = self.producer(&subring)
        {
            match producer.reserve() {
                Ok(()) => {
                    producer.stage(completion);
                    producer.take_tickets();
                    producer.publish(1);
                    producer.notify(completion.status != 0);
                    self.overflowing.set(false);
                    return self.deliver_events();
                }
                Err(full) if self.make_room(queue, full) => {}
                Err(_) => return,
            }
        }
    }

    /// Passes on the events that producers have raised.
    pub(super) fn deliver_events(&self) {
        let mut seen = self.events_seen.get();
        // Each needs an arming, and those come far more slowly than doorbells.
        for _ in 0..self.record.notify.events_since(&mut seen).min(1024) {
            self.completion_events.raise(0);
        }
        self.events_seen.set(seen);
    }

    /// The CQEs of a subring whose messages are not yet in their buffers.
    pub(super) fn waiting_messages<'a>(
        &'a self,
        subring: &'a Subring,
    ) -> impl Iterator<Item = (&'a Cqe, &'a [U64])> {
        let cqes = Backlog::of(self.context.arena(), &subring.record)
            .into_iter()
            .flat_map(Backlog::cqes);
        cqes.take(SUBRING_DEPTH as usize)
            .filter(|(cqe, _)| cqe.inline_length.get() != 0)
    }

    /// Copies a subring's waiting messages to their buffers, or only those for one region. False if
    /// a poll is doing the same.
    pub(super) fn place_messages(&self, subring: &Subring, only: Option<u32>) -> bool {
        let wanted = || {
            (self.waiting_messages(subring))
                .filter(|(cqe, _)| only.is_none_or(|key| key == cqe.key.get()))
        };
        if wanted().next().is_none() {
            return true;
        }
        if self.record.consumed.placing.acquire(BY_DEVICE).is_err() {
            return false;
        }
        for (cqe, data) in wanted() {
            let message = cqe.waiting_message(self.context.arena(), data);
            if let (Some((_, address, len)), Some(region)) =
                (message, self.context.region(cqe.key.get()))
            {
                let bytes: Vec<u8> = data
                    .iter()
                    .flat_map(|word| word.get().to_ne_bytes())
                    .take(len)
                    .collect();
                region.space().write(
                    &[RemoteIoVec {
                        base: address as usize,
                        len,
                    }],
                    &[&bytes],
                );
            }
            cqe.inline_length.set(0);
        }
        self.record.consumed.placing.release();
        true
    }

    pub fn place_all_messages(&self, only: Option<u32>) {
        // Only a poller that is stopped or dead takes this long, and it then drops the messages.
        let deadline = Instant::now() + Duration::from_millis(500);
        for subring in self
            .subrings
            .borrow()
            .values()
            .chain(&*self.retired.borrow())
        {
            while !self.place_messages(subring, only) && Instant::now() < deadline {
                std::thread::yield_now();
            }
        }
    }

    pub fn resize(&self, entries: u32) -> Result<()> {
        let held = self.record.count(self.context.arena());
        require(
            (held.max(1)..=limits::CQES).contains(&entries),
            Errno::EINVAL,
        )?;
        self.set_capacity(entries);
        Ok(())
    }

    /// Rounds up as cards and rxe do, which programs have come to rely on.
    fn set_capacity(&self, entries: u32) {
        self.capacity.set((entries + 1).next_power_of_two() - 1);
        self.record.capacity.set(self.capacity.get());
    }
}

impl Card {
    pub fn create_cq(
        &mut self,
        context: &Rc<Context>,
        entries: u32,
        events: [Events; 2],
    ) -> Result<(u32, Rc<Cq>)> {
        require((1..=limits::CQES).contains(&entries), Errno::EINVAL)?;
        let [completion_events, async_events] = events;
        let ordinal = context.handles[Kind::Cq as usize].borrow().len() as u32;
        self.objects.add(context, |handle| {
            let cq = Cq {
                context: context.clone(),
                record: context.heap.record()?,
                handle,
                ordinal,
                capacity: Cell::default(),
                subrings: RefCell::default(),
                retired: RefCell::default(),
                completion_events,
                events_seen: Cell::default(),
                async_events,
                overflowing: Cell::default(),
            };
            cq.set_capacity(entries);
            cq.record
                .has_channel
                .set(cq.completion_events.has_file().into());
            Ok(cq)
        })
    }

    pub(super) fn destroy_cq(&self, cq: &Cq) -> [u32; 2] {
        for &(holder, _) in cq.subrings.borrow().keys() {
            if let Some(producer) = self.contexts.get(&of_holder(holder).0) {
                producer.produces_for.borrow_mut().remove(&cq.handle);
            }
        }
        [cq.completion_events.retract(), cq.async_events.retract()]
    }
}
