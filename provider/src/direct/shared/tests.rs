use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::front::Front;
use super::gate::{Gate, MAY_READ, OPEN};
use super::held::{Held, NOBODY, Receive};
use super::keys::{ENTRIES, Keys, Known};
use super::record::{MESSAGE, Message, Record};
use super::seal::Secret;
use crate::abi::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_ON_DEMAND, IBV_ACCESS_REMOTE_WRITE};
use crate::abi::verbs::Sge;
use crate::direct::arena::{Arena, PeerArena, Place};
use crate::direct::os::{self, Span};
use crate::kernel::Region;
use crate::ring::Slots;

const SECRET: Secret = Secret([1, 2]);
const KEY: u32 = 0x1234;
const REGION: Region = Region {
    pd: 3,
    addr: 0x7000,
    length: 100,
    iova: 0x1000,
    access: IBV_ACCESS_LOCAL_WRITE,
};

fn slots<const HEAD: usize, const MIN: usize>(count: u32, stride: u32) -> Slots<HEAD, MIN> {
    Arena::new().unwrap().lease(count, stride).unwrap().0
}

fn front() -> Front {
    Front(slots(Front::PLACE.count, Front::PLACE.stride))
}

fn range(addr: u64, length: u32) -> Sge {
    Sge {
        addr,
        length,
        lkey: KEY,
    }
}

fn resolve(keys: &Keys, lkey: u32) -> Option<Span> {
    keys.resolve(
        &mut Known::default(),
        3,
        0,
        Sge {
            lkey,
            ..range(0x1000, 1)
        },
    )
}

#[test]
fn a_key_allows_only_its_range_rights_and_pd() {
    let (keys, known) = (front().keys(SECRET), &mut Known::default());
    keys.add(KEY, &REGION);
    let span = keys.resolve(known, 3, IBV_ACCESS_LOCAL_WRITE, range(0x1001, 99));
    assert_eq!(
        span,
        Some(Span {
            start: 0x7001,
            length: 99
        })
    );
    for outside in [
        range(0x1001, 100),
        range(0xfff, 1),
        range(u64::MAX, 2),
        range(0x7000, 1),
    ] {
        assert_eq!(keys.resolve(known, 3, 0, outside), None);
    }
    assert_eq!(keys.resolve(known, 4, 0, range(0x1000, 1)), None);
    assert_eq!(
        keys.resolve(known, 3, IBV_ACCESS_REMOTE_WRITE, range(0x1000, 1)),
        None
    );
    assert_eq!(resolve(&keys, KEY ^ 1), None);
}

#[test]
fn a_leaving_key_serves_only_accepted_messages() {
    let (keys, known) = (front().keys(SECRET), &mut Known::default());
    keys.add(KEY, &REGION);
    assert!(keys.resolve(known, 3, 0, range(0x1000, 1)).is_some());
    keys.remove(KEY, || {
        assert!(keys.resolve(known, 3, 0, range(0x1000, 1)).is_none());
        assert!(
            keys.resolve_accepted(known, 3, 0, range(0x1000, 1))
                .is_some()
        );
    });
    assert!(
        keys.resolve_accepted(known, 3, 0, range(0x1000, 1))
            .is_none()
    );
    keys.add(KEY, &Region { pd: 4, ..REGION });
    assert!(keys.resolve(known, 3, 0, range(0x1000, 1)).is_none());
}

#[test]
fn regions_that_do_not_fit_or_are_paged_on_demand_are_left_out() {
    let keys = front().keys(SECRET);
    let colliding: Vec<_> = (0..9).map(|n| KEY + ((n * ENTRIES) << 8)).collect();
    colliding.iter().for_each(|&key| keys.add(key, &REGION));
    keys.remove(colliding[0], || ());
    let found: Vec<_> = colliding
        .iter()
        .map(|&key| resolve(&keys, key).is_some())
        .collect();
    assert_eq!(
        found,
        [false, true, true, true, true, true, true, true, false]
    );
    keys.add(
        0x100,
        &Region {
            access: IBV_ACCESS_ON_DEMAND,
            ..REGION
        },
    );
    assert!(resolve(&keys, 0x100).is_none());
}

#[test]
fn a_revoked_turn_delivers_nothing() {
    let word = AtomicU64::new(OPEN);
    let gate = Gate(&word);
    assert!(gate.enter(OPEN | MAY_READ).is_none());
    assert!(gate.enter(OPEN).unwrap().deliver());
    gate.await_turn(|| panic!("there is no turn"));

    let (entered, has_entered) = std::sync::mpsc::channel();
    let (go_on, may_go_on) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let turn = gate.enter(OPEN).unwrap();
            entered.send(()).unwrap();
            may_go_on.recv().unwrap();
            assert!(!turn.deliver());
            assert!(gate.enter(OPEN).unwrap().deliver());
        });
        has_entered.recv().unwrap();
        let mut moves = 0;
        gate.await_turn(|| moves += 1);
        gate.await_turn(|| moves += 1);
        go_on.send(()).unwrap();
        assert_eq!(moves, 1);
    });
    assert_eq!(gate.delivered(), 2);
}

