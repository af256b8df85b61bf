//! Queue pairs: their life, their attributes and their states.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferroce_abi::sys::*;
use ferroce_abi::transitions;
use ferroce_engine::qp::{self, Wqe};
use ferroce_engine::requester::Request;
use ferroce_engine::seat::{self, DEVICE, SEATS};
use nix::errno::Errno;

use super::events::Events;
use super::heap::{Owned, RingBlock};
use super::memory::is_multicast;
use super::receives::ReceiveQueue;
use super::requester::Wait;
use super::schedule::Standing;
use super::{Card, Context, Cq, Pd, Srq, limits};
use crate::os::space::Space;
use crate::{Result, require};

pub const PSN_MASK: u32 = (1 << 24) - 1;

pub struct Qp {
    pub(super) context: Rc<Context>,
    /// The process that made it.
    pub(super) space: Rc<Space>,
    pub record: Owned<qp::Qp>,
    ring: RingBlock,
    pub number: u32,
    pub(super) qp_type: u32,
    pub(super) seat: u32,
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
    groups: RefCell<Vec<([u8; 16], u16)>>,
    pub(super) wait: Cell<Option<Wait>>,
    pub(super) standing: Standing,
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

    /// The number by which queues know the seat that its program executes from.
    pub(super) fn holder(&self) -> u32 {
        seat::holder(self.context.id, self.seat)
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
    fn while_held<T>(&self, card: &mut Card, work: impl FnOnce(&mut Card) -> T) -> Result<T> {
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

/// Takes each attribute that the mask names.
macro_rules! apply {
    ($change:ident => $to:expr; $($bit:ident: $($field:ident),+;)*) => {$(
        if $change.attr_mask & $bit != 0 { $($to.$field = $change.$field;)+ }
    )*};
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
            // Threads that keep to their own CQs then seldom share a seat.
            seat: send_cq.ordinal % SEATS as u32,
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
            standing: Standing::default(),
        };
        let (handle, qp) = (self.objects.add(context, |_| Ok(qp)))
            .inspect_err(|_| self.qp_numbers.give_back(number))?;
        let record = &qp.record;
        qp.ring.describe(&record.wqes);
        record.qp_type.set(qp_type);
        record.qp_num.set(number);
        record.pd.set(qp.pd.handle);
        record.signal_all.set(signal_all.into());
        record.seat.set(qp.seat);
        record.receives.set(qp.receives.record.offset());
        self.qps.insert(number, qp.clone());
        Ok((handle, qp))
    }

    /// Ends the routes from and to a QP, and the turns on them.
    fn withdraw_qp(&mut self, qp: &Qp) {
        qp.version.set(self.next_serial());
        qp.record.version.set(qp.version.get());
        if qp.routed.replace(false) && !qp.context.is_closing() {
            self.revoke_turns(&qp.context);
        }
    }

    fn unlink(&self, qp: &Qp) {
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

    /// Completes a failed QP's requests. The caller holds its send queue.
    pub(super) fn flush(&mut self, qp: &Qp) {
        for _ in 0..qp.record.send.waiting().min(qp.ring.entries) {
            if let Some(request) = qp.oldest_request() {
                qp.finish(&request, IBV_WC_WR_FLUSH_ERR);
            }
        }
        if qp.srq.is_none() && qp.receives.record.posted() != 0 {
            self.fail_receives(qp, u32::MAX, IBV_WC_WR_FLUSH_ERR);
        }
    }

    /// Moves a QP to ERR. Its requests are flushed once its send queue can be held.
    pub(super) fn fail(&mut self, qp: &Qp) {
        if qp.state() == IBV_QPS_ERR {
            return;
        }
        qp.attributes.borrow_mut().qp_state = IBV_QPS_ERR as u8;
        qp.record.state.set(IBV_QPS_ERR);
        self.withdraw_qp(qp);
        self.unlink(qp);
        match qp.srq {
            Some(_) => qp.events.raise(IBV_EVENT_QP_LAST_WQE_REACHED),
            None => self.fail_receives(qp, u32::MAX, IBV_WC_WR_FLUSH_ERR),
        }
        self.schedule_flush(qp);
    }

    fn check_change(&mut self, qp: &Qp, change: &ib_uverbs_modify_qp) -> Result<u32> {
        let given = |bit| change.attr_mask & bit != 0;
        let from = qp.state();
        let to = if given(IBV_QP_STATE) {
            change.qp_state.into()
        } else {
            from
        };
        let (required, optional) =
            transitions::attributes(from, to, qp.qp_type).ok_or(Errno::EINVAL)?;
        let over = |bit, value: u8, limit: u32| given(bit) && u32::from(value) > limit;
        let wrong = required & !change.attr_mask != 0
            || change.attr_mask & !(required | optional | IBV_QP_STATE) != 0
            || given(IBV_QP_CUR_STATE) && u32::from(change.cur_qp_state) != from
            || given(IBV_QP_PORT) && change.port_num != 1
            || given(IBV_QP_PKEY_INDEX) && change.pkey_index != 0
            || given(IBV_QP_PATH_MTU)
                && !(IBV_MTU_256..=IBV_MTU_4096).contains(&change.path_mtu.into())
            || over(IBV_QP_MAX_QP_RD_ATOMIC, change.max_rd_atomic, limits::READS)
            || over(
                IBV_QP_MAX_DEST_RD_ATOMIC,
                change.max_dest_rd_atomic,
                limits::READS,
            )
            || over(IBV_QP_TIMEOUT, change.timeout, 31)
            || over(IBV_QP_ALT_PATH, change.alt_timeout, 31);
        require(!wrong, Errno::EINVAL)?;
        for (bit, path) in [
            (IBV_QP_AV, &change.dest),
            (IBV_QP_ALT_PATH, &change.alt_dest),
        ] {
            if given(bit) {
                self.check_path(path.is_global, path.port_num, path.sgid_index, path.dgid)?;
            }
        }
        Ok(to)
    }

    pub fn modify_qp(&mut self, qp: &Rc<Qp>, change: &ib_uverbs_modify_qp) -> Result<()> {
        self.catch_up(qp);
        let to = self.check_change(qp, change)?;
        qp.while_held(self, |card| match to {
            IBV_QPS_ERR => {
                card.fail(qp);
                card.flush(qp);
            }
            IBV_QPS_RESET => card.reset(qp),
            _ => card.change(qp, change, to),
        })
    }

    fn reset(&mut self, qp: &Qp) {
        qp.attributes.borrow_mut().qp_state = IBV_QPS_RESET as u8;
        qp.record.state.set(IBV_QPS_RESET);
        self.withdraw_qp(qp);
        self.unlink(qp);
        qp.wait.set(None);
        qp.record.send.copied.set(0);
        qp.record.send.consume(qp.record.send.waiting(), 0, 0);
        if qp.srq.is_none() {
            self.with_receives(&qp.receives, |_, posted| posted);
        }
    }

    fn change(&mut self, qp: &Qp, change: &ib_uverbs_modify_qp, to: u32) {
        self.withdraw_qp(qp);
        let (from, record) = (qp.state(), &qp.record);
        let mut it = qp.attributes.borrow_mut();
        apply! { change => it;
            IBV_QP_ACCESS_FLAGS: qp_access_flags;
            IBV_QP_PKEY_INDEX: pkey_index;
            IBV_QP_PORT: port_num;
            IBV_QP_QKEY: qkey;
            IBV_QP_AV: dest;
            IBV_QP_ALT_PATH: alt_dest, alt_pkey_index, alt_port_num, alt_timeout;
            IBV_QP_PATH_MTU: path_mtu;
            IBV_QP_TIMEOUT: timeout;
            IBV_QP_RETRY_CNT: retry_cnt;
            IBV_QP_RNR_RETRY: rnr_retry;
            IBV_QP_RQ_PSN: rq_psn;
            IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic;
            IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic;
            IBV_QP_MIN_RNR_TIMER: min_rnr_timer;
            IBV_QP_PATH_MIG_STATE: path_mig_state;
            IBV_QP_DEST_QPN: dest_qp_num;
        }
        if qp.qp_type == IBV_QPT_UD {
            it.path_mtu = IBV_MTU_4096 as u8;
        }
        (it.qp_state, it.rq_psn) = (to as u8, it.rq_psn & PSN_MASK);
        if change.attr_mask & IBV_QP_SQ_PSN != 0 {
            record.send.psn.set(change.sq_psn);
        }
        record.access.set(it.qp_access_flags);
        record.qkey.set(it.qkey);
        record.log2_mtu.set(u32::from(it.path_mtu) + 7);
        record.state.set(to);
        let peer = self.qps.get(&it.dest_qp_num).cloned();
        drop(it);
        let notify =
            change.attr_mask & IBV_QP_EN_SQD_ASYNC_NOTIFY != 0 && change.en_sqd_async_notify != 0;
        if (from, to) == (IBV_QPS_RTS, IBV_QPS_SQD) && notify {
            qp.events.raise(IBV_EVENT_SQ_DRAINED);
        }
        // Either end may have requests that were waiting for this.
        for qp in [Some(qp), peer.as_deref()].into_iter().flatten() {
            if qp.record.send.waiting() != 0 {
                self.pick_up(qp);
            }
        }
    }

    pub fn query_qp(&self, qp: &Qp) -> ib_uverbs_query_qp_resp {
        let mut it = *qp.attributes.borrow();
        (it.cur_qp_state, it.sq_psn) = (it.qp_state, qp.record.send.psn.get() & PSN_MASK);
        if let Some(requester) = qp.requester.get().and_then(|number| self.qps.get(&number)) {
            it.rq_psn = requester.record.send.psn.get() & PSN_MASK;
        }
        it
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

    pub fn attach(&mut self, qp: &Qp, gid: [u8; 16], lid: u16) -> Result<()> {
        require(qp.qp_type == IBV_QPT_UD && is_multicast(gid), Errno::EINVAL)?;
        if !qp.groups.borrow().iter().any(|(joined, _)| *joined == gid) {
            let members = self.groups.get(&gid).map_or(0, Vec::len);
            let room = members != 0 || self.groups.len() < limits::GROUPS as usize;
            require(
                room && members < limits::GROUP_MEMBERS as usize,
                Errno::ENOMEM,
            )?;
            self.groups.entry(gid).or_default().push(qp.number);
            qp.groups.borrow_mut().push((gid, lid));
        }
        Ok(())
    }

    pub fn detach(&mut self, qp: &Qp, gid: [u8; 16], lid: u16) -> Result<()> {
        let mut groups = qp.groups.borrow_mut();
        let position = groups
            .iter()
            .position(|&it| it == (gid, lid))
            .ok_or(Errno::EINVAL)?;
        groups.swap_remove(position);
        let members = self.groups.entry(gid).or_default();
        members.retain(|&member| member != qp.number);
        if members.is_empty() {
            self.groups.remove(&gid);
        }
        Ok(())
    }
}
