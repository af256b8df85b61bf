//! Creating, modifying and destroying queue pairs.

use std::fmt;
use std::sync::Mutex;

use triomphe::Arc;

use super::context::EventFd;
use super::cq::{Cq, Membership};
use super::last_wqe::LastWqe;
use super::object::{Public, build};
use super::pd::Pd;
use super::qp_attr;
use super::query::copy_fields;
use super::srq::Srq;
use crate::abi::sys::*;
use crate::abi::{libibverbs, names};
use crate::driver::{Attached, Driver, DriverQp};
use crate::error::{Errno, Error, Result};
use crate::explain::{self, History, NO_USERS, Use, User};
use crate::kernel::{Object, QpSpec};
use crate::queues::{FlushState, Member, ReceiveQueue, SendQueue, Sender, Side};
use crate::request::Limits;
use crate::ring::locked;

#[repr(C)]
pub struct Qp<D: Driver> {
    pub public: Public<libibverbs::Qp>,
    pub(super) flush_state: FlushState,
    pub sends: SendQueue<D>,
    pub receives: ReceiveQueue<D::Receives>,
    pub driver: D::Qp,
    /// Keeps state changes apart, and says whether the QP is destroyed. It is taken after a
    /// queue's lock, never before.
    pub(super) control: Mutex<bool>,
    pub(super) qp_num: u32,
    pub(super) qp_type: ibv_qp_type,
    signal_all: bool,
    cap: ibv_qp_cap,
    pub pd: Arc<Pd<D>>,
    cqs: [Membership<D>; 2],
    srq: Option<Arc<Srq<D>>>,
    pub(super) history: Mutex<History>,
    last_wqe: Mutex<LastWqe>,
    /// Of its PD, its CQs and its SRQ.
    _uses: [Use; 4],
}

pub struct QpRequest<D: Driver> {
    pub pd: Arc<Pd<D>>,
    pub send_cq: Arc<Cq<D>>,
    pub recv_cq: Arc<Cq<D>>,
    pub srq: Option<Arc<Srq<D>>>,
    pub qp_type: ibv_qp_type,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub send_ops_flags: u64,
    pub event_fd: EventFd,
}

