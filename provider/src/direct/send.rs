//! The send queue: writes WQEs, and decides when they are executed.

use ferroce_engine::arena::OwnedRing;
use ferroce_engine::arena::{U64, write_bytes};
use ferroce_engine::qp::{self, Path, Wqe};
use ferroce_engine::sync::Attention;
use ferroce_engine::turn_slot::BATCH;
use triomphe::Arc;

use super::completion::SharedCq;
use super::context::unmapped;
use super::deferred::{Deferred, Member};
use super::requester::{BUDGET, Occasion};
use super::stream::{Activity, Stream};
use crate::abi::sys::IBV_SEND_INLINE;
use crate::abi::verbs::Sge;
use crate::driver::{Address, Published, SendRing};
use crate::error::Result;
use crate::request::{Operands, Request};

pub struct Sends {
    member: Arc<Member>,
    deferred: Arc<Deferred>,
    cqs: [Arc<SharedCq>; 2],
    ring: OwnedRing<Wqe>,
    /// Zero for a QP that asked for no send queue, whose ring has one entry all the same.
    capacity: u32,
    /// The index of the WQE that is being written, and how many finished ones are unpublished.
    index: u32,
    unpublished: u32,
    stream: Stream,
    /// What has been posted since the last run.
    requests: u32,
    bytes: u64,
    /// How many more posts go straight to the device, while it has the queue.
    handovers: u32,
}

impl Sends {
    pub fn new(
        member: Arc<Member>,
        deferred: Arc<Deferred>,
        cqs: [Arc<SharedCq>; 2],
        capacity: u32,
    ) -> Result<Self> {
        let qp = &member.requester.qp;
        Ok(Self {
            ring: OwnedRing::new(qp.arena(), &qp.wqes).ok_or_else(unmapped)?,
            member,
            deferred,
            cqs,
            capacity,
            index: 0,
            unpublished: 0,
            stream: Stream::new(),
            requests: 0,
            bytes: 0,
            handovers: 0,
        })
    }

    #[inline]
    fn entry(&self) -> (&Wqe, &[U64]) {
        self.ring.at(self.index)
    }

    #[inline]
    fn has_room(&self) -> bool {
        let consumer = self.member.requester.qp.send.consumer.get();
        self.index.wrapping_sub(consumer) < self.capacity
    }

    #[inline]
    fn run(&mut self, space: u32, occasion: Occasion) {
        let requester = &self.member.requester;
        let is_left = requester.run(space, occasion);
        // A program that streams to one QP after another leaves each with the end of a batch.
        if self.deferred.any() {
            self.deferred.run_another(&self.member, space);
        }
        if is_left {
            self.deferred.add(&self.member, space);
        }
        (self.requests, self.bytes) = (0, 0);
        // One request that the device had to execute is no reason to give it the next.
        self.handovers = (1 << (2 * requester.declines().min(6))) / 8;
    }

    #[cold]
    fn make_room(&mut self) -> Result<()> {
        self.run(self.member.requester.context.space()?, Occasion::Stream);
        let capacity = self.capacity;
        require!(
            self.has_room(),
            ENOMEM,
            "the send queue is full: max_send_wr is {capacity}; wait for completions"
        );
        Ok(())
    }
}

impl SendRing for Sends {
    #[inline]
    fn begin(&mut self, request: &Request) -> Result<()> {
        // Read each time, since a forked relative may have posted.
        self.index = (self.member.requester.qp.send.producer.get()).wrapping_add(self.unpublished);
        if !self.has_room() {
            self.make_room()?;
        }
        let (wqe, _) = self.entry();
        wqe.wr_id.set(request.wr_id);
        wqe.opcode.set(request.opcode);
        wqe.flags.set(request.flags);
        wqe.length.set(0);
        wqe.num_sge.set(0);
        wqe.immediate.set(request.imm_or_rkey);
        let (address, rkey, operands) = match request.operands {
            Operands::None => return Ok(()),
            Operands::Remote { addr, rkey } => (addr, rkey, None),
            Operands::Atomic {
                addr,
                rkey,
                compare_add,
                swap,
            } => (addr, rkey, Some([compare_add, swap, 0])),
            Operands::Flush {
                addr,
                rkey,
                length,
                placement,
                level,
            } => (addr, rkey, Some([length, placement.into(), level.into()])),
            Operands::Bind(bind) => {
                wqe.immediate.set(bind.access);
                (
                    bind.addr,
                    bind.new_rkey,
                    Some([
                        bind.length,
                        bind.mr_lkey.unwrap_or(0).into(),
                        bind.old_rkey.into(),
                    ]),
                )
            }
        };
        wqe.remote_address.set(address);
        wqe.rkey.set(rkey);
        for (word, value) in wqe.operands.iter().zip(operands.into_iter().flatten()) {
            word.set(value);
        }
        Ok(())
    }

    #[inline]
    fn set_destination(&mut self, address: &Address, qp_num: u32, qkey: u32) {
        let ((wqe, _), vector) = (self.entry(), &address.vector);
        wqe.remote_address.set(qp_num.into());
        wqe.rkey.set(qkey);
        let path = Path {
            dgid: vector.dgid,
            sgid_index: vector.sgid_index,
            hop_limit: vector.hop_limit,
            traffic_class: vector.traffic_class,
            flow_label: vector.flow_label,
        };
        path.store(&wqe.operands);
    }

    #[inline]
    fn set_sges(&mut self, sges: &[Sge], length: u32) -> Result<()> {
        let (wqe, data) = self.entry();
        qp::write_sges(data, sges);
        wqe.flags.set(wqe.flags.get() & !IBV_SEND_INLINE);
        wqe.num_sge.set(sges.len() as u32);
        wqe.length.set(length);
        self.bytes += u64::from(length);
        Ok(())
    }

    #[inline]
    fn set_inline<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, length: u32) -> Result<()> {
        let ((wqe, data), mut at) = (self.entry(), 0);
        for part in parts {
            write_bytes(data, at, part);
            at += part.len();
        }
        wqe.flags.set(wqe.flags.get() | IBV_SEND_INLINE);
        wqe.num_sge.set(0);
        wqe.length.set(length);
        Ok(())
    }

    #[inline]
    fn finish(&mut self) {
        self.unpublished += 1;
    }

    fn discard(&mut self) {
        self.unpublished = 0;
    }

    #[inline]
    fn publish(&mut self) -> Result<Published> {
        let (requester, count) = (
            &self.member.requester,
            std::mem::take(&mut self.unpublished),
        );
        let (queue, space) = (&requester.qp.send, requester.context.space()?);
        let behind = queue.waiting() != 0;
        let to_device = behind && self.handovers != 0 && queue.is_handed_over();
        queue.producer.set(queue.producer.get().wrapping_add(count));
        if to_device {
            self.handovers -= 1;
            requester.hand_over();
            return Ok(Published::Running);
        }
        let streaming = self.stream.includes_post(behind, || Activity {
            polls: self.cqs[0].polls().wrapping_add(self.cqs[1].polls()),
            picked_up: requester.qp.picked_up.get(),
            last_run: requester.last_run(),
        });
        if !behind && self.requests != 0 {
            (self.requests, self.bytes) = (0, 0);
        }
        self.requests += count;
        let full = self.requests >= (BATCH as u32).min(self.capacity / 2)
            || self.bytes >= (BUDGET / 2).into();
        if streaming && !full {
            requester.ask_for(Attention::Later);
            self.deferred.add(&self.member, space);
        } else {
            self.run(
                space,
                if streaming {
                    Occasion::Stream
                } else {
                    Occasion::Post
                },
            );
        }
        Ok(Published::Running)
    }
}
