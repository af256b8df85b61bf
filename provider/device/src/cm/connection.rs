//! One end of a connection: how far it has come, and what has been agreed.

use std::time::Instant;

use ferroce_abi::cm as abi;

use super::Handle;
use super::binding::PortName;

/// QP numbers and PSNs have 24 bits.
pub const MASK_24: u32 = 0xff_ffff;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    Closed,
}

/// Why a request has not reached a listener yet.
#[derive(Clone, Copy)]
pub enum Wait {
    ForListener(PortName),
    ForRoom(Handle),
}

/// What the two ends have agreed for this end's QP.
#[derive(Default)]
pub struct QpSettings {
    pub peer_number: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

impl QpSettings {
    pub fn learn(&mut self, peer: &abi::ConnParam, psn: u32) {
        (self.peer_number, self.sq_psn) = (peer.qp_num, psn);
        self.responder_resources = peer.responder_resources;
        self.initiator_depth = peer.initiator_depth;
        self.rnr_retry_count = peer.rnr_retry_count;
    }
}

pub struct Connection {
    pub phase: Phase,
    pub qp: QpSettings,
    /// As the listener sees it.
    pub request: (abi::ConnParam, abi::Ece),
    pub wait: Option<Wait>,
    pub peer: Option<Handle>,
    pub deadline: Option<Instant>,
}

impl Connection {
    pub fn new(handle: Handle, phase: Phase, request: (abi::ConnParam, abi::Ece)) -> Self {
        let qp = QpSettings {
            // Scattered, so that a QP takes nothing from its peer's last connection.
            rq_psn: handle.wrapping_mul(0x9e37_79b1) & MASK_24,
            retry_count: request.0.retry_count,
            ..QpSettings::default()
        };
        Self {
            phase,
            qp,
            request,
            wait: None,
            peer: None,
            deadline: None,
        }
    }

    /// Makes the passive end for `active`'s request.
    pub fn answering(requester: Handle, responder: Handle, active: &mut Self) -> Self {
        let mut passive = Self::new(responder, Phase::RequestReceived, active.request);
        passive.qp.learn(&active.request.0, active.qp.rq_psn);
        (active.peer, passive.peer) = (Some(responder), Some(requester));
        passive
    }
}