impl<D: Driver> Qp<D> {
    /// `public` has the program's context and the extended calls filled in.
    pub fn create(request: QpRequest<D>, mut public: libibverbs::Qp) -> Result<Arc<Self>> {
        let QpRequest {
            pd,
            send_cq,
            recv_cq,
            srq,
            qp_type,
            mut cap,
            signal_all,
            send_ops_flags,
            event_fd,
        } = request;
        let context = pd.context.clone();
        let opcodes = D::opcodes(qp_type, context.device_flags()?).ok_or_else(|| {
            error!(
                EOPNOTSUPP,
                "this device has no {} QPs",
                names::qp_type(qp_type)
            )
        })?;
        let missing = send_ops_flags & !opcodes.send_ops_flags();
        require!(
            missing == 0,
            EOPNOTSUPP,
            "send_ops_flags has bits {missing:#x}, which {} QPs of this device and kernel cannot do",
            names::qp_type(qp_type)
        );
        let mut spec = QpSpec {
            pd: pd.handle(),
            send_cq: send_cq.public.handle(),
            recv_cq: recv_cq.public.handle(),
            srq: srq.as_ref().map(|srq| srq.public.handle()),
            qp_type,
            signal_all,
            event_fd,
            ..Default::default()
        };
        copy_fields!(cap => spec.cap; max_send_wr, max_inline_data);
        // Newer kernels fail even inline data on a queue that has no SGE.
        spec.cap.max_send_sge = cap.max_send_sge.max(1);
        if srq.is_none() {
            copy_fields!(cap => spec.cap; max_recv_wr, max_recv_sge);
        }
        let cqs = [Membership::reserve(send_cq)?, Membership::reserve(recv_cq)?];

        let qp = build(|user_handle| {
            let [Membership(send_cq), Membership(recv_cq)] = &cqs;
            let attached = Attached {
                send_cq: &send_cq.completions.driver,
                recv_cq: &recv_cq.completions.driver,
                srq: srq.as_ref().map(|srq| &srq.driver),
                regions: &context.regions,
            };
            let new = (context.driver.create_qp(
                &QpSpec {
                    user_handle,
                    ..spec
                },
                attached,
            ))
            .map_err(|error| {
                error.explain(|errno| {
                    explain::create_qp(context.kernel, &spec, D::MAX_INLINE, errno)
                })
            })?;
            copy_fields!(new.cap => cap; max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data);
            public.qp.qp_base = ibv_qp {
                context: context.public(),
                pd: pd.public.pointer(),
                send_cq: send_cq.public.pointer(),
                recv_cq: recv_cq.public.pointer(),
                srq: srq
                    .as_ref()
                    .map_or(std::ptr::null_mut(), |srq| srq.public.pointer()),
                handle: new.handle,
                qp_num: new.qp_num,
                state: IBV_QPS_RESET,
                qp_type,
                mutex: libc::PTHREAD_MUTEX_INITIALIZER,
                cond: libc::PTHREAD_COND_INITIALIZER,
                ..public.qp.qp_base
            };
            let limits = Limits {
                qp_type,
                opcodes,
                max_sge: cap.max_send_sge,
                max_inline: cap.max_inline_data,
            };
            let sender = Sender::new(new.sends, limits, context.regions.clone(), pd.handle());
            let (sharing, user) = (pd.sharing(), User::Qp(new.qp_num));
            let srq_users = srq.as_ref().map_or(&NO_USERS, |srq| &srq.users);
            let recv_cq_users = if Arc::ptr_eq(send_cq, recv_cq) {
                &NO_USERS
            } else {
                &recv_cq.users
            };
            let uses =
                [&pd.users, &send_cq.users, recv_cq_users, srq_users].map(|users| users.add(user));
            Ok(Self {
                public: Public::new(public),
                flush_state: FlushState::new(),
                sends: SendQueue::new(sender, sharing),
                receives: ReceiveQueue::new(new.receives, cap.max_recv_sge, !D::IS_IWARP, sharing),
                driver: new.driver,
                control: Mutex::new(false),
                qp_num: new.qp_num,
                qp_type,
                signal_all,
                cap,
                history: Mutex::default(),
                last_wqe: Mutex::default(),
                _uses: uses,
                pd,
                cqs,
                srq,
            })
        })?;
        for Membership(cq) in &qp.cqs {
            cq.completions.members.insert(qp.qp_num, qp.clone());
        }
        Ok(qp)
    }

    pub fn cap(&self) -> ibv_qp_cap {
        self.cap
    }

    #[cold]
    pub fn explain_refused_receive(&self, error: Error) -> Error {
        match (&self.srq, error.errno) {
            (Some(_), Errno::EINVAL | Errno::ENOMEM) => {
                error!(EINVAL, "the QP uses an SRQ; post with ibv_post_srq_recv")
            }
            _ => explain::full_queue(error, "max_recv_wr", self.cap.max_recv_wr),
        }
    }

    pub(super) fn cq(&self, side: Side) -> &Cq<D> {
        &self.cqs[side as usize].0
    }

