//! The rings against a model of the kernel's side.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::bad_buffer::BufferCheck;
use super::completion::Completions;
use super::doorbell::Requester;
use super::large::Pacer;
use super::queue::Queue;
use super::receive::Receives;
use super::resizable::Resizable;
use super::send::{SendState, Sends};
use super::wqe::{self, SendQueue};
use crate::abi::rxe::{self, MapInfo, SendHead, Transfer, queue::*};
use crate::abi::sys::*;
use crate::abi::verbs::{Completion, Sge};
use crate::driver::{CompletionRing, DriverCq, Published, ReceiveRing, SendRing};
use crate::error::Errno;
use crate::kernel::CqSpec;
use crate::regions::Regions;
use crate::testing::{FakeDevice, request, seeded};

const LOG2_STRIDE: u32 = 9;

/// Lays out ring `number` of the device as the kernel would, with both indices at `start`.
fn new_ring(device: &FakeDevice, number: u64, slots: u32, start: u32) -> MapInfo {
    let info = MapInfo {
        offset: number << 16,
        size: DATA as u32 + (slots << LOG2_STRIDE),
        pad: 0,
    };
    let header = device.kernel().map::<DATA>(info.offset, DATA).unwrap();
    header
        .header::<LOG2_ELEM_SIZE>()
        .store(LOG2_STRIDE, Relaxed);
    header.header::<INDEX_MASK>().store(slots - 1, Relaxed);
    header.header::<PRODUCER>().store(start % slots, Relaxed);
    header.header::<CONSUMER>().store(start % slots, Relaxed);
    info
}

fn new_queue<const FIXED: usize>(device: &FakeDevice, slots: u32, start: u32) -> Queue<FIXED> {
    Queue::map(device.kernel(), new_ring(device, 0, slots, start)).unwrap()
}

fn new_sends(
    device: &FakeDevice,
    queue: SendQueue,
    qp_type: u32,
    release: (u32, u32),
) -> (Sends, triomphe::Arc<SendState>) {
    let (requester, shared) = (
        Requester::of(release, || false),
        triomphe::Arc::<SendState>::default(),
    );
    let sends = Sends::new(
        device.kernel(),
        queue,
        pacer(),
        qp_type,
        requester,
        shared.clone(),
        BufferCheck {
            regions: Regions::new(false).into(),
            pd: 0,
        },
    );
    (sends.unwrap(), shared)
}

fn pacer() -> Pacer {
    Pacer::unthrottled(Default::default())
}

