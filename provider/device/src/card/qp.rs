//! Queue pairs, from creation to destruction.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferroce_abi::sys::*;
use ferroce_engine::qp::{self, Wqe};
use ferroce_engine::requester::Request;
use ferroce_engine::turn_slot::{self, DEVICE, TURN_SLOTS};
use nix::errno::Errno;

use super::events::Events;
use super::heap::{Owned, RingBlock};
use super::receives::ReceiveQueue;
use super::wait::Wait;
use super::{Card, Context, Cq, Kind, Object, Pd, Srq, limits};
use crate::os::space::Space;
use crate::{Result, require};

pub const PSN_MASK: u32 = (1 << 24) - 1;

pub struct Qp {
    pub(super) context: Rc<Context>,
    /// The process that made it.
    pub(super) space: Rc<Space>,
    pub record: Owned<qp::Qp>,
    pub(super) ring: RingBlock,
    pub number: u32,
    pub(super) qp_type: u32,
    pub(super) turn_slot: u32,
    pub(super) pd: Rc<Pd>,
    pub(super) send_cq: Rc<Cq>,
    pub(super) recv_cq: Rc<Cq>,
    pub(super) srq: Option<Rc<Srq>>,
    pub(super) receives: Rc<ReceiveQueue>,
    pub(super) events: Events,
    /// As a query gives them, apart from the packet numbers.
    pub(super) attributes: RefCell<ib_uverbs_query_qp_resp>,
    pub(super) version: Cell<u64>,
    /// A program was given a route from or to this version.
    pub(super) routed: Cell<bool>,
    /// The QP that expects this one's packets, and the QP whose packets this one expects. While two
    /// are so linked, the responder's packet number is the requester's.
    pub(super) responder: Cell<Option<u32>>,
    pub(super) requester: Cell<Option<u32>>,
    pub(super) groups: RefCell<Vec<([u8; 16], u16)>>,
    pub(super) wait: Cell<Option<Wait>>,
    pub(super) scheduling: Scheduling,
}

impl Object for Qp {
    const KIND: Kind = Kind::Qp;
}

/// A QP's part in the schedule.
#[derive(Default)]
pub struct Scheduling {
    pub(super) active: Cell<bool>,
    pub(super) watched: Cell<bool>,
    pub(super) retry: Cell<Option<Instant>>,
    /// Where its send queue was when the device last looked, and since when.
    pub(super) seen: Cell<Option<((u32, u32), Instant)>>,
}

pub struct NewQp {
    pub space: Rc<Space>,
    pub pd: Rc<Pd>,
    pub send_cq: Rc<Cq>,
    pub recv_cq: Rc<Cq>,
    pub srq: Option<Rc<Srq>>,
    pub qp_type: u32,
    pub cap: ib_uverbs_qp_cap,
    pub signal_all: bool,
    pub events: Events,
}

impl Qp {
    pub(super) fn state(&self) -> u32 {
        self.attributes.borrow().qp_state.into()
    }

    pub(super) fn can_receive(&self) -> bool {
        (IBV_QPS_RTR..=IBV_QPS_SQE).contains(&self.state())
    }

    /// The number by which queues know the turn slot that its program executes from.
    pub(super) fn holder(&self) -> u32 {
        turn_slot::holder(self.context.id, self.turn_slot)
    }

    pub(super) fn oldest_request(&self) -> Option<Request<'_>> {
        Request::oldest(self.context.arena(), &self.record)
    }

    pub fn cap(&self) -> ib_uverbs_qp_cap {
        let it = self.attributes.borrow();
        ib_uverbs_qp_cap {
            max_send_wr: it.max_send_wr,
            max_recv_wr: it.max_recv_wr,
            max_send_sge: it.max_send_sge,
            max_recv_sge: it.max_recv_sge,
            max_inline_data: it.max_inline_data,
        }
    }

    /// Runs `work` while no program can execute its requests. EINTR, which has the caller ask
    /// again, if one is in a long turn or is stopped in one.
    pub(super) fn while_held<T>(
        &self,
        card: &mut Card,
        work: impl FnOnce(&mut Card) -> T,
    ) -> Result<T> {
        let (queue, deadline) = (
            &self.record.send,
            Instant::now() + Duration::from_micros(200),
        );
        while queue.executor.acquire(DEVICE).is_err() && !self.context.is_closing() {
            if Instant::now() > deadline {
                card.free_if_abandoned(self);
                return Err(Errno::EINTR);
            }
            std::thread::yield_now();
        }
        let result = work(card);
        queue.executor.release();
        Ok(result)
    }
}

