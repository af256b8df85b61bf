//! A QP's attributes, its changes of state, and the flush when it fails.

use ferroce_abi::sys::*;
use ferroce_abi::transitions;
use ferroce_abi::verbs::Completion;
use ferroce_engine::qp::Receive;
use nix::errno::Errno;
use std::rc::Rc;

use super::cq::Queue;
use super::qp::PSN_MASK;
use super::{Card, Qp, limits};
use crate::{Result, require};

/// Takes each attribute that the mask names.
macro_rules! apply {
    ($change:ident => $to:expr; $($bit:ident: $($field:ident),+;)*) => {$(
        if $change.attr_mask & $bit != 0 { $($to.$field = $change.$field;)+ }
    )*};
}

impl Card {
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

    pub fn query_qp(&self, qp: &Qp) -> ib_uverbs_query_qp_resp {
        let mut it = *qp.attributes.borrow();
        (it.cur_qp_state, it.sq_psn) = (it.qp_state, qp.record.send.psn.get() & PSN_MASK);
        if let Some(requester) = qp.requester.get().and_then(|number| self.qps.get(&number)) {
            it.rq_psn = requester.record.send.psn.get() & PSN_MASK;
        }
        it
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

    /// Completes the QP's oldest receives, up to `most`, with an error.
    pub(super) fn fail_receives(&mut self, qp: &Qp, most: u32, status: u32) {
        let (queue, mut wr_ids) = (&qp.receives, Vec::new());
        self.with_receives(queue, |first, posted| {
            if let Some(ring) = queue
                .context
                .arena()
                .ring::<Receive>(&queue.ring.borrow().shape())
            {
                wr_ids.extend(
                    (0..posted.min(most)).map(|position| ring.at(first + position).0.wr_id.get()),
                );
            }
            wr_ids.len() as u32
        });
        for wr_id in wr_ids {
            qp.recv_cq.complete(
                Queue::Receive,
                &Completion {
                    wr_id,
                    status,
                    opcode: IBV_WC_RECV,
                    qp_num: qp.number,
                    ..Default::default()
                },
            );
        }
        if let Some(srq) = &qp.srq {
            queue.record.cross_limit();
            srq.report_limit();
        }
    }
}
