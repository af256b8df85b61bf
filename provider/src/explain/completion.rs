//! What an error completion usually means on these drivers.

use super::{Device, names};
use crate::abi::sys::*;

pub fn status(device: &Device, status: ibv_wc_status) -> String {
    let meaning = match status {
        IBV_WC_WR_FLUSH_ERR => {
            "the QP is in ERR, so the request was flushed; the first error before this one is the cause"
        }
        IBV_WC_LOC_LEN_ERR => {
            "the message was longer than the receive's buffers (a UD receive needs 40 bytes more, for the GRH)"
        }
        IBV_WC_LOC_PROT_ERR => {
            "an SGE's lkey is wrong, of another PD, lacks IBV_ACCESS_LOCAL_WRITE, or does not cover its range"
        }
        IBV_WC_LOC_QP_OP_ERR => {
            "the kernel could not carry out the request; rxe also reports a bad lkey, a short receive, a bad key to invalidate and a missing route this way"
        }
        IBV_WC_MW_BIND_ERR => {
            "the MR lacks IBV_ACCESS_MW_BIND or does not cover the range, or the window's key or state is wrong"
        }
        IBV_WC_BAD_RESP_ERR => "the peer's response did not fit the request",
        IBV_WC_LOC_ACCESS_ERR => "the peer named local memory that its key does not allow",
        IBV_WC_REM_INV_REQ_ERR => {
            "the peer refused the request: its receive is too short, its qp_access_flags or max_dest_rd_atomic do not allow the operation, or path_mtu differs"
        }
        IBV_WC_REM_ACCESS_ERR => {
            "the rkey is wrong or stale, its MR lacks the IBV_ACCESS_REMOTE_* right, or the range lies outside it"
        }
        IBV_WC_REM_OP_ERR => {
            "the peer failed to place the message: its receive is too short or has a bad lkey"
        }
        IBV_WC_RETRY_EXC_ERR => {
            "the peer never answered: it is gone or not in RTR, the GID, QP number or PSN is wrong, path_mtu is over the link's MTU, or UDP port 4791 is blocked; try `ferroce doctor --peer`"
        }
        IBV_WC_RNR_RETRY_EXC_ERR => {
            "the peer had no receive posted; post receives before the sender starts, or set rnr_retry to 7 to wait for ever"
        }
        _ => "the kernel failed the request; see dmesg",
    };
    let mut line = format!("{}: {meaning}", names::status(status));
    if matches!(status, IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR) {
        let moved = device.moved_counters();
        if !moved.is_empty() {
            line += &format!(
                " (counters of {} since it was opened: {})",
                device.name,
                moved.join(", ")
            );
        }
    }
    line
}
