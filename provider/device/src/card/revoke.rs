//! Ends the turns that programs are taking, without their help.

use std::time::{Duration, Instant};

use ferroce_engine::cq::Subring;
use ferroce_engine::sync::{Consumer, ConsumerWord, Phase, Turn};
use ferroce_engine::turn_slot::{DEVICE, TURN_SLOTS, TurnSlot, of_holder};

use super::{Card, Context, Cq};
use crate::os::thread;

impl Context {
    fn turn_slots(&self) -> impl Iterator<Item = usize> + use<> {
        let in_use = self.turn_slots_in_use.get();
        (0..TURN_SLOTS).filter(move |turn_slot| in_use >> turn_slot & 1 != 0)
    }

    fn turn_slot(&self, number: usize) -> &TurnSlot {
        &self.arena().turn_slots().slots[number]
    }

    /// Whether the last process to take this slot has ended, while a relative keeps the context.
    fn has_died_in(&self, turn_slot: &TurnSlot) -> bool {
        let space = self.space(|space| space.id == turn_slot.space.get());
        space.is_none_or(|space| !space.is_alive())
    }
}

/// Waits for a copy whose pieces were spoiled. If it has started it runs to its end; and a thread
/// that is asleep, stopped or running its own code has not started it, or is past it.
fn await_copy(context: &Context, turn_slot: &TurnSlot, revoked: Turn) {
    let (start, mut first_user_time) = (Instant::now(), None);
    while turn_slot.turn.get() == revoked {
        if start.elapsed() < Duration::from_micros(50) {
            std::hint::spin_loop();
            continue;
        }
        let space = context.space(|space| space.id == turn_slot.space.get());
        let its_own =
            space.is_some_and(|space| thread::belongs_to(turn_slot.thread.get(), space.pid));
        let Some(thread) = thread::look_at(turn_slot.thread.get()).filter(|_| its_own) else {
            return;
        };
        if !thread.may_be_in_a_copy
            || thread.user_time > *first_user_time.get_or_insert(thread.user_time) + 2
        {
            return;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
}

impl Card {
    fn revoke_turn_slot(&self, context: &Context, number: usize) {
        let turn_slot = context.turn_slot(number);
        let turn = turn_slot.turn.revoke();
        match turn.phase() {
            Phase::Idle | Phase::Planning | Phase::Revoked => {}
            Phase::Copying => {
                context.arena().turn_slots().scratch[number].local.spoil();
                await_copy(context, turn_slot, turn.at(Phase::Revoked));
            }
            Phase::Committed => {
                let Some(commit) = turn_slot.recorded(turn) else {
                    return;
                };
                let responder = self.contexts.get(&commit.context);
                let visited = responder.filter(|it| it.visitors.borrow().contains(&context.id));
                let handle = visited.and_then(|responder| commit.finish(responder.arena()));
                if let Some(cq) = handle.and_then(|handle| self.objects.find::<Cq>(handle)) {
                    cq.record.notify.fire(true);
                    cq.deliver_events();
                }
            }
        }
    }

    /// Each context that can have a turn on this one's memory.
    fn executors<'a>(&'a self, context: &'a Context) -> Vec<&'a Context> {
        let visitors = context.visitors.borrow();
        let others = visitors
            .iter()
            .filter(|&&id| id != context.id)
            .filter_map(|id| self.contexts.get(id));
        others.map(|it| &**it).chain([context]).collect()
    }

    /// Once this returns, every turn on the context has seen what was withdrawn before the call.
    pub(super) fn revoke_turns(&self, context: &Context) {
        for executor in self.executors(context) {
            executor
                .turn_slots()
                .for_each(|number| self.revoke_turn_slot(executor, number));
        }
    }

    /// Takes a receive queue or a lock from whoever holds it. Only a client that keeps writing
    /// garbage makes this fail.
    pub(super) fn seize(&self, word: &ConsumerWord) -> Option<Consumer> {
        (0..1000).find_map(|_| {
            let found = word.get();
            let (context, number) = of_holder(found.holder());
            if let Some(context) = self.contexts.get(&context) {
                self.revoke_turn_slot(context, number);
            }
            let held = Consumer::new(found.index(), DEVICE, 0);
            word.replace(found, held).then_some(held)
        })
    }

    /// Frees the turn slot of a process that died in its turn. False if it lives.
    pub(super) fn clear_if_dead(&self, context: &Context, number: usize) -> bool {
        let turn_slot = context.turn_slot(number);
        let turn = turn_slot.turn.get();
        if !context.has_died_in(turn_slot) || turn_slot.turn.get() != turn {
            return false;
        }
        self.revoke_turn_slot(context, number);
        if let Some(commit) = turn_slot
            .recorded(turn)
            .filter(|_| turn.phase() == Phase::Committed)
            && let Some(responder) = self.contexts.get(&commit.context)
            && responder.visitors.borrow().contains(&context.id)
            && let Some(subring) = responder.arena().get::<Subring>(commit.subring)
        {
            subring.producer.tail.set(subring.tail.get());
        }
        if turn.phase() != Phase::Idle {
            turn_slot.turn.end(turn);
        }
        true
    }

    /// Lets freed memory be used again, unless a turn from before it was freed may yet write there.
    pub(super) fn reclaim(&self, context: &Context) {
        let is_over = |executor: &Context, number| {
            !matches!(
                executor.turn_slot(number).turn.get().phase(),
                Phase::Revoked | Phase::Committed
            ) || self.clear_if_dead(executor, number)
        };
        if context.heap.has_retired()
            && (self.executors(context).iter())
                .all(|it| it.turn_slots().all(|number| is_over(it, number)))
        {
            context.heap.reuse_retired();
        }
    }
}
