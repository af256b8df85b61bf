//! The direct path: RC traffic between processes on one host, carried around the kernel.
//!
//! [`Direct`] wraps the rxe driver, and takes its place only if `FERROCE_DIRECT` is set.
//! `docs/direct-path.md` explains the protocol. `shared` has its format; `route`, `carry` and
//! `link` are the sender; `lane`, `receives` and `cq` are the receiver; `qp` ties them together.

mod arena;
mod carry;
mod cq;
mod helper;
mod home;
mod importer;
mod lane;
mod link;
mod os;
mod qp;
mod receives;
mod registry;
mod route;
mod shared;
mod staged;
mod wait;
mod waker;
mod wrappers;

use std::ffi::CStr;
use std::sync::Arc;

use self::cq::Cq;
use self::helper::Helper;
use self::home::Home;
pub use self::importer::withdraw_region;
use self::lane::Facts;
use self::qp::Qp;
use self::receives::Receives;
use self::wrappers::{Sends, Watch};
use crate::abi::sys::*;
use crate::driver::{Attached, Driver, NewCq, NewQp, NewSrq};
use crate::error::Result;
use crate::explain::names;
use crate::kernel::{CqSpec, Kernel, QpSpec, Region, SrqSpec};
use crate::request::Opcodes;
use crate::rxe::Rxe;

/// The most messages that wait in the inbox of a QP with an SRQ. Further ones use the kernel.
const LARGEST_SRQ_INBOX: u32 = 1024;

fn is_set(name: &str) -> bool {
    match std::env::var_os(name)
        .unwrap_or_default()
        .to_string_lossy()
        .trim()
    {
        "1" => true,
        "" | "0" => false,
        other => {
            crate::log::write(format_args!("{name} is {other:?}, not 0 or 1; using 0"));
            false
        }
    }
}

pub struct Direct {
    kernel: Kernel,
    rxe: Rxe,
    /// An error if the context cannot share its state.
    helper: Result<Arc<Helper>>,
}

/// Where a QP's receives come from.
pub struct Source {
    receives: Arc<Receives>,
    pd: u32,
    /// How many messages its inbox should hold.
    depth: u32,
}

impl Direct {
    fn helper(&self) -> Option<&Arc<Helper>> {
        self.helper
            .as_ref()
            .ok()
            .filter(|helper| helper.home.is_ours())
    }
}

impl Driver for Direct {
    const NAME: &CStr = Rxe::NAME;
    const ID: rdma_driver_id = Rxe::ID;
    const ABI_VERSIONS: (u32, u32) = Rxe::ABI_VERSIONS;
    const MAX_INLINE: u32 = Rxe::MAX_INLINE;
    const PROGRAM_SETS_STATE: bool = Rxe::PROGRAM_SETS_STATE;
    const HAS_ATOMIC_WRITE: bool = Rxe::HAS_ATOMIC_WRITE;
    type UnusedData = <Rxe as Driver>::UnusedData;

    type Completions = Arc<Cq>;
    type CqWatch = Arc<Cq>;
    type Sends = Sends;
    type Receives = Arc<Receives>;
    type QpWatch = Watch;
    type SrqWatch = Source;

    fn is_wanted() -> bool {
        is_set("FERROCE_DIRECT")
    }

    fn open(kernel: Kernel) -> Result<Self> {
        // A kernel without Yama refuses this, and has no need of it.
        if is_set("FERROCE_DIRECT_PTRACE") && os::allow_any_tracer().is_ok() {
            info!("FERROCE_DIRECT_PTRACE: any process of this user may now trace this one");
        }
        let (rxe, helper) = (Rxe::open(kernel)?, Home::new(kernel).map(Helper::new));
        Ok(Self {
            kernel,
            rxe,
            helper,
        })
    }

    fn close(&self) {
        if let Ok(helper) = &self.helper {
            helper.close();
            helper.home.close();
        }
    }

