//! A QP's changes of state, and its requests as the log reads them back.

use ferroce_engine::arena::U64;
use ferroce_engine::qp::{self, Receive, ReceiveQueue};
use triomphe::Arc;

use super::deferred::{Deferred, Member};
use super::requester::Occasion;
use crate::abi::sys::*;
use crate::abi::verbs::{Completion, Sge};
use crate::driver::{Diagnosis, DriverQp, OldestSend, Published, Queues};
use crate::error::Result;
use crate::regions::LocalKeys;
use crate::request::{Binding, Opcodes, Operands, Request, Wqe};

pub struct DirectQp {
    pub member: Arc<Member>,
    pub deferred: Arc<Deferred>,
}

impl DirectQp {
    /// Executes what a stream has put off, which a card would have sent by now.
    fn catch_up(&self) {
        let requester = &self.member.requester;
        if requester.qp.send.waiting() != 0
            && let Ok(space) = requester.context.space()
        {
            requester.run(space, Occasion::Sleep);
        }
    }

    /// The newest request that has left the send queue with this `wr_id`.
    fn find_send(&self, wr_id: u64) -> Option<Wqe> {
        let qp = &self.member.requester.qp;
        let (ring, consumer) = (
            qp.arena().ring::<qp::Wqe>(&qp.wqes)?,
            qp.send.consumer.get(),
        );
        let mut entries = (1..=ring.capacity().min(consumer)).map(|back| ring.at(consumer - back));
        entries
            .find(|(wqe, _)| wqe.wr_id.get() == wr_id)
            .map(read_send)
    }

    fn find_receive(&self, wr_id: u64) -> Option<Wqe> {
        let qp = &self.member.requester.qp;
        let queue = qp.arena().get::<ReceiveQueue>(qp.receives.get())?;
        let (ring, consumer) = (
            qp.arena().ring::<Receive>(&queue.receives)?,
            queue.consumer.word.get().index(),
        );
        let mut entries = (1..=ring.capacity().min(consumer)).map(|back| ring.at(consumer - back));
        let (receive, data) = entries.find(|(receive, _)| receive.wr_id.get() == wr_id)?;
        Some(Wqe::receive(wr_id, sges(data, receive.num_sge.get())))
    }
}

fn sges(data: &[U64], count: u32) -> impl Iterator<Item = Sge> {
    qp::sges(data, count).map(qp::read_sge)
}

fn read_send((wqe, data): (&qp::Wqe, &[U64])) -> Wqe {
    let (opcode, addr, rkey) = (wqe.opcode.get(), wqe.remote_address.get(), wqe.rkey.get());
    let [length, mr_lkey, old_rkey] = wqe.operands.each_ref().map(U64::get);
    let operands = match opcode {
        IBV_WR_BIND_MW => Operands::Bind(Binding {
            addr,
            length,
            mr_lkey: (length != 0).then_some(mr_lkey as u32),
            old_rkey: old_rkey as u32,
            new_rkey: rkey,
            access: wqe.immediate.get(),
        }),
        IBV_WR_LOCAL_INV | IBV_WR_SEND_WITH_INV => Operands::None,
        _ if Opcodes::SENDS.contains(opcode) => Operands::None,
        _ => Operands::Remote { addr, rkey },
    };
    let request = Request {
        wr_id: wqe.wr_id.get(),
        opcode,
        flags: wqe.flags.get(),
        imm_or_rkey: wqe.immediate.get(),
        operands,
    };
    Wqe::send(request, wqe.length.get(), sges(data, wqe.num_sge.get()))
}

impl DriverQp for DirectQp {
    /// `Sends::publish` rings for itself.
    fn ring_doorbell(&self) -> Result<Published> {
        self.member.requester.hand_over();
        Ok(Published::Running)
    }

    /// The device flushes by itself whatever is posted late.
    fn flush_if_failed(&self, _failure_seen: bool) -> Result<bool> {
        Ok(false)
    }

    fn modify(&self, change: &ib_uverbs_modify_qp) -> Result<()> {
        self.catch_up();
        self.member.requester.context.kernel.modify_qp(change)
    }

    fn before_destroy(&self) {
        self.catch_up();
        self.member.requester.before_destroy();
        self.deferred.remove(&self.member);
    }

    fn needs_recheck(&self) -> bool {
        false
    }

    /// The status is a card's already.
    fn diagnose(&self, cqe: &Completion, _: Queues, _: LocalKeys<'_>) -> Diagnosis {
        let wqe = match cqe.opcode & IBV_WC_RECV {
            _ if cqe.status == IBV_WC_WR_FLUSH_ERR => None,
            0 => self.find_send(cqe.wr_id),
            _ => self.find_receive(cqe.wr_id),
        };
        Diagnosis {
            status: cqe.status,
            wqe,
        }
    }

    fn oldest_send(&self) -> Option<OldestSend> {
        let qp = &self.member.requester.qp;
        let (ring, position) = (qp.arena().ring(&qp.wqes)?, qp.send.consumer.get());
        (qp.send.waiting() != 0).then(|| OldestSend {
            awaits_receive: qp.awaits_receive.get() != 0,
            position,
            bytes_done: qp.send.progress.get(),
            wqe: read_send(ring.at(position)),
        })
    }
}
