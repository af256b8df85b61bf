//! Reads completion entries, and arms the CQ through its shared page.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use triomphe::Arc;

use super::ownership::ownership;
use crate::abi::siw::{CompletionControl, CqResponse, completion::*};
use crate::abi::sys::*;
use crate::abi::verbs::Completion;
use crate::driver::{CompletionRing, DriverCq};
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::{Slot, Slots, compact, from_word, locked};

/// The `wr_id` of the hidden receive that wakes a sleeper: an arbitrary number that is no address.
pub const WAKE_UP_ID: u64 = 0x9d4f_e77a_0c31_b265;

pub struct SharedCq {
    slots: Slots<0, SIZE>,
    /// The index of the next CQE. Only the holder of the CQ's lock advances it, and does so before
    /// it frees a slot.
    consumer: AtomicU32,
    /// The flush errors that `flush` made.
    pub flushed: Mutex<VecDeque<Completion>>,
    pub has_flushed: AtomicBool,
}

impl SharedCq {
    pub fn map(kernel: Kernel, response: &CqResponse) -> Result<Self> {
        let mapping = kernel.map(
            response.cq_key,
            response.num_cqe as usize * SIZE + TRAILER_SIZE,
        )?;
        Ok(Self {
            slots: Slots::new(mapping, response.num_cqe, SIZE as u32)?,
            consumer: AtomicU32::new(0),
            flushed: Mutex::default(),
            has_flushed: AtomicBool::new(false),
        })
    }

    pub fn capacity(&self) -> u32 {
        self.slots.mask() + 1
    }

    fn notify_flags(&self) -> Option<&AtomicU32> {
        self.slots.mapping.word_at(self.capacity() as usize * SIZE)
    }

    pub fn is_armed(&self) -> bool {
        self.notify_flags()
            .is_some_and(|flags| flags.load(SeqCst) != 0)
    }

    fn is_filled(&self, index: u32) -> bool {
        filled(self.slots.slot(index)).is_some()
    }

    /// How many slots the kernel has filled. The caller holds the CQ's lock.
    fn count_filled(&self) -> u32 {
        let first = self.consumer.load(Relaxed);
        (0..self.capacity())
            .take_while(|&position| self.is_filled(first.wrapping_add(position)))
            .count() as u32
    }

    /// Removes up to `limit` of the kernel's CQEs, and drops those that only woke a sleeper.
    #[inline]
    fn take_from_ring(&self, limit: usize, mut sink: impl FnMut(Completion)) {
        let (slots, mut consumer, mut count) = (self.slots.view(), self.consumer.load(Relaxed), 0);
        while count < limit {
            let entry = slots.slot(consumer);
            let Some(control) = filled(entry) else { break };
            let (wr_id, qp_id) = (entry.read::<0, u64>(), entry.read::<QP_ID, u64>());
            consumer = consumer.wrapping_add(1);
            self.consumer.store(consumer, Relaxed);
            ownership(entry).set(0);
            if u32::from(control.status) != SIW_WC_WR_FLUSH_ERR || wr_id != WAKE_UP_ID {
                sink(translate(wr_id, qp_id as u32, control));
                count += 1;
            }
        }
    }
}

pub struct Completions {
    cq: Arc<SharedCq>,
    due: Option<DueFlushes>,
}

/// The first `count` flush errors come once the consumer index has reached `position`. So they
/// follow their QP's earlier CQEs, and a CQ that is never empty cannot keep them waiting.
#[derive(Clone, Copy)]
struct DueFlushes {
    position: u32,
    count: usize,
}

impl Completions {
    pub fn new(cq: Arc<SharedCq>) -> Self {
        Self { cq, due: None }
    }

    /// Takes CQEs and flush errors in their order, until no flush error waits. Returns how many.
    #[cold]
    fn take_with_flushes(&mut self, limit: usize, sink: &mut impl FnMut(Completion)) -> usize {
        let (cq, mut taken) = (&*self.cq, 0);
        let mut flushed = locked(&cq.flushed);
        while taken < limit && !flushed.is_empty() {
            let consumer = cq.consumer.load(Relaxed);
            let due = self.due.get_or_insert_with(|| DueFlushes {
                position: consumer.wrapping_add(cq.count_filled()),
                count: flushed.len(),
            });
            let mut next = None;
            if due.position.wrapping_sub(consumer) as i32 > 0 {
                cq.take_from_ring(1, |cqe| next = Some(cqe));
            }
            if next.is_none() {
                next = flushed.pop_front();
                due.count -= 1;
                self.due.take_if(|due| due.count == 0);
            }
            next.into_iter().for_each(&mut *sink);
            taken += 1;
        }
        cq.has_flushed.store(!flushed.is_empty(), Relaxed);
        taken
    }
}

