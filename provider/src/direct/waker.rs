//! Raises a CQ's events. Programs read those straight from the kernel, so the kernel has to
//! complete something: a request on a hidden QP that has failed, which it flushes at once.

use std::sync::Arc;

use super::wait;
use crate::abi::sys::*;
use crate::driver::{Attached, Driver, Published, QpWatch, SendRing};
use crate::error::Result;
use crate::kernel::{Kernel, Object, QpSpec, Undo};
use crate::request::{Operands, Request};
use crate::rxe::Rxe;
use crate::rxe::completion::CompletionsWatch;
use crate::rxe::send::Sends;
use crate::rxe::watch::Watch;

const DEPTH: u32 = 15;

pub struct Waker {
    pub qp_num: u32,
    sends: Sends,
    watch: Arc<Watch>,
    /// Destroyed in this order.
    _objects: [Undo; 2],
}

/// Rings when dropped.
pub struct Doorbell(Arc<Watch>);

impl Drop for Doorbell {
    fn drop(&mut self) {
        if matches!(self.0.ring_doorbell(), Ok(Published::MaybeStranded)) {
            // If this fails too the device is gone, and the program can do nothing about it.
            let _ = self.0.flush(true);
        }
    }
}

impl Waker {
    pub fn new(kernel: Kernel, cq: u32, cq_watch: &CompletionsWatch) -> Result<Self> {
        let pd = kernel.undo(Object::Pd, kernel.alloc_pd()?);
        let cap = ib_uverbs_qp_cap {
            max_send_wr: DEPTH,
            max_send_sge: 1,
            ..Default::default()
        };
        let spec = QpSpec {
            pd: pd.handle,
            send_cq: cq,
            recv_cq: cq,
            qp_type: IBV_QPT_UD,
            cap,
            ..Default::default()
        };
        let new = Rxe::open(kernel)?.create_qp(
            &spec,
            Attached {
                send_cq: cq_watch,
                recv_cq: cq_watch,
                srq: None,
            },
        )?;
        let qp = kernel.undo(Object::Qp, new.handle);
        kernel.modify_qp(&ib_uverbs_modify_qp {
            qp_handle: qp.handle,
            attr_mask: IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            qp_state: IBV_QPS_INIT as u8,
            port_num: 1,
            ..Default::default()
        })?;
        kernel.move_qp(qp.handle, IBV_QPS_ERR)?;
        Ok(Self {
            qp_num: new.qp_num,
            sends: new.sends,
            watch: Arc::new(new.watch),
            _objects: [qp, pd],
        })
    }

    /// Posts a request. The kernel puts its entry into the CQ soon after the doorbell.
    pub fn post(&mut self) -> Result<Doorbell> {
        let request = Request {
            wr_id: 0,
            opcode: IBV_WR_SEND,
            flags: IBV_SEND_SIGNALED,
            word: 0,
            operands: Operands::None,
        };
        self.sends.begin(&request)?;
        self.sends.finish();
        self.sends.publish()?;
        Ok(Doorbell(self.watch.clone()))
    }

    /// Makes an empty CQ overflow, for the kernel to report that.
    pub fn flood(&mut self, capacity: u32) -> Result<()> {
        for posted in 0..=capacity {
            drop(self.post()?);
            if posted % DEPTH == DEPTH - 1 || posted == capacity {
                wait::until(wait::LONG, || self.sends.queue().is_empty());
            }
        }
        Ok(())
    }
}
