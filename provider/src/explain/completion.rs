//! Why a request failed, or is making no progress.

use super::{Device, History};
use crate::abi::names;
use crate::abi::sys::*;
use crate::abi::verbs::Sge;
use crate::kernel::{Kernel, Region};
use crate::regions::{KeyFault, LocalKeys};
use crate::request::{Binding, Opcodes, Operands, Wqe};

/// What is known of the QP whose request it is.
pub struct Circumstances<'a> {
    pub device: &'a Device,
    pub kernel: Kernel,
    pub keys: LocalKeys<'a>,
    pub handle: u32,
    pub qp_type: ibv_qp_type,
    pub is_iwarp: bool,
    pub history: History,
}

pub const IWARP_DOES_NOT_RETRY: &str =
    "iWARP does not retry, so a send that arrives before its receive is posted ends the connection";

impl Circumstances<'_> {
    pub fn failure(&self, status: ibv_wc_status, wqe: Option<&Wqe>) -> String {
        let cause = (wqe.and_then(|wqe| self.exact_cause(status, wqe)))
            .unwrap_or_else(|| self.usual_cause(status, wqe));
        let request = wqe.map_or_else(String::new, |wqe| format!(" ({})", describe(wqe)));
        let mut line = format!("{}{request}: {cause}", names::status(status));
        if matches!(status, IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR) {
            let moved = self.device.moved_counters();
            if !moved.is_empty() {
                line += &format!(
                    " (counters of {} since it was opened: {})",
                    self.device.name,
                    moved.join(", ")
                );
            }
        }
        line
    }

    pub fn stall(&self, wqe: &Wqe, awaits_receive: bool) -> String {
        let mask = IBV_QP_STATE | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_TIMEOUT;
        let qp = self.kernel.query_qp(self.handle, mask).unwrap_or_default();
        let is_read = |opcode| opcode == IBV_WR_RDMA_READ || Opcodes::ATOMICS.contains(opcode);
        let cause = if self.is_iwarp {
            "the peer's TCP connection takes no more data, or an earlier read is unanswered".into()
        } else if u32::from(qp.qp_state) == IBV_QPS_SQD {
            "the QP is in SQD; move it back to RTS".into()
        } else if qp.max_rd_atomic == 0 && wqe.opcode().is_some_and(is_read) {
            "the QP's max_rd_atomic is 0, so it can send no read or atomic".into()
        } else if awaits_receive {
            "the peer has no receive posted".into()
        } else if self.met_no_receive(Some(wqe)) {
            "the peer probably has no receive posted (rcvd_rnr_err rose)".into()
        } else if self.qp_type != IBV_QPT_RC {
            "the network interface is not sending its packets".into()
        } else {
            let patience = match (qp.timeout, qp.retry_cnt) {
                (0, _) => "; with timeout 0 the request is never sent again",
                (_, 7) if !self.device.is_direct => "; with retry_cnt 7 rxe tries for ever",
                _ => "",
            };
            format!("the peer does not answer: {}{patience}", self.no_answer())
        };
        format!("({}): {cause}", describe(wqe))
    }

    fn no_answer(&self) -> &'static str {
        match self.device.is_direct {
            true => "it is gone or not in RTR, or either end's QP number or PSN is wrong",
            false => {
                "it is gone or not in RTR, the GID, QP number or PSN is wrong, path_mtu is over the link's MTU, or UDP port 4791 is blocked; try `ferroce doctor --peer`"
            }
        }
    }

    fn met_no_receive(&self, wqe: Option<&Wqe>) -> bool {
        let takes_a_receive = Opcodes::SENDS.and(Opcodes::of(&[
            IBV_WR_SEND_WITH_INV,
            IBV_WR_RDMA_WRITE_WITH_IMM,
        ]));
        (wqe.and_then(Wqe::opcode)).is_none_or(|opcode| takes_a_receive.contains(opcode))
            && (self.history.rnr_naks_before).is_some_and(|before| {
                self.device.await_fresh_counters();
                self.device.rnr_naks() > Some(before)
            })
    }

    fn exact_cause(&self, status: ibv_wc_status, wqe: &Wqe) -> Option<String> {
        match (status, wqe.send) {
            (IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR, _) => {
                (self.keys.first_fault(wqe)).map(|(sge, fault)| key_fault(sge, fault))
            }
            (IBV_WC_LOC_LEN_ERR, Some(_)) if self.qp_type == IBV_QPT_UD => {
                let mtu = self.kernel.active_mtu().ok()?;
                Some(format!("a datagram cannot be over the port's MTU of {mtu}"))
            }
            (IBV_WC_MW_BIND_ERR, Some(request)) => match request.operands {
                Operands::Bind(binding) => self.bind_fault(binding),
                _ => Some("only the present key of a bound type 2 window can be invalidated".into()),
            },
            (IBV_WC_REM_INV_REQ_ERR, None) => Some("the message was longer than the receive's buffers, or named a bad key to invalidate; the kernel does not say which".into()),
            _ => None,
        }
    }

    fn bind_fault(&self, binding: Binding) -> Option<String> {
        let sge = Sge {
            addr: binding.addr,
            length: binding.length.try_into().ok()?,
            lkey: binding.mr_lkey?,
        };
        let writes = binding.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        if let Err(fault) = self.keys.check(sge, writes) {
            return Some(key_fault(sge, fault));
        }
        (self.keys.region(sge.lkey)?.access & IBV_ACCESS_MW_BIND == 0)
            .then(|| format!("the MR with lkey {:#x} lacks IBV_ACCESS_MW_BIND", sge.lkey))
    }

    fn flush_cause(&self) -> String {
        match self.history.first_failure {
            Some(wr_id) => format!("the QP is in ERR since wr_id {wr_id} failed"),
            None if self.is_iwarp => format!(
                "the connection has ended, by a disconnect or an error at either end; {IWARP_DOES_NOT_RETRY}"
            ),
            None if self.history.was_stopped => "the program moved the QP to ERR, or disconnected it".into(),
            None => "the QP has failed: a completion still to be polled has the error, or else the peer sent a request that the QP refused".into(),
        }
    }

    fn usual_cause(&self, status: ibv_wc_status, wqe: Option<&Wqe>) -> String {
        match status {
            IBV_WC_WR_FLUSH_ERR => return self.flush_cause(),
            IBV_WC_LOC_LEN_ERR if self.qp_type == IBV_QPT_UD => {
                "the message was longer than the receive's buffers, of which the GRH takes 40 bytes"
            }
            IBV_WC_LOC_LEN_ERR => {
                "the message was longer than the receive's buffers, or the two ends differ in path_mtu"
            }
            IBV_WC_LOC_PROT_ERR => {
                "an SGE's lkey is wrong, of another PD, lacks IBV_ACCESS_LOCAL_WRITE, or does not cover its range"
            }
            IBV_WC_LOC_QP_OP_ERR if wqe.is_some_and(|wqe| wqe.send.is_some()) => {
                "the device could not send it: there is no route, the address handle was destroyed, or a QP of this type cannot do it"
            }
            IBV_WC_LOC_QP_OP_ERR => "the receive is too short, or has a bad lkey",
            IBV_WC_MW_BIND_ERR => {
                "the window's key is stale, it is a type 2 window that is bound already, or it is of another PD"
            }
            IBV_WC_BAD_RESP_ERR => "the peer's response did not fit the request",
            IBV_WC_LOC_ACCESS_ERR => "the peer named local memory that its rkey does not allow",
            IBV_WC_REM_INV_REQ_ERR => {
                "the peer refused the request: its receive is too short, its qp_access_flags or max_dest_rd_atomic do not allow the operation, or path_mtu differs"
            }
            IBV_WC_REM_ACCESS_ERR => {
                "the rkey is wrong or stale, its MR lacks the IBV_ACCESS_REMOTE_* right, or the range lies outside it"
            }
            IBV_WC_REM_OP_ERR => {
                "the peer failed to place the message: its receive has a bad lkey, or is too short"
            }
            // Linux 6.1 also spends `retry_cnt` while it waits for a receive.
            IBV_WC_RETRY_EXC_ERR if self.met_no_receive(wqe) => {
                "the peer probably had no receive posted (rcvd_rnr_err rose), and the wait used up retry_cnt; post receives before the sender starts, or set retry_cnt to 7"
            }
            IBV_WC_RETRY_EXC_ERR => return format!("the peer never answered: {}", self.no_answer()),
            IBV_WC_RNR_RETRY_EXC_ERR => {
                "the peer had no receive posted; post receives before the sender starts, or set rnr_retry to 7 to wait for ever"
            }
            _ => "the kernel failed the request; see dmesg",
        }
        .into()
    }
}

