//! The driver for SoftiWARP: the rings of `siw`, and its driver data.

mod completion;
mod flush;
mod ownership;
mod qp;
mod queue;
mod receive;
mod send;
#[cfg(test)]
mod tests;
mod wqe;

use std::ffi::CStr;

use triomphe::Arc;

use self::completion::{Completions, SharedCq};
use self::qp::SiwQp;
use self::queue::{Flusher, WorkQueue};
use self::receive::Receives;
use self::send::Sends;
use crate::abi::siw::{self, CqResponse, QpResponse, SrqResponse};
use crate::abi::sys::*;
use crate::driver::{Address, Attached, Driver, NewCq, NewQp, NewSrq};
use crate::error::Result;
use crate::kernel::{CqSpec, Kernel, QpSpec, SrqSpec};
use crate::library::ResolvedPath;
use crate::request::Opcodes;

/// The most that the kernel accepts. It rounds that up to more than `MAX_CQE`.
const KERNEL_MAX_CQE: u32 = 3_276_800;

pub struct Siw {
    kernel: Kernel,
}

pub struct SiwSrq {
    pd: u32,
    queue: Arc<WorkQueue<{ siw::receive::SIZE }>>,
}

impl Driver for Siw {
    const NAME: &CStr = c"ferroce-siw";
    const ID: rdma_driver_id = RDMA_DRIVER_SIW;
    const MODALIAS: Option<&CStr> = Some(c"rdma_device:*Nsiw*");
    const ABI_VERSIONS: (u32, u32) = siw::ABI_VERSIONS;
    const MAX_INLINE: u32 = siw::MAX_INLINE;
    const IS_IWARP: bool = true;
    type DriverData = [u32; 2];

    type Completions = Completions;
    type Cq = Arc<SharedCq>;
    type Sends = Sends;
    type Receives = Receives;
    type Qp = SiwQp;
    type Srq = SiwSrq;

    fn open(kernel: Kernel) -> Result<Self> {
        Ok(Self { kernel })
    }

    fn opcodes(qp_type: ibv_qp_type, _: u64) -> Option<Opcodes> {
        const IWARP: Opcodes = Opcodes::of(&[
            IBV_WR_SEND,
            IBV_WR_SEND_WITH_INV,
            IBV_WR_RDMA_WRITE,
            IBV_WR_RDMA_READ,
        ]);
        (qp_type == IBV_QPT_RC).then_some(IWARP)
    }

    fn address(
        _: u32,
        _: &ib_uverbs_ah_attr,
        _: impl FnOnce() -> Result<ResolvedPath>,
    ) -> Result<Address> {
        Err(error!(EOPNOTSUPP, "iWARP has no address handles"))
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq<Self>> {
        let entries = spec.entries.min(KERNEL_MAX_CQE);
        let (cq, response) = self
            .kernel
            .create_cq::<CqResponse>(&CqSpec { entries, ..*spec })?;
        let driver = Arc::try_new(SharedCq::map(self.kernel, &response)?)?;
        Ok(NewCq {
            handle: cq.keep(),
            capacity: response.num_cqe,
            ring: Completions::new(driver.clone()),
            driver,
        })
    }

    fn create_qp(&self, spec: &QpSpec, attached: Attached<'_, Self>) -> Result<NewQp<Self>> {
        let kernel = self.kernel;
        // The kernel refuses an empty send queue, which other devices allow.
        let mut spec = *spec;
        spec.cap.max_send_wr = spec.cap.max_send_wr.max(1);
        let (qp, qp_num, mut cap, response) = kernel.create_qp::<QpResponse>(&spec)?;
        cap.max_send_wr = response.num_sqe;
        cap.max_recv_wr = if spec.srq.is_some() {
            0
        } else {
            response.num_rqe
        };
        cap.max_inline_data = siw::MAX_INLINE;

        let flusher = |cq: &Arc<SharedCq>, cq_handle| {
            Some(Flusher {
                kernel,
                pd: spec.pd,
                qp_num,
                cq_handle,
                cq: cq.clone(),
            })
        };
        let (sends, receives) = kernel.map_qp(
            (response.sq_key, cap.max_send_wr as usize * siw::send::SIZE),
            Some((
                response.rq_key,
                cap.max_recv_wr as usize * siw::receive::SIZE,
            ))
            .filter(|&(_, length)| length != 0),
        )?;
        let sends = WorkQueue::new(
            sends,
            cap.max_send_wr,
            flusher(attached.send_cq, spec.send_cq),
        )?;
        let receives = receives
            .map(|ring| {
                WorkQueue::new(
                    ring,
                    cap.max_recv_wr,
                    flusher(attached.recv_cq, spec.recv_cq),
                )
            })
            .transpose()?;
        let srq = (attached.srq.filter(|srq| srq.pd == spec.pd)).map(|srq| srq.queue.clone());
        let handle = qp.keep();
        Ok(NewQp {
            handle,
            qp_num,
            cap,
            driver: SiwQp::new(kernel, handle, sends.clone(), receives.clone(), srq),
            sends: Sends::new(kernel, handle, sends, spec.signal_all),
            receives: receives.map(Receives::new),
        })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq<Self>> {
        let (srq, max_sge, response) = self.kernel.create_srq::<SrqResponse>(spec)?;
        let queue = WorkQueue::map(self.kernel, response.srq_key, response.num_rqe, None)?;
        Ok(NewSrq {
            handle: srq.keep(),
            capacity: response.num_rqe,
            max_sge,
            ring: Receives::new(queue.clone()),
            driver: SiwSrq { pd: spec.pd, queue },
        })
    }
}