/// Takes the oldest entry of a ring, as its consumer.
fn consume<const FIXED: usize, T>(
    queue: &Queue<FIXED>,
    read: impl FnOnce(crate::ring::Slot<'_, FIXED>) -> T,
) -> Option<T> {
    let (_, consumer) = queue.incoming();
    (!queue.is_empty()).then(|| {
        let value = read(queue.slot(consumer.get()));
        consumer.advance(queue.wrap(consumer.get() + 1));
        value
    })
}

/// Adds a completion, as the kernel does. False if the ring is full.
fn produce(queue: &Queue<48>, completion: Completion) -> bool {
    let (producer, consumer) = queue.outgoing();
    let room = queue.distance(consumer.get(), producer.get()) < queue.capacity();
    if room {
        queue.slot(producer.get()).write::<0, _>(completion);
        producer.advance(queue.wrap(producer.get() + 1));
    }
    room
}

fn completions(device: &FakeDevice, queue: &Queue<48>) -> (Completions, impl DriverCq + use<>) {
    Completions::new(
        device.kernel(),
        &CqSpec::default(),
        queue.clone(),
        Default::default(),
    )
    .unwrap()
}

fn shape() -> impl Strategy<Value = (u32, u32)> {
    ((0..5_u32).prop_map(|log2| 1 << log2), 0..16_u32)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn receives_come_out_in_order_until_the_ring_is_full((slots, start) in shape(), steps: Vec<Option<(u64, [u16; 2])>>) {
        let device = FakeDevice::new();
        let queue = new_queue(&device, slots, start);
        let (mut ring, mut model) = (Receives::new(queue.clone(), pacer(), IBV_QPT_UC, 2), VecDeque::new());
        for step in steps {
            let Some((wr_id, lengths)) = step else {
                let read = |entry: crate::ring::Slot<'_, 40>| (entry.read::<0, u64>(), entry.read::<16, Transfer>().resid);
                prop_assert_eq!(consume(&queue, read), model.pop_front());
                continue;
            };
            let sges = lengths.map(|length| Sge { addr: 1, length: length.into(), lkey: 2 });
            let length = sges[0].length + sges[1].length;
            let expected = if model.len() < slots as usize - 1 { Ok(model.is_empty()) } else { Err(Errno::ENOMEM) };
            prop_assert_eq!(ring.push(wr_id, &sges, length).map_err(|error| error.errno), expected);
            if expected.is_ok() {
                model.push_back((wr_id, length));
            }
        }
    }

    /// Each step stages some sends, publishes or discards them, and lets the kernel take some.
    #[test]
    fn the_kernel_sees_exactly_the_published_sends(
        (slots, start) in shape(),
        steps in prop::collection::vec((1..6_u64, any::<bool>(), 0..6_usize), 0..40),
    ) {
        let device = FakeDevice::new();
        let queue = new_queue(&device, slots, start);
        let (mut ring, mut model) = (new_sends(&device, queue.clone(), IBV_QPT_RC, (6, 12)).0, VecDeque::new());
        for (round, (count, publish, taken)) in (0..).zip(steps) {
            let mut staged = Vec::new();
            for wr_id in round * 10..round * 10 + count {
                let room = model.len() + staged.len() < slots as usize - 1;
                prop_assert_eq!(ring.begin(&request(wr_id, IBV_WR_SEND)).is_ok(), room);
                if room {
                    ring.finish();
                    staged.push(wr_id);
                }
            }
            if publish && !staged.is_empty() {
                // The model leaves every state at `posted`, as a flush does.
                let expected = if model.is_empty() { Published::NeedDoorbell } else { Published::Running };
                prop_assert_eq!(ring.publish().unwrap(), expected);
                model.extend(staged);
            } else {
                ring.discard();
            }
            for _ in 0..taken {
                prop_assert_eq!(consume(&queue, |entry| entry.read::<0, u64>()), model.pop_front());
            }
        }
    }

    /// Each step posts a request that may be a read and may be fenced, or completes the oldest.
    #[test]
    fn a_fence_stays_exactly_while_a_read_is_ahead((slots, start) in shape(), steps: Vec<Option<(bool, bool)>>) {
        let device = FakeDevice::new();
        let queue = new_queue(&device, slots, start);
        let ((mut ring, shared), mut model) = (new_sends(&device, queue.clone(), IBV_QPT_RC, (6, 12)), VecDeque::new());
        for step in steps {
            if let Some((is_read, is_fenced)) = step {
                let mut request = request(0, if is_read { IBV_WR_RDMA_READ } else { IBV_WR_SEND });
                request.flags = if is_fenced { IBV_SEND_FENCE } else { 0 };
                if ring.begin(&request).is_ok() {
                    ring.finish();
                    ring.publish().unwrap();
                    model.push_back((is_read, is_fenced));
                }
            } else {
                consume(&queue, |_| model.pop_front());
            }
            shared.fences.lift(&queue);
            let (mut read_ahead, mut any_fenced, mut read_behind) = (false, false, false);
            for (slot, &(is_read, is_fenced)) in queue.outstanding().zip(&model) {
                prop_assert_eq!(wqe::head(slot).send_flags == IBV_SEND_FENCE, is_fenced && read_ahead);
                any_fenced |= is_fenced && read_ahead;
                read_behind |= any_fenced && is_read;
                read_ahead |= is_read;
            }
            prop_assert!((read_behind..=any_fenced).contains(&shared.fences.may_deadlock()));
            prop_assert_eq!(shared.fences.remain(), any_fenced);
        }
    }

    #[test]
    fn inline_parts_lie_end_to_end(parts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..6)) {
        let (device, expected) = (FakeDevice::new(), parts.concat());
        let mut ring = new_sends(&device, new_queue(&device, 4, 0), IBV_QPT_RC, (6, 12)).0;
        ring.begin(&request(1, IBV_WR_SEND)).unwrap();
        ring.set_inline(parts.iter().map(Vec::as_slice), expected.len() as u32).unwrap();
        let whole = Queue::<512>::map(device.kernel(), new_ring(&device, 0, 4, 0)).unwrap();
        let entry = whole.slot(0);
        prop_assert_eq!(entry.read::<0, SendHead>().send_flags, IBV_SEND_INLINE);
        prop_assert_eq!(entry.read::<{ rxe::send::TRANSFER }, Transfer>().resid as usize, expected.len());
        prop_assert_eq!(&entry.read::<{ rxe::send::DATA }, [u8; 128]>()[..expected.len()], &expected[..]);
    }

    /// Each step adds a completion of one of three QPs, polls, or purges a QP.
    #[test]
    fn completions_keep_their_order_through_purges(
        (slots, start) in shape(),
        steps in prop::collection::vec((0..8_u32, 0..3_u32), 0..120),
    ) {
        let device = FakeDevice::new();
        let queue = new_queue(&device, slots, start);
        let ((mut ring, watch), mut model) = (completions(&device, &queue), VecDeque::new());
        for (wr_id, (action, number)) in (0..).zip(steps) {
            let completion = Completion { wr_id, qp_num: number, ..Default::default() };
            if action == 0 {
                ring.purge(number);
                model.retain(|kept: &Completion| kept.qp_num != number);
            } else if action == 1 {
                let mut taken = Vec::new();
                ring.take(number as usize, |completion| taken.push(completion)).unwrap();
                prop_assert_eq!(taken, model.drain(..model.len().min(number as usize)).collect::<Vec<_>>());
            } else if produce(&queue, completion) {
                model.push_back(completion);
            }
            prop_assert_eq!(watch.is_empty(), model.is_empty());
        }
    }

    /// `unmappable` says how many of the kernel's next rings cannot be mapped at first.
    #[test]
    fn entries_survive_a_resize_whatever_fails(start in 0..8_u32, held in 0..8_u64, entries in 1..40_u32, unmappable in 0..3_u32) {
        let device = FakeDevice::new();
        let kernels = RefCell::new(new_queue::<48>(&device, 8, start));
        let mut ours = Resizable::new(kernels.borrow().clone());
        for wr_id in 0..held {
            prop_assert!(produce(&kernels.borrow(), Completion { wr_id, ..Default::default() }), "there is room");
        }
        let (rings, spoiled) = (Cell::new(0), RefCell::new(Vec::new()));
        let result = ours.resize(device.kernel(), entries, |entries| {
            require!(u64::from(entries) >= held, EINVAL, "too small");
            rings.set(rings.get() + 1);
            let info = new_ring(&device, rings.get().into(), (entries + 1).next_power_of_two(), 0);
            let new = Queue::map(device.kernel(), info)?;
            while consume(&kernels.borrow(), |entry| produce(&new, entry.read::<0, _>())).is_some() {}
            kernels.replace(new);
            if rings.get() <= unmappable {
                let header = device.kernel().map::<DATA>(info.offset, DATA)?;
                header.header::<LOG2_ELEM_SIZE>().store(0, Relaxed);
                spoiled.borrow_mut().push(header);
            }
            Ok(info)
        });
        let accepted = u64::from(entries) >= held;
        prop_assert_eq!(result.ok(), (accepted && unmappable == 0).then(|| (entries + 1).next_power_of_two() - 1));
        prop_assert_eq!(ours.recover().is_err(), accepted && unmappable == 2);
        for header in spoiled.take() {
            header.header::<LOG2_ELEM_SIZE>().store(LOG2_STRIDE, Relaxed);
        }
        let queue = ours.recover().unwrap();
        let found: Vec<_> = std::iter::from_fn(|| consume(queue, |entry| entry.read::<0, u64>())).collect();
        prop_assert_eq!(found, (0..held).collect::<Vec<_>>());
    }
}

