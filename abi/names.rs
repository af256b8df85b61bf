//! The names that `verbs.h` gives to numbers.

use crate::sys::*;
use crate::verbs::{WR_ATOMIC_WRITE as IBV_WR_ATOMIC_WRITE, WR_FLUSH as IBV_WR_FLUSH};

/// The name of whichever constant equals the value.
macro_rules! name_of {
    ($value:expr; $($constant:ident),* $(,)?) => {
        match $value {
            $($constant => Some(stringify!($constant)),)*
            _ => None,
        }
    };
}

fn short(name: Option<&str>, prefix: &str, kind: &str, value: u32) -> String {
    name.map_or_else(
        || format!("{kind} {value}"),
        |name| name.trim_start_matches(prefix).into(),
    )
}

pub fn state(state: ibv_qp_state) -> String {
    let name = name_of!(state; IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_SQE, IBV_QPS_ERR);
    short(name, "IBV_QPS_", "state", state)
}

pub fn qp_type(qp_type: ibv_qp_type) -> String {
    let name = name_of!(qp_type; IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV);
    short(name, "IBV_QPT_", "type", qp_type)
}

pub fn opcode(opcode: ibv_wr_opcode) -> String {
    let name = name_of!(opcode;
        IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
        IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_LOCAL_INV,
        IBV_WR_BIND_MW, IBV_WR_SEND_WITH_INV, IBV_WR_TSO, IBV_WR_FLUSH, IBV_WR_ATOMIC_WRITE,
    );
    name.map_or_else(|| format!("opcode {opcode}"), Into::into)
}

pub fn status(status: ibv_wc_status) -> String {
    let name = name_of!(status;
        IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR,
        IBV_WC_MW_BIND_ERR, IBV_WC_BAD_RESP_ERR, IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR,
        IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR,
        IBV_WC_FATAL_ERR, IBV_WC_GENERAL_ERR,
    );
    name.map_or_else(|| format!("status {status}"), Into::into)
}

pub fn event(event: ibv_event_type) -> String {
    let name = name_of!(event;
        IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR,
        IBV_EVENT_COMM_EST, IBV_EVENT_SQ_DRAINED, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_PORT_ACTIVE,
        IBV_EVENT_PORT_ERR, IBV_EVENT_SRQ_ERR, IBV_EVENT_SRQ_LIMIT_REACHED,
        IBV_EVENT_QP_LAST_WQE_REACHED, IBV_EVENT_GID_CHANGE,
    );
    name.map_or_else(|| format!("event type {event}"), Into::into)
}

/// The `IBV_QP_*` bits of a mask, joined as they would be typed.
pub fn attributes(mask: u32) -> String {
    let name = |bit: u32| {
        name_of!(mask & 1 << bit;
            IBV_QP_STATE, IBV_QP_CUR_STATE, IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_ACCESS_FLAGS,
            IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_AV, IBV_QP_PATH_MTU, IBV_QP_TIMEOUT,
            IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_RQ_PSN, IBV_QP_MAX_QP_RD_ATOMIC,
            IBV_QP_ALT_PATH, IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN, IBV_QP_MAX_DEST_RD_ATOMIC,
            IBV_QP_PATH_MIG_STATE, IBV_QP_CAP, IBV_QP_DEST_QPN,
        )
    };
    (0..u32::BITS)
        .filter_map(name)
        .collect::<Vec<_>>()
        .join(" | ")
}
