//! A program's turn for atomics: one copy reads their targets, and a second writes them back. What
//! makes that atomic is the lock of the responder's context, which the device takes too.

use ferroce_abi::sys::*;

use crate::arena::{U64, address_of};
use crate::execute::{End, Executor, Job, Outcome, Stop};
use crate::key::PRIVATE;
use crate::plan::{Direction, List, NO_REGION, Piece, Plan};
use crate::requester::Request;
use crate::sync::{Consumer, Phase};
use crate::turn_slot::{BATCH, DEVICE};

const WORD: u32 = 8;
/// Stands in a list until its place is known.
const NOWHERE: Piece = Piece {
    address: 0,
    length: 0,
    region: NO_REGION,
};

/// The word that an atomic changes, and the one that takes its old value.
#[derive(Clone, Copy)]
struct Operands {
    target: Piece,
    result: Piece,
}

/// The caller has begun the turn and holds the send queue, as for [`crate::execute::execute`].
pub fn execute(job: &mut Job<'_>, executor: &mut impl Executor) -> Outcome {
    let lock = &job.responder.arena.turn_slots().atomics;
    let found = lock.get();
    let held = Consumer::new(0, job.holder, job.turn.number());
    if found.holder() == DEVICE {
        return Outcome {
            stop: Stop::Declined,
            ..Outcome::BUSY
        };
    } else if found.holder() != Consumer::NOBODY || !lock.replace(found, held) {
        return Outcome::BUSY;
    }
    let mut all = [Operands {
        target: NOWHERE,
        result: NOWHERE,
    }; BATCH];
    let (count, mut stop) = gather(job, executor, &mut all);
    let all = all.get(..count).unwrap_or_default();
    if let Some(subring) = &mut job.send_subring {
        subring.take_tickets();
    }
    let done = if count == 0 {
        0
    } else {
        read_and_write(job, executor, all)
    };
    lock.replace(held, held.advanced(0, Consumer::NOBODY));
    if done < count {
        stop = if job.turn_slot.turn.get() == job.turn {
            Stop::Fault
        } else {
            Stop::Busy
        };
    }

    let signaled = requests(job).take(done).filter(|it| it.signaled).count() as u32;
    job.qp.send.consume(done as u32, done as u32, 0);
    let event = job.send_subring.as_mut().and_then(|subring| {
        let signaled = signaled.min(subring.staged);
        subring.publish(signaled);
        (signaled != 0).then(|| subring.notify(false))?
    });
    Outcome {
        stop,
        requests: done as u32,
        bytes: 0,
        cq_events: [event, None],
        srq_event: None,
    }
}

fn requests<'a>(job: &Job<'a>) -> impl Iterator<Item = Request<'a>> + use<'a> {
    let (arena, qp) = (job.arena, job.qp);
    let (ring, first) = (arena.ring(&qp.wqes), qp.send.consumer.get());
    (0..qp.send.waiting()).map_while(move |position| {
        Some(Request::new(
            arena,
            qp,
            ring.as_ref()?.at(first.wrapping_add(position)),
        ))
    })
}

/// Takes the oldest requests while they are atomics on different words.
fn gather(
    job: &mut Job<'_>,
    executor: &mut impl Executor,
    all: &mut [Operands; BATCH],
) -> (usize, Stop) {
    let mut count = 0;
    for request in requests(job) {
        if count == BATCH || !request.message.is_atomic() {
            return (count, Stop::More);
        }
        let Some(operands) = check(job, executor, &request) else {
            return (count, Stop::Declined);
        };
        if all[..count]
            .iter()
            .any(|it| it.target.address == operands.target.address)
        {
            return (count, Stop::More);
        }
        if let Some(subring) = job.send_subring.as_mut().filter(|_| request.signaled) {
            if let Err(full) = subring.reserve() {
                return (count, Stop::SendCq(full));
            }
            subring.stage(&request.completion(IBV_WC_SUCCESS));
        }
        all[count] = operands;
        count += 1;
    }
    (count, Stop::Empty)
}

/// None leaves the request to the device. Memory that is not private may have keys in other
/// contexts, under other locks.
fn check(job: &Job<'_>, executor: &mut impl Executor, request: &Request<'_>) -> Option<Operands> {
    let (message, mut result) = (&request.message, None);
    let first_word = |piece: Piece, span: Option<_>, start| {
        if start == 0
            && piece.length >= WORD
            && span.is_some_and(|it| executor.reaches(End::Requester, &it))
        {
            result = Some(Piece {
                length: WORD,
                ..piece
            });
        }
    };
    request.buffer(true, first_word).ok()?;
    let span = job.responder.atomic_target(message).ok()?;
    let allowed = job.qp.qp_type.get() == IBV_QPT_RC
        && span.key.flags.get() & PRIVATE != 0
        && executor.reaches(End::Responder, &span)
        && !job.receive_subring.has_message_for(span.address, WORD);
    Some(Operands {
        target: span.into(),
        result: result.filter(|_| allowed)?,
    })
}

/// Returns how many were made. Both copies use the same lists, so that the device spoils both at
/// once, and the results land in the first, since a store by this thread could not be stopped.
fn read_and_write(job: &mut Job<'_>, executor: &mut impl Executor, all: &[Operands]) -> usize {
    let (scratch, length) = (job.scratch, all.len() as u32 * WORD);
    let (mut local, mut remote) = (List::new(&scratch.local), List::new(&scratch.remote));
    local.push(Piece {
        address: address_of(&scratch.values),
        length,
        region: NO_REGION,
    });
    all.iter().for_each(|it| remote.push(it.target));
    local.close();
    remote.close();
    let write = Plan {
        direction: Direction::ToResponder,
        local,
        remote,
        length,
    };
    all.iter().for_each(|it| local.push(it.result));
    all.iter().for_each(|it| remote.push(it.target));
    local.close();
    remote.close();
    let read = Plan {
        direction: Direction::FromResponder,
        local,
        remote,
        length: 2 * length,
    };

    executor.prepare(&read);
    let Some(turn) = job.turn_slot.turn.advance(job.turn, Phase::Copying) else {
        return 0;
    };
    job.turn = turn;
    if executor.copy(&read) != read.length {
        return 0;
    }
    let Some(([guard, _], targets)) = write.remote.iovecs().split_first() else {
        return 0;
    };
    let mut any_changed = false;
    for ((request, value), [target, _]) in requests(job).zip(&scratch.values).zip(targets) {
        any_changed |= apply(&request, value) || {
            // Writing the same value back could undo a store by the responder's program.
            target.set(guard.get());
            false
        };
    }
    if any_changed {
        (executor.copy(&write) / WORD) as usize
    } else {
        all.len()
    }
}

/// False if the value stays as it is.
fn apply(request: &Request<'_>, value: &U64) -> bool {
    let old = value.get();
    value.set(request.atomic_result(old));
    value.get() != old
}
