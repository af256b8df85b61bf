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
    /// The flush errors that `flush` made. They are polled after the kernel's CQEs.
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

    #[cold]
    fn next_flushed(&self, consumer: u32) -> Option<Completion> {
        let mut flushed = locked(&self.flushed);
        // The kernel's flush was over before these were queued, but maybe after we last looked.
        let next = (!self.is_filled(consumer))
            .then(|| flushed.pop_front())
            .flatten();
        self.has_flushed.store(!flushed.is_empty(), Relaxed);
        next
    }
}

pub struct Completions(pub Arc<SharedCq>);

impl CompletionRing for Completions {
    fn take(&mut self, limit: usize, mut sink: impl FnMut(Completion)) -> Result<()> {
        let (cq, slots) = (&*self.0, self.0.slots.view());
        let (mut consumer, mut count) = (cq.consumer.load(Relaxed), 0);
        while count < limit {
            let entry = slots.slot(consumer);
            let Some(control) = filled(entry) else { break };
            let (wr_id, qp_id) = (entry.read::<0, u64>(), entry.read::<QP_ID, u64>());
            consumer = consumer.wrapping_add(1);
            cq.consumer.store(consumer, Relaxed);
            ownership(entry).set(0);
            let completion = translate(wr_id, qp_id as u32, control);
            if u32::from(control.status) != SIW_WC_WR_FLUSH_ERR || completion.wr_id != WAKE_UP_ID {
                sink(completion);
                count += 1;
            }
        }
        while count < limit
            && cq.has_flushed.load(Relaxed)
            && let Some(completion) = cq.next_flushed(consumer)
        {
            sink(completion);
            count += 1;
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.0
            .is_filled(self.0.consumer.load(Relaxed).wrapping_sub(1))
    }

    fn purge(&mut self, qp_num: u32) {
        let cq = &*self.0;
        let first = cq.consumer.load(Relaxed);
        let at = |position| first.wrapping_add(position);
        let count = (0..cq.capacity())
            .take_while(|&position| cq.is_filled(at(position)))
            .count();
        let dropped = compact(
            count as u32,
            |position| cq.slots.slot(at(position)),
            |entry| entry.read::<QP_ID, u64>() as u32 != qp_num,
        );
        cq.consumer.store(at(dropped), Relaxed);
        (0..dropped).for_each(|position| ownership(cq.slots.slot(at(position))).set(0));
        locked(&cq.flushed).retain(|completion| completion.qp_num != qp_num);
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