#[test]
fn held_receives_leave_in_order_as_the_counts_wrap() {
    let (held, receive) = (Held::new(slots(4, 64), SECRET), &mut Receive::default());
    held.start(3);
    let mut producer = 3;
    for id in 0..(1 << 20) + 10 {
        held.post(id, &[], 0);
        let to_kernel = id % 2 == 0;
        held.ask(to_kernel.into());
        assert_eq!(held.is_due(held.cursor()), to_kernel);
        let cursor = held.hold(held.cursor(), 17).unwrap();
        if id % 4099 < 2 {
            held.read(cursor, receive).unwrap();
            assert_eq!((receive.wr_id(), receive.number), (id, id));
        }
        if to_kernel {
            assert_eq!(
                held.kernel_slot(cursor.given),
                (64 * producer, (producer as u32 + 1) % 4)
            );
            producer = (producer + 1) % 4;
        }
        held.release(
            cursor,
            if to_kernel {
                cursor.after_giving()
            } else {
                cursor.after_taking()
            },
        );
    }
    let cursor = held.cursor();
    assert_eq!(
        (held.count(cursor), held.owed(cursor), cursor.holder),
        (0, 0, NOBODY)
    );
}

#[test]
fn a_seized_cursor_is_no_longer_the_senders() {
    let held = Held::new(slots(4, 64), SECRET);
    held.post(1, &[], 0);
    let senders = held.hold(held.cursor(), 17).unwrap();
    let owners = held.seize();
    held.release(senders, senders.after_taking());
    assert_eq!(held.cursor(), owners);
}

#[test]
fn a_peer_maps_only_an_arena_of_this_format_and_within_its_size() {
    use std::os::fd::AsRawFd;
    let arena = Arena::new().unwrap();
    let (own, lease) = arena.lease::<8, 8>(1, 8).unwrap();
    own.slot(0).word::<0>().store(7, Relaxed);
    let peer = PeerArena::open(os::this_thread(), arena.descriptor).unwrap();
    let seen = peer.map::<8, 8>(lease.place).unwrap();
    assert_eq!(seen.slot(0).word::<0>().load(Relaxed), 7);
    assert!(
        peer.map::<8, 8>(Place {
            count: 1024,
            ..lease.place
        })
        .is_err()
    );
    drop(lease);
    assert_eq!(seen.slot(0).word::<0>().load(Relaxed), 0);

    let other =
        nix::sys::memfd::memfd_create("ferroce-direct-0", nix::sys::memfd::MFdFlags::empty())
            .unwrap();
    assert!(PeerArena::open(os::this_thread(), other.as_raw_fd() as u32).is_err());
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_changed_bit_spoils_whatever_holds_an_address(bit in 0..64_u32, word in 0..7_usize, addr: u64) {
        let flip = |words: &[AtomicU64]| words[word % words.len().min(7)].fetch_xor(1 << bit, Relaxed);

        let (front, known) = (front(), &mut Known::default());
        let keys = front.keys(SECRET);
        keys.add(KEY, &REGION);
        flip(front.0.slot(KEY >> 8).words::<0>());
        prop_assert_eq!(keys.resolve(known, 3, 0, range(0x1000, 1)), None);

        let memory = slots(2, MESSAGE as u32);
        let (record, message) = (Record::new(memory.clone(), 0), Message { target: Some((addr, KEY)), ..Default::default() });
        record.write(SECRET, 5, &message);
        prop_assert_eq!(record.read(SECRET, 5), Some(message));
        prop_assert_eq!(record.read(SECRET, 7), None);
        prop_assert_eq!(Record::new(memory.clone(), 1 << 16).read(SECRET, 5), None);
        flip(memory.slot(5).words::<0>());
        prop_assert_eq!(record.read(SECRET, 5), None);

        let memory = slots(2, 64);
        let (held, receive) = (Held::new(memory.clone(), SECRET), &mut Receive::default());
        held.post(1, &[range(addr, 9)], 9);
        prop_assert!(held.read(held.cursor(), receive).is_some() && receive.sges().eq([range(addr, 9)]));
        flip(memory.slot(0).words::<0>());
        prop_assert!(held.read(held.cursor(), receive).is_none());
    }
}
