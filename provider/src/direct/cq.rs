//! A CQ that merges the kernel's completions with those of the direct path.
//!
//! Completions are *gathered* into one private queue, by whoever needs them in order: a poll, a
//! post that has completed, arming, or the helper thread.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::arena::Lease;
use super::home::Home;
use super::lane::Lane;
use super::shared::board::{self, ANY, Board, GROUPS, SOLICITED, is_before};
use super::shared::record::Message;
use super::wait;
use super::waker::{Doorbell, Waker};
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, CqWatch, NewCq};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::locked;
use crate::rxe::Rxe;
use crate::rxe::completion::{Completions, CompletionsWatch};

pub struct Cq {
    kernel: Kernel,
    handle: u32,
    has_channel: bool,
    pub watch: CompletionsWatch,
    board: OnceLock<(Board, Lease)>,
    /// Completions may be in neither the kernel's ring nor the board's news, and yet be here.
    holds_some: AtomicBool,
    state: Mutex<State>,
}

struct State {
    ring: Completions,
    /// The connected QPs, by their group on the board, and whether each receives here.
    lanes: Vec<Vec<(Arc<Lane>, bool)>>,
    lane_count: usize,
    /// Groups to look at, besides those in the board's news.
    unfinished: u64,
    ready: Ready,
    /// What the program has asked events for. The kernel knows which of that it has answered.
    armed: u32,
    waker: Option<Waker>,
    /// The waker's entries that are still to come.
    awaited: u32,
    overflow_reported: bool,
}

#[derive(Default)]
struct Ready {
    /// Each with its ticket, which means something only while they are being gathered.
    entries: VecDeque<(u32, Completion)>,
    capacity: usize,
    /// The kinds of arming that new direct completions answer.
    events: u32,
    overflowed: bool,
}

impl Ready {
    #[inline]
    fn push(&mut self, ticket: u32, completion: Completion) -> bool {
        let has_room = self.entries.len() < self.capacity;
        if has_room {
            self.entries.push_back((ticket, completion));
        }
        self.overflowed |= !has_room;
        has_room
    }

    /// True if the lane has messages left.
    #[inline]
    fn gather(&mut self, lane: &Lane, wanted: impl Fn(&Message) -> bool) -> bool {
        let mut lost = false;
        let left = lane.gather(wanted, |message| {
            self.events |= board::events_for(message.solicited);
            if !self.push(message.ticket, received(lane.qp.qp_num, message)) {
                lost = true;
                lane.record.overflowed().store(1, SeqCst);
            }
        });
        if lost {
            lane.fail("its receive CQ overflowed");
        }
        left
    }

    /// Takes in one of the kernel's completions, after the direct ones that came before it.
    fn follow(&mut self, completion: Completion, member: Option<&(Arc<Lane>, bool)>) {
        match member {
            Some((lane, receives)) if completion.status != IBV_WC_SUCCESS => {
                // No byte may land once the failure is reported.
                lane.end();
                _ = *receives && self.gather(lane, |_| true);
            }
            Some((lane, _)) if completion.opcode & IBV_WC_RECV != 0 => {
                let before = lane.kernel_received.fetch_add(1, Relaxed);
                self.gather(lane, |message| !is_before(before, message.kernel_messages));
            }
            Some((lane, _)) => _ = lane.kernel_sent.fetch_add(1, Relaxed),
            None => {}
        }
        self.push(0, completion);
    }
}

#[inline]
fn received(qp_num: u32, message: &Message) -> Completion {
    let (opcode, flags) = match message.opcode.into() {
        IBV_WR_SEND => (IBV_WC_RECV, 0),
        IBV_WR_SEND_WITH_IMM => (IBV_WC_RECV, IBV_WC_WITH_IMM),
        _ => (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM),
    };
    let (wr_id, byte_len, imm_data) = (message.wr_id, message.length, message.immediate);
    Completion {
        wr_id,
        opcode,
        byte_len,
        imm_data,
        qp_num,
        wc_flags: IBV_WC_GRH | flags,
        ..Default::default()
    }
}

impl Cq {
    pub fn new(kernel: Kernel, new: NewCq<Rxe>, has_channel: bool) -> Arc<Self> {
        let state = Mutex::new(State {
            ring: new.ring,
            lanes: Vec::new(),
            lane_count: 0,
            unfinished: 0,
            ready: Ready {
                capacity: new.capacity as usize,
                ..Default::default()
            },
            armed: 0,
            waker: None,
            awaited: 0,
            overflow_reported: false,
        });
        let (handle, watch) = (new.handle, new.watch);
        Arc::new(Self {
            kernel,
            handle,
            has_channel,
            watch,
            board: OnceLock::new(),
            holds_some: false.into(),
            state,
        })
    }

    /// The offset of the board, which is made when first needed.
    pub fn board(&self, home: &Home) -> Result<u64> {
        let state = locked(&self.state);
        if let Some((_, lease)) = self.board.get() {
            return Ok(lease.place.offset);
        }
        let shape = Board::place(0);
        let (slots, lease) = home.arena.lease(shape.count, shape.stride)?;
        let (board, lease) = self.board.get_or_init(|| (Board(slots), lease));
        self.publish(board, &state);
        Ok(lease.place.offset)
    }