    pub fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        let change = qp_attr::to_kernel(self.public.handle(), attr, mask)?;
        let state = (mask & IBV_QP_STATE != 0).then_some(attr.qp_state);
        let apply = || -> Result<()> {
            let _control = locked(&self.control);
            self.driver.modify(&change)?;
            if let Some(state) = state {
                self.sends.set_state(state);
                locked(&self.history).note_state(state, &self.pd.context.device);
                self.flush_state.set_failure_seen(state == IBV_QPS_ERR);
                if state == IBV_QPS_RESET {
                    locked(&self.last_wqe).note_reset();
                }
            }
            Ok(())
        };
        let result = match state {
            // A reset wipes the rings, so no post may be half done.
            Some(IBV_QPS_RESET) => (self.sends).reset(|| self.receives.reset(!D::IS_IWARP, apply)),
            Some(IBV_QPS_INIT) => apply().map(|()| self.receives.leave_reset()),
            _ => apply(),
        };
        match state.filter(|_| result.is_ok()) {
            Some(IBV_QPS_RESET) => self.purge_cqs(),
            // An iWARP disconnect, which may be the first sign that the QP failed long ago.
            Some(IBV_QPS_SQD | IBV_QPS_SQE) if D::IS_IWARP => {
                self.flush_if_failed(Side::Receive);
            }
            _ => {}
        }
        let context = &self.pd.context;
        result.map_err(|error| {
            error.explain(|errno| match !D::IS_IWARP {
                true => explain::modify_qp(
                    context.kernel,
                    &context.device,
                    self.public.handle(),
                    self.qp_type,
                    attr,
                    mask,
                    errno,
                ),
                false => (state == Some(IBV_QPS_RTS))
                    .then(|| "an iWARP QP reaches RTS only through librdmacm".into()),
            })
        })
    }

    pub fn query(&self, mask: u32) -> Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        qp_attr::check_query_mask(mask)?;
        let mut attr = qp_attr::from_kernel(
            &self
                .pd
                .context
                .kernel
                .query_qp(self.public.handle(), mask)?,
        );
        attr.cap = self.cap;
        let init = ibv_qp_init_attr {
            qp_context: self.public.user_context(),
            send_cq: self.cq(Side::Send).public.pointer(),
            recv_cq: self.cq(Side::Receive).public.pointer(),
            srq: self
                .srq
                .as_ref()
                .map_or(std::ptr::null_mut(), |srq| srq.public.pointer()),
            cap: self.cap,
            qp_type: self.qp_type,
            sq_sig_all: self.signal_all.into(),
        };
        Ok((attr, init))
    }

    /// Called for each `IBV_EVENT_QP_LAST_WQE_REACHED`. True if the program has had it already.
    pub fn repeats_last_wqe(&self) -> bool {
        let destroyed = locked(&self.control);
        locked(&self.last_wqe).note_event(|| {
            !*destroyed
                && (self.query(IBV_QP_STATE)).is_ok_and(|(attr, _)| attr.qp_state == IBV_QPS_ERR)
        })
    }

    pub fn attach_multicast(&self, gid: [u8; 16], lid: u16) -> Result<()> {
        (self.pd.context.kernel.multicast(
            IB_USER_VERBS_CMD_ATTACH_MCAST,
            self.public.handle(),
            gid,
            lid,
        ))
        .map_err(|error| error.explain(|errno| explain::attach_multicast(self.qp_type, gid, errno)))
    }

    pub fn detach_multicast(&self, gid: [u8; 16], lid: u16) -> Result<()> {
        let context = &self.pd.context;
        (context.unless_removed(context.kernel.multicast(
            IB_USER_VERBS_CMD_DETACH_MCAST,
            self.public.handle(),
            gid,
            lid,
        )))
        .map_err(|error| error.explain(explain::detach_multicast))
    }

    fn purge_cqs(&self) {
        let [Membership(send_cq), Membership(recv_cq)] = &self.cqs;
        send_cq.completions.purge(self.qp_num);
        if !Arc::ptr_eq(send_cq, recv_cq) {
            recv_cq.completions.purge(self.qp_num);
        }
    }

    pub fn destroy(&self) -> Result<()> {
        let mut destroyed = locked(&self.control);
        self.driver.before_destroy();
        let events = self.pd.context.destroy(Object::Qp, self.public.handle())?;
        *destroyed = true;
        drop(destroyed);
        // Before the wait, which may be long: the kernel can give this number to another QP.
        self.purge_cqs();
        for side in [Side::Send, Side::Receive] {
            let cq = &self.cq(side).completions;
            cq.late_flushes.remove(self, side);
            cq.members.remove(self.qp_num, self);
        }
        self.public.await_events(events);
        Ok(())
    }
}

impl<D: Driver> fmt::Display for Qp<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} QP {}", names::qp_type(self.qp_type), self.qp_num)
    }
}