    fn opcodes(qp_type: ibv_qp_type, device_flags: u64) -> Option<Opcodes> {
        Rxe::opcodes(qp_type, device_flags)
    }

    fn add_region(&self, lkey: u32, region: &Region) {
        if let Some(helper) = self.helper() {
            helper.add_region(lkey, region);
        }
    }

    fn remove_region(&self, lkey: u32) {
        // Also in the child of a fork, where deregistering takes the region from the parent too.
        if let Ok(helper) = &self.helper {
            helper.remove_regions([lkey]);
        }
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq<Self>> {
        let new = self.rxe.create_cq(spec)?;
        let (handle, capacity) = (new.handle, new.capacity);
        let cq = Cq::new(self.kernel, new, spec.channel.is_some());
        Ok(NewCq {
            handle,
            capacity,
            ring: cq.clone(),
            watch: cq,
        })
    }

    fn create_qp(&self, spec: &QpSpec, attached: Attached<'_, Self>) -> Result<NewQp<Self>> {
        let (send_cq, recv_cq) = (&attached.send_cq.watch, &attached.recv_cq.watch);
        let new = self.rxe.create_qp(
            spec,
            Attached {
                send_cq,
                recv_cq,
                srq: None,
            },
        )?;
        let (receives, watch) = (new.receives.map(Receives::new), Arc::new(new.watch));
        let own = receives.clone().map(|receives| Source {
            receives,
            pd: spec.pd,
            depth: spec.cap.max_recv_wr,
        });

        let publish = || {
            let qp_type = spec.qp_type;
            require!(
                qp_type == IBV_QPT_RC,
                EOPNOTSUPP,
                "it is a {} QP",
                names::qp_type(qp_type)
            );
            let helper = (self.helper.as_ref())
                .map_err(|error| error!(EIO, "the device has no direct path: {}", error.cause()))?;
            let source = (attached.srq.or(own.as_ref()))
                .ok_or_else(|| error!(EINVAL, "it has no receive queue"))?;
            require!(
                source.pd == spec.pd,
                EINVAL,
                "its SRQ belongs to another PD"
            );
            let facts = Facts {
                home: helper.home.clone(),
                qp_num: new.qp_num,
                handle: new.handle,
                pd: spec.pd,
                signal_all: spec.signal_all,
                inbox: source.depth.max(2).next_power_of_two(),
                receives: source.receives.clone(),
                has_srq: attached.srq.is_some(),
                sends: new.sends.queue().clone(),
                watch: watch.clone(),
            };
            let qp = helper
                .add(|| Qp::new(facts, attached.send_cq.clone(), attached.recv_cq.clone()))?;
            Ok((helper.clone(), qp))
        };
        let published: Result<_> = publish();
        if let Err(error) = &published {
            info!("QP {}: kernel path: {}", new.qp_num, error.cause());
            attached.srq.inspect(|srq| srq.receives.surrender());
        }
        let (sends, watch) = wrappers::wrap(new.sends, watch, published.ok());
        Ok(NewQp {
            handle: new.handle,
            qp_num: new.qp_num,
            cap: new.cap,
            sends,
            receives,
            watch,
        })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq<Self>> {
        let new = self.rxe.create_srq(spec)?;
        let ring = Receives::new(new.ring);
        // Each QP on an SRQ that holds nothing says so when it is connected.
        let holds = self
            .helper()
            .is_some_and(|helper| ring.start_holding(&helper.home).is_ok());
        if holds && spec.attr.srq_limit != 0 {
            info!(
                "SRQ {}: sends to it take the kernel path: it has a limit",
                new.handle
            );
            ring.surrender();
        }
        let watch = Source {
            receives: ring.clone(),
            pd: spec.pd,
            depth: spec.attr.max_wr.min(LARGEST_SRQ_INBOX),
        };
        Ok(NewSrq {
            handle: new.handle,
            capacity: new.capacity,
            max_sge: new.max_sge,
            ring,
            watch,
        })
    }
}
