//! The InfiniBand rules on what each change of a QP's state takes.

use crate::sys::*;

/// The attributes that a change of state needs, and those that it may have. None if there is no
/// such change.
pub fn attributes(
    from: ibv_qp_state,
    to: ibv_qp_state,
    qp_type: ibv_qp_type,
) -> Option<(u32, u32)> {
    let by_type = |ud: u32, connected: u32, also_rc: u32| match qp_type {
        IBV_QPT_UD => ud,
        IBV_QPT_UC => connected,
        _ => connected | also_rc,
    };
    let initial = IBV_QP_PKEY_INDEX | IBV_QP_PORT | by_type(IBV_QP_QKEY, IBV_QP_ACCESS_FLAGS, 0);
    let path = IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS;
    let running = IBV_QP_CUR_STATE
        | by_type(
            IBV_QP_QKEY,
            path | IBV_QP_PATH_MIG_STATE,
            IBV_QP_MIN_RNR_TIMER,
        );
    let receiving = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let sending = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    Some(match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_ERR) => return None,
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (initial, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, initial),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            by_type(
                0,
                IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
                receiving,
            ),
            IBV_QP_PKEY_INDEX | by_type(IBV_QP_QKEY, path, 0),
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN | by_type(0, 0, sending), running),
        (IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE, IBV_QPS_RTS) => (0, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (IBV_QPS_SQD, IBV_QPS_SQD) => {
            let connected = IBV_QP_AV | path | IBV_QP_PATH_MIG_STATE;
            (
                0,
                IBV_QP_PKEY_INDEX
                    | by_type(IBV_QP_QKEY, connected, IBV_QP_PORT | receiving | sending),
            )
        }
        _ => return None,
    })
}