impl Card {
    pub fn create_qp(&mut self, context: &Rc<Context>, new: NewQp) -> Result<(u32, Rc<Qp>)> {
        let NewQp {
            space,
            pd,
            send_cq,
            recv_cq,
            srq,
            qp_type,
            cap,
            signal_all,
            events,
        } = new;
        require(
            matches!(qp_type, IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD),
            Errno::EOPNOTSUPP,
        )?;
        let fits = cap.max_send_wr <= limits::QUEUE_DEPTH && cap.max_send_sge <= limits::SGES;
        require(fits && cap.max_inline_data <= limits::INLINE, Errno::EINVAL)?;
        let receives = match &srq {
            Some(srq) => srq.queue.clone(),
            None => ReceiveQueue::new(context, &pd, cap.max_recv_wr, cap.max_recv_sge)?.into(),
        };
        let data = cap
            .max_inline_data
            .max(cap.max_send_sge * 16)
            .max(1)
            .next_multiple_of(64);
        let ring = context.heap.ring::<Wqe>(cap.max_send_wr, data)?;
        let record = context.heap.record::<qp::Qp>()?;
        let has_receives = srq.is_none() && cap.max_recv_wr != 0;
        let own = |value| if has_receives { value } else { 0 };
        let attributes = ib_uverbs_query_qp_resp {
            max_send_wr: if cap.max_send_wr == 0 {
                0
            } else {
                ring.entries
            },
            max_recv_wr: own(receives.capacity()),
            max_send_sge: data / 16,
            max_recv_sge: own(receives.max_sge),
            max_inline_data: data,
            sq_sig_all: signal_all.into(),
            ..Default::default()
        };
        let number = self.qp_numbers.take()?;
        let qp = Qp {
            context: context.clone(),
            space,
            record,
            ring,
            number,
            qp_type,
            // Threads that keep to their own CQs then seldom share a turn slot.
            turn_slot: send_cq.ordinal % TURN_SLOTS as u32,
            pd,
            send_cq,
            recv_cq,
            srq,
            receives,
            events,
            attributes: attributes.into(),
            version: Cell::default(),
            routed: Cell::default(),
            responder: Cell::default(),
            requester: Cell::default(),
            groups: RefCell::default(),
            wait: Cell::default(),
            scheduling: Scheduling::default(),
        };
        let (handle, qp) = (self.objects.add(context, |_| Ok(qp)))
            .inspect_err(|_| self.qp_numbers.give_back(number))?;
        let record = &qp.record;
        qp.ring.describe(&record.wqes);
        record.qp_type.set(qp_type);
        record.qp_num.set(number);
        record.pd.set(qp.pd.handle);
        record.signal_all.set(signal_all.into());
        record.turn_slot.set(qp.turn_slot);
        record.receives.set(qp.receives.record.offset());
        self.qps.insert(number, qp.clone());
        Ok((handle, qp))
    }

    /// Ends the routes from and to a QP, and the turns on them.
    pub(super) fn withdraw_qp(&mut self, qp: &Qp) {
        qp.version.set(self.next_serial());
        qp.record.version.set(qp.version.get());
        if qp.routed.replace(false) && !qp.context.is_closing() {
            self.revoke_turns(&qp.context);
        }
    }

    pub(super) fn unlink(&self, qp: &Qp) {
        let other = |number: &Cell<Option<u32>>| self.qps.get(&number.get()?).map(|it| &**it);
        let links = [
            (Some(qp), other(&qp.responder)),
            (other(&qp.requester), Some(qp)),
        ];
        for link in links {
            if let (Some(requester), Some(responder)) = link {
                responder.attributes.borrow_mut().rq_psn =
                    requester.record.send.psn.get() & PSN_MASK;
                requester.responder.set(None);
                responder.requester.set(None);
            }
        }
    }

    /// Returns how many of its events the program has read.
    pub(super) fn destroy_qp(&mut self, qp: &Rc<Qp>) -> Result<u32> {
        require(
            qp.groups.borrow().is_empty() || qp.context.is_closing(),
            Errno::EBUSY,
        )?;
        qp.while_held(self, |card| card.withdraw_qp(qp))?;
        for (gid, lid) in qp.groups.clone().into_inner() {
            self.detach(qp, gid, lid)?;
        }
        self.unlink(qp);
        self.qps.remove(&qp.number);
        self.qp_numbers.give_back(qp.number);
        Ok(qp.events.retract())
    }
}
