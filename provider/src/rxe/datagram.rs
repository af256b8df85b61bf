//! The packet type of a received datagram.
//!
//! RoCE has no service levels, and mlx5 gives the packet's type in `sl` instead. UCX relies on that
//! to find the destination address in the routing header. rxe's CQE does not have the type, so it
//! is read from the header itself, which the kernel put at the start of the receive's buffer.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use triomphe::Arc;

use super::queue::{Queue, SharedQueue};
use super::wqe::read_receive;
use crate::abi::rxe::receive::DATA;
use crate::abi::verbs::Sge;
use crate::error::Result;
use crate::regions::Regions;
use crate::ring::locked;

const PACKET_TYPE_IPV6: u8 = 1;
const PACKET_TYPE_IPV4: u8 = 2;

/// The UD QPs whose receives complete on one CQ, by number.
#[derive(Default)]
pub struct DatagramQps {
    by_number: Mutex<FxHashMap<u32, DatagramQp>>,
    any: AtomicBool,
}

struct DatagramQp {
    /// Tells it from a later QP that has the same number.
    id: u64,
    receives: SharedQueue<DATA>,
    regions: Arc<Regions>,
    /// The index after the WQE that completed last.
    next: u32,
    last_type: u8,
}

impl DatagramQps {
    /// Whether there ever was one.
    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub fn add(
        &self,
        qp_num: u32,
        id: u64,
        receives: SharedQueue<DATA>,
        regions: Arc<Regions>,
    ) -> Result<()> {
        let mut qps = locked(&self.by_number);
        qps.try_reserve(1)?;
        let qp = DatagramQp {
            id,
            receives,
            regions,
            next: 0,
            last_type: PACKET_TYPE_IPV4,
        };
        qps.insert(qp_num, qp);
        self.any.store(true, Relaxed);
        Ok(())
    }

    pub fn remove(&self, qp_num: u32, id: u64) {
        let mut qps = locked(&self.by_number);
        if qps.get(&qp_num).is_some_and(|qp| qp.id == id) {
            qps.remove(&qp_num);
        }
    }

    /// A reset consumes WQEs without completing them.
    pub fn skip_discarded(&self, qp_num: u32) {
        if let Some(qp) = locked(&self.by_number).get_mut(&qp_num) {
            qp.next = locked(&qp.receives).outgoing().1.get();
        }
    }

    /// If the buffer is gone, or the WQE was overwritten, the type of the datagram before stands in.
    pub fn packet_type(&self, qp_num: u32, wr_id: u64) -> u8 {
        let mut qps = locked(&self.by_number);
        let Some(qp) = qps.get_mut(&qp_num) else {
            return PACKET_TYPE_IPV4;
        };
        if let Some((index, sge)) = find_buffer(&locked(&qp.receives), qp.next, wr_id) {
            qp.next = index.wrapping_add(1);
            // An IPv4 header lies at the end of the 40 bytes, behind zeros.
            let mut version = [0];
            if qp.regions.read(sge, &mut version).is_ok() {
                qp.last_type = match version[0] >> 4 {
                    6 => PACKET_TYPE_IPV6,
                    _ => PACKET_TYPE_IPV4,
                };
            }
        }
        qp.last_type
    }
}

/// A WQE stays in the ring until a later one overwrites it. The one wanted is at `from`, unless
/// other QPs share the ring.
fn find_buffer(queue: &Queue<DATA>, from: u32, wr_id: u64) -> Option<(u32, Sge)> {
    (0..=queue.capacity())
        .map(|ahead| from.wrapping_add(ahead))
        .filter(|&index| queue.slot(index).read::<0, u64>() == wr_id)
        .find_map(|index| Some((index, read_receive(queue.slot(index)).buffers().next()?)))
}