#[test]
fn the_doorbell_is_left_out_only_behind_an_unfinished_entry_on_a_proven_kernel() {
    for (release, qp_type, state, expected) in [
        ((6, 12), IBV_QPT_RC, 0_u32, Published::Running),
        ((7, 2), IBV_QPT_RC, 1, Published::Running),
        ((7, 2), IBV_QPT_RC, 2, Published::NeedDoorbell),
        ((6, 12), IBV_QPT_RC, 4, Published::NeedDoorbell),
        ((6, 12), IBV_QPT_UC, 0, Published::NeedDoorbell),
        ((7, 3), IBV_QPT_RC, 0, Published::NeedDoorbell),
        ((6, 1), IBV_QPT_RC, 0, Published::NeedDoorbell),
        ((5, 10), IBV_QPT_RC, 0, Published::NeedDoorbell),
    ] {
        let device = FakeDevice::new();
        let queue = new_queue(&device, 8, 7);
        let mut ring = new_sends(&device, queue.clone(), qp_type, release).0;
        let mut post = || {
            ring.begin(&request(0, IBV_WR_SEND)).unwrap();
            ring.finish();
            ring.publish().unwrap()
        };
        assert_eq!(post(), Published::NeedDoorbell);
        queue
            .slot(7)
            .write::<{ rxe::send::PROGRESS }, _>([0, state]);
        assert_eq!(post(), expected, "Linux {release:?}, state {state}");
    }
}

#[test]
fn a_send_with_invalidate_gets_the_flag_that_libibverbs_defines() {
    let device = FakeDevice::new();
    let queue = new_queue(&device, 4, 0);
    produce(
        &queue,
        Completion {
            wc_flags: IBV_WC_GRH | 4,
            ..Default::default()
        },
    );
    let mut flags = 0;
    completions(&device, &queue)
        .0
        .take(1, |completion| flags = completion.wc_flags)
        .unwrap();
    assert_eq!(flags, IBV_WC_WITH_INV);
}

#[test]
fn a_backported_driver_is_known_by_its_atomic_write() {
    assert_eq!(Requester::of((5, 14), || true), Requester::Unproven);
    assert_eq!(
        Requester::of((5, 15), || false),
        Requester::IgnoresFailedQps
    );
}

#[test]
fn a_ring_that_does_not_fit_its_mapping_is_refused() {
    let device = FakeDevice::new();
    let info = new_ring(&device, 0, 8, 0);
    assert!(
        Queue::<48>::map(
            device.kernel(),
            MapInfo {
                size: info.size - 1,
                ..info
            }
        )
        .is_err()
    );
    assert!(Queue::<1024>::map(device.kernel(), info).is_err());
}