impl CompletionRing for Completions {
    fn take(&mut self, mut limit: usize, mut sink: impl FnMut(Completion)) -> Result<()> {
        if self.cq.has_flushed.load(Relaxed) {
            limit -= self.take_with_flushes(limit, &mut sink);
        }
        self.cq.take_from_ring(limit, sink);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.cq
            .is_filled(self.cq.consumer.load(Relaxed).wrapping_sub(1))
    }

    fn purge(&mut self, qp_num: u32) {
        let cq = &*self.cq;
        let first = cq.consumer.load(Relaxed);
        let at = |position| first.wrapping_add(position);
        let dropped = compact(
            cq.count_filled(),
            |position| cq.slots.slot(at(position)),
            |entry| entry.read::<QP_ID, u64>() as u32 != qp_num,
        );
        cq.consumer.store(at(dropped), Relaxed);
        (0..dropped).for_each(|position| ownership(cq.slots.slot(at(position))).set(0));
        locked(&cq.flushed).retain(|completion| completion.qp_num != qp_num);
        self.due = None;
    }

    fn resize(&mut self, _: u32, _: u32) -> Result<u32> {
        Err(error!(EOPNOTSUPP, "siw cannot resize a CQ"))
    }
}

fn filled(entry: Slot<'_, SIZE>) -> Option<CompletionControl> {
    let control: CompletionControl = from_word(ownership(entry).get());
    (control.flags != 0).then_some(control)
}

pub fn translate(wr_id: u64, qp_num: u32, control: CompletionControl) -> Completion {
    // Tables, so that no entry costs a branch that the processor may mispredict.
    const OPCODES: [ibv_wc_opcode; 16] = {
        let mut opcodes = [IBV_WC_SEND; 16];
        opcodes[SIW_OP_RECEIVE as usize] = IBV_WC_RECV;
        opcodes[SIW_OP_WRITE as usize] = IBV_WC_RDMA_WRITE;
        opcodes[SIW_OP_READ as usize] = IBV_WC_RDMA_READ;
        opcodes
    };
    /// In the order of `enum siw_wc_status`.
    const STATUSES: [ibv_wc_status; SIW_NUM_WC_STATUS as usize] = [
        IBV_WC_SUCCESS,
        IBV_WC_LOC_LEN_ERR,
        IBV_WC_LOC_PROT_ERR,
        IBV_WC_LOC_QP_OP_ERR,
        IBV_WC_WR_FLUSH_ERR,
        IBV_WC_BAD_RESP_ERR,
        IBV_WC_LOC_ACCESS_ERR,
        IBV_WC_REM_ACCESS_ERR,
        IBV_WC_REM_INV_REQ_ERR,
        IBV_WC_GENERAL_ERR,
    ];
    let opcode = OPCODES[usize::from(control.opcode) % OPCODES.len()];
    let status = STATUSES[usize::from(control.status).min(STATUSES.len() - 1)];
    Completion {
        wr_id,
        status,
        opcode,
        byte_len: control.bytes,
        qp_num,
        ..Default::default()
    }
}

impl DriverCq for Arc<SharedCq> {
    fn is_empty(&self) -> bool {
        // Read again, since another thread may have freed that slot and left later ones filled.
        let consumer = self.consumer.load(Relaxed);
        !self.is_filled(consumer)
            && self.consumer.load(Relaxed) == consumer
            && !self.has_flushed.load(Relaxed)
    }

    /// Armed for solicited completions only, the kernel raises no event even for an error, and
    /// none for a solicited receive. Extra events are allowed.
    fn is_idle(&self) -> bool {
        self.is_empty()
    }

    fn arm(&self, _: u32, _: bool) -> Result<()> {
        if let Some(flags) = self.notify_flags() {
            flags.store(SIW_NOTIFY_SOLICITED | SIW_NOTIFY_NEXT_COMPLETION, SeqCst);
        }
        Ok(())
    }

    fn destroy_hidden(&self) -> Result<[u32; 2]> {
        Ok([0; 2])
    }
}
