//! The driver for the direct device, whose queues are in memory that its process and its peers
//! share. `docs/direct-protocol.md` has the design.

mod completion;
mod context;
mod copier;
mod deferred;
mod process;
mod qp;
mod receive;
mod requester;
mod routes;
mod send;
mod stream;

use std::ffi::CStr;

use ferroce_engine::Record;
use ferroce_engine::methods::Created;
use triomphe::Arc;

use self::completion::{Completions, SharedCq};
use self::context::{DirectContext, unmapped};
use self::deferred::{Deferred, Member};
use self::qp::DirectQp;
use self::receive::Receives;
use self::requester::Requester;
use self::send::Sends;
use crate::abi::rxe::{self, AddressVector};
use crate::abi::sys::*;
use crate::driver::{Address, Attached, Driver, NewCq, NewQp, NewSrq};
use crate::error::Result;
use crate::kernel::{CqSpec, Kernel, QpSpec, SrqSpec};
use crate::library::ResolvedPath;
use crate::request::Opcodes;

pub struct Direct {
    context: Arc<DirectContext>,
    deferred: Arc<Deferred>,
}

impl Driver for Direct {
    const NAME: &CStr = c"ferroce-direct";
    const ID: rdma_driver_id = RDMA_DRIVER_UNKNOWN;
    const MODALIAS: Option<&CStr> = Some(c"ferroce:direct");
    const ABI_VERSIONS: (u32, u32) = rxe::ABI_VERSIONS;
    const MAX_INLINE: u32 = ferroce_engine::qp::MAX_INLINE;
    const IS_IWARP: bool = false;
    type DriverData = ();

    type Completions = Completions;
    type Cq = Arc<SharedCq>;
    type Sends = Sends;
    type Receives = Receives;
    type Qp = DirectQp;
    type Srq = ();

    fn open(kernel: Kernel) -> Result<Self> {
        Ok(Self {
            context: Arc::try_new(DirectContext::open(kernel)?)?,
            deferred: Arc::try_new(Deferred::new())?,
        })
    }

    fn opcodes(qp_type: ibv_qp_type, device_flags: u64) -> Option<Opcodes> {
        crate::rxe::Rxe::opcodes(qp_type, device_flags)
    }

    fn address(
        number: u32,
        attr: &ib_uverbs_ah_attr,
        _: impl FnOnce() -> Result<ResolvedPath>,
    ) -> Result<Address> {
        let vector = AddressVector {
            dgid: attr.grh.dgid,
            flow_label: attr.grh.flow_label,
            sgid_index: attr.grh.sgid_index,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
            ..Default::default()
        };
        Ok(Address { number, vector })
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq<Self>> {
        let (cq, created) = self.context.kernel.create_cq::<Created>(spec)?;
        let record = self.context.record(created)?;
        let driver = Arc::try_new(SharedCq::new(
            self.context.clone(),
            self.deferred.clone(),
            record,
            cq.handle,
        ))?;
        Ok(NewCq {
            handle: cq.keep(),
            capacity: driver.capacity(),
            ring: Completions(driver.clone()),
            driver,
        })
    }

    fn create_qp(&self, spec: &QpSpec, attached: Attached<'_, Self>) -> Result<NewQp<Self>> {
        let (qp, qp_num, cap, created) = self.context.kernel.create_qp::<Created>(spec)?;
        let record = self.context.record::<ferroce_engine::qp::Qp>(created)?;
        let own_receives = || {
            let queue = Record::new(record.arena(), record.receives.get()).ok_or_else(unmapped)?;
            Receives::new(self.context.clone(), queue, Some(record.clone()))
        };
        let receives = (cap.max_recv_wr != 0).then(own_receives).transpose()?;
        let member = Arc::try_new(Member::new(Requester::new(
            self.context.clone(),
            record,
            qp_num,
        )))?;
        let cqs = [attached.send_cq.clone(), attached.recv_cq.clone()];
        let sends = Sends::new(member.clone(), self.deferred.clone(), cqs, cap.max_send_wr)?;
        let driver = DirectQp {
            member,
            deferred: self.deferred.clone(),
        };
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
        let (srq, max_sge, created) = self.context.kernel.create_srq::<Created>(spec)?;
        let ring = Receives::new(self.context.clone(), self.context.record(created)?, None)?;
        Ok(NewSrq {
            handle: srq.keep(),
            capacity: ring.capacity(),
            max_sge,
            ring,
            driver: (),
        })
    }
}