fn describe(wqe: &Wqe) -> String {
    let length = wqe.length;
    let Some(request) = wqe.send else {
        return format!("a receive of {length} bytes");
    };
    let name = names::opcode(request.opcode);
    match request.operands {
        Operands::Remote { addr, rkey }
        | Operands::Atomic { addr, rkey, .. }
        | Operands::Flush { addr, rkey, .. } => {
            format!("{name} of {length} bytes at remote address {addr:#x}, rkey {rkey:#x}")
        }
        Operands::Bind(Binding { old_rkey, .. }) => format!("{name} of rkey {old_rkey:#x}"),
        Operands::None => match request.opcode {
            IBV_WR_LOCAL_INV => format!("{name} of rkey {:#x}", request.imm_or_rkey),
            IBV_WR_SEND_WITH_INV => {
                format!("{name} of {length} bytes, rkey {:#x}", request.imm_or_rkey)
            }
            _ => format!("{name} of {length} bytes"),
        },
    }
}

pub fn key_fault(Sge { addr, length, lkey }: Sge, fault: KeyFault) -> String {
    let extent = |region: Region| format!("{} bytes at {:#x}", region.length, region.iova);
    let problem = match fault {
        KeyFault::Unknown => "names no MR; was that deregistered?".into(),
        KeyFault::OtherPd(region) => format!("is of PD {}, which is not the QP's", region.pd),
        KeyFault::OutOfRange(region) => format!("covers only {}", extent(region)),
        KeyFault::ReadOnly(region) => format!(
            "is of an MR ({}) that lacks IBV_ACCESS_LOCAL_WRITE",
            extent(region)
        ),
    };
    format!("lkey {lkey:#x}, given for {length} bytes at {addr:#x}, {problem}")
}