    fn publish(&self, board: &Board, state: &State) {
        board.set_armed(state.armed);
        board.set_room(board.next_ticket(), state.room());
    }

    /// From now on the lane's completions are counted and gathered.
    pub fn join(&self, lane: &Arc<Lane>, receives: bool) -> Result<()> {
        let mut state = locked(&self.state);
        state.reserve()?;
        state.lanes.resize_with(GROUPS, Vec::new);
        // What an earlier connection left behind must not count for this one.
        self.gather(&mut state);
        if self.has_channel && state.waker.is_none() {
            state.waker = Some(Waker::new(self.kernel, self.handle, &self.watch)?);
        }
        state.lanes[board::group(lane.qp.qp_num)].push((lane.clone(), receives));
        state.lane_count += 1;
        Ok(())
    }

    /// Gathers the last messages of a lane that has ended, and forgets it.
    pub fn leave(&self, lane: &Arc<Lane>) {
        let mut state = self.gathered_from(lane);
        let Some(group) = state.lanes.get_mut(board::group(lane.qp.qp_num)) else {
            return;
        };
        if let Some(position) = group
            .iter()
            .position(|(member, _)| Arc::ptr_eq(member, lane))
        {
            group.swap_remove(position);
            state.lane_count -= 1;
        }
        if state.lane_count == 0 {
            // It would keep the program from destroying the CQ.
            self.await_waker(&mut state);
            state.waker = None;
            state.lanes = Vec::new();
        }
    }

    /// Gathers, including what the lane's sender has delivered and not yet announced.
    pub fn gather_from(&self, lane: &Lane) {
        drop(self.gathered_from(lane));
    }

    fn gathered_from(&self, lane: &Lane) -> MutexGuard<'_, State> {
        let mut state = locked(&self.state);
        if state.lane_count != 0 {
            state.unfinished |= 1 << board::group(lane.qp.qp_num);
            self.gather(&mut state);
        }
        state
    }

    /// Gathers if a sender has announced something.
    pub fn gather_news(&self) {
        if self.board.get().is_some_and(|(board, _)| board.has_news())
            || self.holds_some.load(Acquire)
        {
            let mut state = locked(&self.state);
            if state.lane_count != 0 {
                self.collect(&mut state);
                self.conclude_and_unlock(state);
            }
        }
    }

    /// Completes a request that took the direct path.
    #[inline]
    pub fn complete(&self, completion: Completion) {
        let mut state = locked(&self.state);
        self.collect(&mut state);
        state.ready.push(0, completion);
        state.ready.events |= ANY;
        self.conclude_and_unlock(state);
    }

    /// The thread that an event wakes goes straight for the lock, often on this very processor.
    #[inline]
    fn conclude_and_unlock(&self, mut state: MutexGuard<'_, State>) {
        let _rung_last = self.conclude(&mut state);
        drop(state);
    }

    #[inline]
    fn gather(&self, state: &mut State) {
        self.collect(state);
        self.conclude(state);
    }

    #[inline]
    fn collect(&self, state: &mut State) {
        // Ordered before the stores that empty the sources, for `is_empty`.
        self.holds_some.store(true, Relaxed);
        // Only messages with earlier tickets are gathered. Whatever came before one of those, by
        // either path, is in the news or in the kernel's ring by the time they are read.
        let board = self.board.get().map(|(board, _)| board);
        let (limit, news) = board.map_or((0, 0), |board| (board.next_ticket(), board.take_news()));
        let State {
            ring,
            lanes,
            ready,
            waker,
            awaited,
            unfinished,
            ..
        } = state;
        // A ring that cannot be mapped after a resize is reported when a poll finds nothing else.
        let _ = ring.recover();
        let _ = ring.take(usize::MAX, |_, completion| match waker {
            Some(waker) if waker.qp_num == completion.qp_num => {
                *awaited = awaited.saturating_sub(1)
            }
            _ => {
                let mut group = lanes
                    .get(board::group(completion.qp_num))
                    .into_iter()
                    .flatten();
                ready.follow(
                    completion,
                    group.find(|(lane, _)| lane.qp.qp_num == completion.qp_num),
                );
            }
        });

        let Some(board) = board else { return };
        // The second test keeps garbage on the board from holding a message back for ever.
        let is_early = |message: &Message| {
            is_before(message.ticket, limit) || !is_before(message.ticket, board.next_ticket())
        };
        let (mut groups, start, mut sources) =
            (news | std::mem::take(unfinished), ready.entries.len(), 0);
        while groups != 0 {
            let group = groups.trailing_zeros();
            groups &= groups - 1;
            for (lane, _) in lanes
                .get(group as usize)
                .into_iter()
                .flatten()
                .filter(|(_, receives)| *receives)
            {
                *unfinished |= u64::from(ready.gather(lane, is_early)) << group;
                sources += 1;
            }
        }
        if sources > 1 && ready.entries.len() > start + 1 {
            ready.entries.make_contiguous()[start..]
                .sort_unstable_by_key(|(ticket, _)| ticket.wrapping_sub(limit) as i32);
        }
    }

    #[inline]
    fn conclude(&self, state: &mut State) -> Option<Doorbell> {
        let answered = std::mem::take(&mut state.ready.events) & state.armed;
        let doorbell = match answered != 0 || state.ready.overflowed {
            // The program can do nothing about a failure, which means that the device is gone.
            true => self.raise_events(state, answered).unwrap_or(None),
            false => None,
        };
        self.board
            .get()
            .inspect(|(board, _)| board.set_room(board.next_ticket(), state.room()));
        self.holds_some.store(
            !state.ready.entries.is_empty() || state.unfinished != 0,
            Release,
        );
        doorbell
    }

    #[cold]
    fn raise_events(&self, state: &mut State, answered: u32) -> Result<Option<Doorbell>> {
        state.armed &= !answered;
        self.board
            .get()
            .inspect(|(board, _)| board.set_armed(state.armed));
        let overflowed = std::mem::take(&mut state.ready.overflowed) && !state.overflow_reported;
        if overflowed && state.lane_count != 0 && state.waker.is_none() {
            state.waker = Some(Waker::new(self.kernel, self.handle, &self.watch)?);
        }
        let Some(waker) = &mut state.waker else {
            return Ok(None);
        };
        // A flush is not solicited.
        if answered == SOLICITED || answered == ANY | SOLICITED {
            self.watch.arm(false)?;
        }
        if overflowed {
            state.overflow_reported = true;
            waker.flood(state.ready.capacity as u32)?;
        } else if answered != 0 {
            let doorbell = waker.post()?;
            state.awaited += 1;
            return Ok(Some(doorbell));
        }
        Ok(None)
    }

    /// The waker's entry stands in for a direct completion. Waiting for it before that one is
    /// polled keeps it from taking the program's room, and from answering a later arming.
    #[inline]
    fn await_waker(&self, state: &mut State) {
        if state.awaited != 0 {
            wait::until(wait::LONG, || {
                self.gather(state);
                state.awaited == 0
            });
            state.awaited = 0;
        }
    }
}

