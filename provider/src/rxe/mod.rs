//! The driver for Soft-RoCE: the rings of `rdma_rxe`, and its driver data.

mod address;
mod attachment;
mod bad_buffer;
mod completion;
mod connections;
mod cqe;
mod datagram;
mod doorbell;
mod empty_write;
mod fence;
mod fence_thread;
mod large;
mod last_ack;
mod qp;
mod queue;
mod receive;
mod resizable;
mod send;
mod shards;
mod shared_cq;
mod status;
#[cfg(test)]
mod tests;
mod wqe;

use std::ffi::CStr;

use triomphe::Arc;

use self::attachment::Attachment;
use self::bad_buffer::BufferCheck;
use self::completion::Completions;
use self::doorbell::{Doorbell, Requester};
use self::fence_thread::FenceThread;
use self::large::{LargeCqs, Pacer};
use self::qp::RxeQp;
use self::queue::{Queue, SharedQueue};
use self::receive::Receives;
use self::send::{SendState, Sends};
use self::shared_cq::SharedCq;
use crate::abi::rxe::{self, MapInfo, SrqResponse};
use crate::abi::sys::*;
use crate::abi::verbs::{self, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::driver::{Address, Attached, Driver, NewCq, NewQp, NewSrq};
use crate::error::Result;
use crate::kernel::{self, CqSpec, Kernel, QpSpec, SrqSpec};
use crate::library::ResolvedPath;
use crate::request::Opcodes;

/// The most entries that one CQ of the kernel holds.
const KERNEL_MAX_CQE: u32 = (1 << 15) - 1;

pub struct Rxe {
    kernel: Kernel,
    requester: Requester,
    fence_thread: Arc<FenceThread>,
    large_cqs: Arc<LargeCqs>,
}

impl Driver for Rxe {
    const NAME: &CStr = c"ferroce-rxe";
    const ID: rdma_driver_id = RDMA_DRIVER_RXE;
    const MODALIAS: Option<&CStr> = Some(c"rdma_device:*Nrxe*");
    const ABI_VERSIONS: (u32, u32) = rxe::ABI_VERSIONS;
    const MAX_INLINE: u32 = rxe::MAX_INLINE;
    const IS_IWARP: bool = false;
    type DriverData = ();

    type Completions = Completions;
    type Cq = Arc<SharedCq>;
    type Sends = Sends;
    type Receives = Receives;
    type Qp = RxeQp;
    type Srq = SharedQueue<{ rxe::receive::DATA }>;

    fn open(kernel: Kernel) -> Result<Self> {
        if std::env::var_os("FERROCE_DIRECT").is_some_and(|value| value == "1") {
            info!(
                "FERROCE_DIRECT=1 selects the direct device only under `ferroce run` or `ferroce env`; this is the kernel's device"
            );
        }
        Ok(Self {
            kernel,
            requester: Requester::of(kernel::release(), || {
                (kernel.query_device()).is_ok_and(|device| {
                    device.device_cap_flags_ex & verbs::DEVICE_ATOMIC_WRITE != 0
                })
            }),
            fence_thread: Arc::try_new(FenceThread::new(kernel))?,
            large_cqs: Arc::try_new(LargeCqs::default())?,
        })
    }

    fn opcodes(qp_type: ibv_qp_type, device_flags: u64) -> Option<Opcodes> {
        let given = |flag: u64, opcode| match device_flags & flag {
            0 => Opcodes::of(&[]),
            _ => Opcodes::of(&[opcode]),
        };
        let connected = Opcodes::SENDS
            .and(Opcodes::WRITES)
            .and(given(IBV_DEVICE_MEM_WINDOW.into(), IBV_WR_BIND_MW));
        match qp_type {
            IBV_QPT_UD => Some(Opcodes::SENDS),
            // The kernel fails these two on UC, but programs ask for them when they create the QP.
            IBV_QPT_UC => {
                Some(connected.and(Opcodes::of(&[IBV_WR_SEND_WITH_INV, IBV_WR_LOCAL_INV])))
            }
            IBV_QPT_RC => Some(
                Opcodes::of(&[IBV_WR_RDMA_READ, IBV_WR_SEND_WITH_INV, IBV_WR_LOCAL_INV])
                    .and(connected)
                    .and(Opcodes::ATOMICS)
                    .and(given(verbs::DEVICE_FLUSH, WR_FLUSH))
                    .and(given(verbs::DEVICE_ATOMIC_WRITE, WR_ATOMIC_WRITE)),
            ),
            _ => None,
        }
    }

    fn address(
        number: u32,
        attr: &ib_uverbs_ah_attr,
        resolve: impl FnOnce() -> Result<ResolvedPath>,
    ) -> Result<Address> {
        let vector = if number == 0 {
            address::vector(attr, resolve()?)
        } else {
            Default::default()
        };
        Ok(Address { number, vector })
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq<Self>> {
        let entries = spec.entries.min(KERNEL_MAX_CQE);
        let (cq, info) = self
            .kernel
            .create_cq::<MapInfo>(&CqSpec { entries, ..*spec })?;
        let queue = Queue::map(self.kernel, info)?;
        let (mut ring, driver) =
            Completions::new(self.kernel, spec, queue, self.large_cqs.clone())?;
        let capacity = ring.set_capacity(spec.entries)?;
        Ok(NewCq {
            handle: cq.keep(),
            capacity,
            ring,
            driver,
        })
    }

    fn create_qp(&self, spec: &QpSpec, attached: Attached<'_, Self>) -> Result<NewQp<Self>> {
        let spec = &mut spec.clone();
        let mut attachment = Attachment::new(&self.large_cqs, spec, &attached)?;
        let (qp, qp_num, mut cap, [rq, sq]) = self.kernel.create_qp::<[MapInfo; 2]>(spec)?;
        let [rq, sq] = [rq, sq].map(|info| (info.offset, info.size as usize));
        let (sends, receives) = self.kernel.map_qp(sq, spec.srq.is_none().then_some(rq))?;
        let sends = attachment.attach_sends(Queue::new(sends)?, qp.handle)?;
        let receives = receives
            .map(|ring| attachment.attach_receives(Queue::new(ring)?, qp.handle))
            .transpose()?;
        // Linux 6.1 rounds the depths up without saying so.
        cap.max_send_wr = sends.capacity();
        cap.max_recv_wr = receives.as_ref().map_or(0, Queue::capacity);
        sends.check_room(cap.max_inline_data.max(cap.max_send_sge.saturating_mul(16)))?;
        if let Some(receives) = &receives {
            receives.check_room(cap.max_recv_sge.saturating_mul(16))?;
        }
        if spec.qp_type == IBV_QPT_UD {
            let own = receives.as_ref().map(Queue::share).transpose()?;
            if let Some(receives) = own.or_else(|| attached.srq.cloned()) {
                attachment.receive_datagrams(qp_num, receives, attached.regions)?;
            }
        }
        let (kernel, qp_type, requester) = (self.kernel, spec.qp_type, self.requester);
        let driver = RxeQp {
            kernel,
            handle: qp.handle,
            qp_num,
            qp_type,
            doorbell: Doorbell::new(kernel, qp.handle, requester),
            sends: sends.clone(),
            send_state: Arc::try_new(SendState::default())?,
            receives: receives.clone(),
            srq: attached.srq.cloned(),
            connection: None.into(),
            fence_thread: self.fence_thread.clone(),
            attachment,
        };
        let [send_pacer, receive_pacer] = driver.attachment.pacers.clone();
        let sends = Sends::new(
            kernel,
            sends,
            send_pacer,
            qp_type,
            requester,
            driver.send_state.clone(),
            BufferCheck {
                regions: attached.regions.clone(),
                pd: spec.pd,
            },
        )?;
        let receives =
            receives.map(|queue| Receives::new(queue, receive_pacer, qp_type, cap.max_recv_sge));
        Ok(NewQp {
            handle: qp.keep(),
            qp_num,
            cap,
            sends,
            receives,
            driver,
        })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq<Self>> {
        let (srq, max_sge, response) = self.kernel.create_srq::<SrqResponse>(spec)?;
        let queue = Queue::map(self.kernel, response.mi)?;
        let pacer = Pacer::unthrottled(self.large_cqs.clone());
        queue.check_room(max_sge.saturating_mul(16))?;
        let driver = queue.share()?;
        Ok(NewSrq {
            handle: srq.keep(),
            capacity: queue.capacity(),
            max_sge,
            ring: Receives::of_srq(queue, pacer, max_sge, driver.clone()),
            driver,
        })
    }
}
