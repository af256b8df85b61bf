//! Commands on CQs, QPs and SRQs. `R` is the driver's own response, which says where its rings are.

use std::os::fd::RawFd;

use super::command::Command;
use super::{Kernel, Object, Undo};
use crate::abi::Plain;
use crate::abi::sys::*;
use crate::error::Result;

/// In each of the three, `user_handle` comes back in events, which go to `event_fd` if one is
/// given and otherwise to the first descriptor that the context was opened with.
#[derive(Clone, Copy, Default)]
pub struct CqSpec {
    pub entries: u32,
    pub vector: u32,
    pub channel: Option<RawFd>,
    pub user_handle: u64,
    pub event_fd: Option<RawFd>,
}

#[derive(Clone, Copy, Default)]
pub struct QpSpec {
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    pub qp_type: ibv_qp_type,
    pub cap: ib_uverbs_qp_cap,
    pub signal_all: bool,
    pub user_handle: u64,
    pub event_fd: Option<RawFd>,
}

#[derive(Clone, Copy)]
pub struct SrqSpec {
    pub pd: u32,
    pub attr: ibv_srq_attr,
    pub user_handle: u64,
    pub event_fd: Option<RawFd>,
}

impl Kernel {
    pub fn create_cq<R: Plain + Default>(self, spec: &CqSpec) -> Result<(Undo, R)> {
        let mut response = R::default();
        let handle = Command::new(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE)
            .value(UVERBS_ATTR_CREATE_CQ_CQE, spec.entries)
            .value(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, spec.user_handle)
            .value(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, spec.vector)
            .optional_handle(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, spec.channel)
            .optional_handle(UVERBS_ATTR_CREATE_CQ_EVENT_FD, spec.event_fd)
            .output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &mut 0_u32)
            .output(UVERBS_ATTR_UHW_OUT, &mut response)
            .create(self, UVERBS_ATTR_CREATE_CQ_HANDLE)?;
        Ok((self.undo(Object::Cq, handle), response))
    }

    pub fn resize_cq<R: Plain + Default>(self, cq_handle: u32, cqe: u32) -> Result<R> {
        let request = ib_uverbs_resize_cq {
            cq_handle,
            cqe,
            ..Default::default()
        };
        let mut response = R::default();
        Command::invoke(
            IB_USER_VERBS_CMD_RESIZE_CQ,
            &request,
            &mut ib_uverbs_resize_cq_resp::default(),
        )
        .output(UVERBS_ATTR_UHW_OUT, &mut response)
        .run(self)?;
        Ok(response)
    }

    pub fn arm_cq(self, cq_handle: u32, solicited_only: bool) -> Result<()> {
        let request = ib_uverbs_req_notify_cq {
            cq_handle,
            solicited_only: solicited_only.into(),
        };
        self.invoke(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, &request)
    }

    /// Also returns the QP's number and its capacities.
    pub fn create_qp<R: Plain + Default>(
        self,
        spec: &QpSpec,
    ) -> Result<(Undo, u32, ib_uverbs_qp_cap, R)> {
        let (mut qp_num, mut cap, mut response) =
            (0_u32, ib_uverbs_qp_cap::default(), R::default());
        let flags = spec.signal_all.then_some(IB_UVERBS_QP_CREATE_SQ_SIG_ALL);
        let handle = Command::new(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)
            .handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE, spec.pd)
            .handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, spec.send_cq)
            .handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, spec.recv_cq)
            .optional_handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, spec.srq)
            .value(UVERBS_ATTR_CREATE_QP_USER_HANDLE, spec.user_handle)
            .input(UVERBS_ATTR_CREATE_QP_CAP, &spec.cap)
            .value(UVERBS_ATTR_CREATE_QP_TYPE, u64::from(spec.qp_type))
            .input_list(UVERBS_ATTR_CREATE_QP_FLAGS, flags.as_slice())
            .optional_handle(UVERBS_ATTR_CREATE_QP_EVENT_FD, spec.event_fd)
            .output(UVERBS_ATTR_CREATE_QP_RESP_CAP, &mut cap)
            .output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &mut qp_num)
            .output(UVERBS_ATTR_UHW_OUT, &mut response)
            .create(self, UVERBS_ATTR_CREATE_QP_HANDLE)?;
        Ok((self.undo(Object::Qp, handle), qp_num, cap, response))
    }

    pub fn modify_qp(self, change: &ib_uverbs_modify_qp) -> Result<()> {
        self.invoke(IB_USER_VERBS_CMD_MODIFY_QP, change)
    }

    pub fn move_qp(self, qp_handle: u32, state: ibv_qp_state) -> Result<()> {
        self.modify_qp(&ib_uverbs_modify_qp {
            qp_handle,
            attr_mask: IBV_QP_STATE,
            qp_state: state as u8,
            ..Default::default()
        })
    }

    pub fn query_qp(self, qp_handle: u32, attr_mask: u32) -> Result<ib_uverbs_query_qp_resp> {
        let request = ib_uverbs_query_qp {
            qp_handle,
            attr_mask,
            ..Default::default()
        };
        self.invoke(IB_USER_VERBS_CMD_QUERY_QP, &request)
    }

    pub fn qp_state(self, qp_handle: u32) -> Result<ibv_qp_state> {
        Ok(self.query_qp(qp_handle, IBV_QP_STATE)?.qp_state.into())
    }

    /// `command` is to attach or to detach, which take the same request.
    pub fn multicast(self, command: u32, qp_handle: u32, gid: [u8; 16], mlid: u16) -> Result<()> {
        self.invoke(
            command,
            &ib_uverbs_attach_mcast {
                gid,
                qp_handle,
                mlid,
                ..Default::default()
            },
        )
    }

    /// Also returns how many SGEs a receive may have.
    pub fn create_srq<R: Plain + Default>(self, spec: &SrqSpec) -> Result<(Undo, u32, R)> {
        let (mut max_sge, mut response) = (0_u32, R::default());
        let handle = Command::new(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE)
            .handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, spec.pd)
            .value(UVERBS_ATTR_CREATE_SRQ_TYPE, u64::from(IB_UVERBS_SRQT_BASIC))
            .value(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, spec.user_handle)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_WR, spec.attr.max_wr)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, spec.attr.max_sge)
            .value(UVERBS_ATTR_CREATE_SRQ_LIMIT, spec.attr.srq_limit)
            .optional_handle(UVERBS_ATTR_CREATE_SRQ_EVENT_FD, spec.event_fd)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &mut 0_u32)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &mut max_sge)
            .output(UVERBS_ATTR_UHW_OUT, &mut response)
            .create(self, UVERBS_ATTR_CREATE_SRQ_HANDLE)?;
        Ok((self.undo(Object::Srq, handle), max_sge, response))
    }

    pub fn modify_srq<R: Plain + Default>(self, change: &ib_uverbs_modify_srq) -> Result<R> {
        let mut response = R::default();
        Command::invoke(IB_USER_VERBS_CMD_MODIFY_SRQ, change, &mut ())
            .output_by_address(UVERBS_ATTR_UHW_IN, &mut response)
            .run(self)?;
        Ok(response)
    }

    pub fn query_srq(self, srq_handle: u32) -> Result<ib_uverbs_query_srq_resp> {
        let request = ib_uverbs_query_srq {
            srq_handle,
            ..Default::default()
        };
        self.invoke(IB_USER_VERBS_CMD_QUERY_SRQ, &request)
    }
}