impl State {
    fn room(&self) -> u32 {
        self.ready.capacity.saturating_sub(self.ready.entries.len()) as u32
    }

    /// So that gathering never allocates.
    fn reserve(&mut self) -> Result<()> {
        Ok(self.ready.entries.try_reserve_exact(self.room() as usize)?)
    }
}

impl CqWatch for Arc<Cq> {
    #[inline]
    fn is_empty(&self) -> bool {
        // In the order in which completions move.
        self.watch.is_empty()
            && !self.board.get().is_some_and(|(board, _)| board.has_news())
            && !self.holds_some.load(Acquire)
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        let mut state = locked(&self.state);
        // What has come already answers the last arming, not this one.
        if state.lane_count != 0 {
            self.gather(&mut state);
            self.await_waker(&mut state);
        }
        self.watch.arm(solicited_only)?;
        if self.has_channel {
            state.armed |= if solicited_only { SOLICITED } else { ANY };
            self.board
                .get()
                .inspect(|(board, _)| self.publish(board, &state));
        }
        if state.lane_count != 0 {
            self.gather(&mut state);
        }
        Ok(())
    }
}

impl CompletionRing for Arc<Cq> {
    #[inline]
    fn take(&mut self, limit: usize, mut sink: impl FnMut(usize, Completion)) -> Result<usize> {
        let mut state = locked(&self.state);
        if state.lane_count != 0 {
            self.gather(&mut state);
            self.await_waker(&mut state);
        }
        let count = limit.min(state.ready.entries.len());
        if count == 0 {
            state.ring.recover()?;
            let limit = if state.lane_count == 0 { limit } else { 0 };
            return state.ring.take(limit, sink);
        }
        state
            .ready
            .entries
            .drain(..count)
            .enumerate()
            .for_each(|(position, (_, entry))| sink(position, entry));
        state.overflow_reported = false;
        self.conclude(&mut state);
        Ok(count)
    }

    fn purge(&mut self, qp_num: u32) {
        let mut state = locked(&self.state);
        state.ring.purge(qp_num);
        state
            .ready
            .entries
            .retain(|(_, completion)| completion.qp_num != qp_num);
        self.conclude(&mut state);
    }

    fn resize(&mut self, entries: u32) -> Result<u32> {
        let mut state = locked(&self.state);
        if state.lane_count != 0 {
            self.gather(&mut state);
        }
        let count = state.ready.entries.len();
        require!(
            entries as usize >= count,
            EINVAL,
            "cqe is {entries}, but the CQ holds {count} completions"
        );
        let capacity = state.ring.resize(entries)?;
        state.ready.capacity = capacity as usize;
        // Without the reserve, the queue grows as it fills.
        _ = state.lane_count != 0 && state.reserve().is_ok();
        self.conclude(&mut state);
        Ok(capacity)
    }
}
