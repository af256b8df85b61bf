//! The RC connections of this process, so that a QP can find a peer that is also here.

use std::sync::{LazyLock, Mutex};

use rustc_hash::FxHashMap;
use triomphe::Arc;

use super::send::SendState;
use crate::ring::locked;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub qp_num: u32,
    pub dest_qp_num: u32,
    pub dgid: [u8; 16],
}

static CONNECTIONS: LazyLock<Mutex<FxHashMap<Ends, Arc<SendState>>>> =
    LazyLock::new(Mutex::default);

/// One direction of a connection, listed until it is dropped.
pub struct Connection {
    pub ends: Ends,
    pub sgid_index: u8,
    /// The first PSN that the responder expects.
    pub rq_psn: u32,
}

impl Connection {
    pub fn list(self, sender: &Arc<SendState>) -> Self {
        let mut connections = locked(&CONNECTIONS);
        if connections.try_reserve(1).is_ok() {
            connections.insert(self.ends, sender.clone());
        }
        drop(connections);
        self
    }

    /// The peer's send queue, for a connection whose two ends have the same GID.
    pub fn local_peer(&self) -> Option<Arc<SendState>> {
        let back = Ends {
            qp_num: self.ends.dest_qp_num,
            dest_qp_num: self.ends.qp_num,
            ..self.ends
        };
        locked(&CONNECTIONS).get(&back).cloned()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        locked(&CONNECTIONS).remove(&self.ends);
    }
}
