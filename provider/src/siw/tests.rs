//! The rings against a model of the kernel's side.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;
use triomphe::Arc;

use super::completion::{Completions, SharedCq};
use super::queue::{Flusher, WorkQueue};
use super::receive::Receives;
use super::send::Sends;
use crate::abi::siw::{CONTROL, CompletionControl, CqResponse, EntryControl, completion};
use crate::abi::sys::*;
use crate::driver::{CompletionRing, DriverCq, Published, ReceiveRing, SendRing};
use crate::kernel::Kernel;
use crate::ring::Slots;
use crate::testing::{FakeDevice, request, seeded};

const CQ_KEY: u64 = 1 << 16;

fn new_cq(device: &FakeDevice, num_cqe: u32) -> Arc<SharedCq> {
    Arc::new(
        SharedCq::map(
            device.kernel(),
            &CqResponse {
                cq_id: 0,
                num_cqe,
                cq_key: CQ_KEY,
            },
        )
        .unwrap(),
    )
}

fn drain(cq: &Arc<SharedCq>, limit: usize) -> Vec<(u64, u32)> {
    let mut taken = Vec::new();
    Completions::new(cq.clone())
        .take(limit, |completion| {
            taken.push((completion.wr_id, completion.qp_num))
        })
        .unwrap();
    taken
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn receives_fill_the_ring_and_are_flushed_in_order(log2 in 0..4_u32, start in u32::MAX - 8.., steps: Vec<bool>) {
        let (device, slots) = (FakeDevice::new(), 1 << log2);
        let (kernel, cq) = (device.kernel(), new_cq(&device, 64));
        let queue = WorkQueue::map(kernel, 0, slots, Some(Flusher { kernel, pd: 0, qp_num: 7, cq_handle: 0, cq: cq.clone() })).unwrap();
        queue.published.store(start, Relaxed);
        let (mut ring, mut model, mut kernel_index) = (Receives::new(queue.clone()), VecDeque::new(), start);
        for (wr_id, post) in (0..).zip(steps) {
            if post {
                let expected = (model.len() < slots as usize).then_some(model.is_empty());
                prop_assert_eq!(ring.push(wr_id, &[], 0).ok(), expected);
                model.extend(expected.map(|_| (wr_id, 7)));
            } else if let Some((expected, _)) = model.pop_front() {
                prop_assert_eq!(queue.slots.slot(kernel_index).read::<0, u64>(), expected);
                queue.set_control(kernel_index, EntryControl::default());
                kernel_index = kernel_index.wrapping_add(1);
            }
        }
        queue.closed.store(true, Relaxed);
        queue.flush(std::iter::empty()).unwrap();
        ring.push(1000, &[], 0).unwrap();
        model.push_back((1000, 7));
        prop_assert_eq!(drain(&cq, 100), Vec::from(model));
    }

    /// Each step adds a completion of one of three QPs, polls, or purges a QP.
    #[test]
    fn completions_keep_their_order_through_purges(log2 in 0..4_u32, steps in prop::collection::vec((0..6_u32, 0..3_u32), 0..120)) {
        let (device, slots) = (FakeDevice::new(), 1_u32 << log2);
        let cq = new_cq(&device, slots);
        let kernels = Slots::<0, 32>::new(device.kernel().map(CQ_KEY, 4096).unwrap(), slots, 32).unwrap();
        let (mut model, mut kernel_index) = (VecDeque::new(), 0);
        for (wr_id, (action, number)) in (0_u64..).zip(steps) {
            let entry = kernels.slot(kernel_index);
            if action == 0 {
                Completions::new(cq.clone()).purge(number);
                model.retain(|&(_, qp_num)| qp_num != number);
            } else if action == 1 {
                prop_assert_eq!(drain(&cq, number as usize), model.drain(..model.len().min(number as usize)).collect::<Vec<_>>());
            } else if model.len() < slots as usize {
                prop_assert_eq!(entry.read::<CONTROL, CompletionControl>().flags, 0);
                entry.write::<0, _>(wr_id);
                entry.write::<{ completion::QP_ID }, _>(u64::from(number));
                entry.write::<CONTROL, _>(CompletionControl { flags: 1, opcode: 0, status: 0, bytes: 0 });
                kernel_index += 1;
                model.push_back((wr_id, number));
            }
            prop_assert_eq!(cq.is_empty(), model.is_empty());
        }
    }
}

#[test]
fn sends_are_hidden_until_published_and_taken_back_when_refused() {
    let device = FakeDevice::new();
    let queue = WorkQueue::map(device.kernel(), 0, 4, None).unwrap();
    // With no descriptor, every doorbell is refused.
    let mut ring = Sends::new(Kernel::new(-1, 0), 0, queue.clone(), true);
    let stage = |ring: &mut Sends| ring.begin(&request(1, IBV_WR_SEND)).map(|()| ring.finish());
    (0..4).for_each(|_| stage(&mut ring).unwrap());
    assert!(stage(&mut ring).is_err());
    assert!((0..4).all(|index| !queue.is_waiting(index)));
    assert!(ring.publish().is_err());
    assert!((0..4).all(|index| !queue.is_waiting(index)));

    // Behind an entry that the kernel has yet to take, no doorbell is needed.
    queue.set_control(
        3,
        EntryControl {
            flags: 1,
            ..Default::default()
        },
    );
    stage(&mut ring).unwrap();
    assert_eq!(ring.publish().unwrap(), Published::Running);
    assert_eq!(
        u32::from(queue.control(0).flags),
        SIW_WQE_VALID | SIW_WQE_SIGNALLED
    );
}
