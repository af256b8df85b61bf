//! Requests, their completions, and which requests a completion stands for.

use std::collections::VecDeque;
use std::fmt;

use ferroce_abi::names;
use ferroce_abi::sys::*;
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Id;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, PartialEq)]
pub struct Buffer {
    pub addr: u64,
    pub length: u32,
    pub key: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// A QP or an SRQ.
    pub queue: Id,
    pub wr_id: u64,
    /// None for a receive.
    pub opcode: Option<u32>,
    pub signalled: bool,
    pub length: u64,
    /// None of them is empty. Inline data has none.
    pub buffers: SmallVec<Buffer, 1>,
    pub remote: Option<Buffer>,
}

impl Request {
    /// Whether the device writes into the buffers, and does not read them.
    pub fn fills_buffers(&self) -> bool {
        matches!(
            self.opcode,
            None | Some(IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD)
        )
    }

    /// Whether it uses up a receive of the peer's.
    pub fn needs_receive(&self) -> bool {
        matches!(
            self.opcode,
            Some(
                IBV_WR_SEND
                    | IBV_WR_SEND_WITH_IMM
                    | IBV_WR_SEND_WITH_INV
                    | IBV_WR_RDMA_WRITE_WITH_IMM
            )
        )
    }

    pub fn operation(&self) -> String {
        let name = self.opcode.map(names::opcode);
        name.map_or("RECV".into(), |name| name.replace("IBV_WR_", ""))
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, length, wr_id) = (self.operation(), self.length, self.wr_id);
        write!(f, "{operation} of {length} bytes with wr_id {wr_id}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Completed {
    pub cq: Id,
    pub qp: Id,
    pub wr_id: u64,
    pub status: u32,
    /// This and the length mean nothing after an error.
    pub is_receive: bool,
    pub byte_len: u32,
}

pub trait Outstanding {
    fn wr_id(&self) -> u64;
    fn signalled(&self) -> bool;
}

/// Takes from `queue` the request that has completed, after the unsignalled ones before it, and
/// tells `retired` of each whether it is that request. False if the queue has no such request.
///
/// Signalled ones before it stay: an SRQ completes out of order, and threads that post at once may
/// be recorded in another order than the device's.
pub fn retire<T: Outstanding>(
    queue: &mut VecDeque<T>,
    completed: &Completed,
    mut retired: impl FnMut(T, bool),
) -> bool {
    let failed = completed.status != IBV_WC_SUCCESS;
    let is_it = |it: &T| it.wr_id() == completed.wr_id && (it.signalled() || failed);
    if let Some(first) = queue.pop_front_if(|it| is_it(it)) {
        retired(first, true);
        return true;
    }
    let Some(position) = queue.iter().position(is_it) else {
        return false;
    };
    let mut kept = 0;
    for at in 0..=position {
        if at < position && queue[kept].signalled() {
            kept += 1;
        } else if let Some(request) = queue.remove(kept) {
            retired(request, at == position);
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Outstanding for (u64, bool) {
        fn wr_id(&self) -> u64 {
            self.0
        }

        fn signalled(&self) -> bool {
            self.1
        }
    }

    /// The ids that are retired, and those that are left.
    fn after(queue: &[(u64, bool)], wr_id: u64, status: u32) -> [Vec<u64>; 2] {
        let completed = Completed {
            cq: 0,
            qp: 0,
            wr_id,
            status,
            is_receive: false,
            byte_len: 0,
        };
        let (mut queue, mut retired) = (queue.iter().copied().collect(), Vec::new());
        retire(&mut queue, &completed, |it, _| retired.push(it.0));
        [retired, queue.iter().map(|it| it.0).collect()]
    }

    #[test]
    fn a_completion_stands_for_the_unsignalled_requests_before_it() {
        let queue = [(7, false), (1, true), (2, false), (7, true), (3, false)];
        assert_eq!(
            after(&queue, 7, IBV_WC_SUCCESS),
            [vec![7, 2, 7], vec![1, 3]]
        );
        assert_eq!(after(&queue, 2, IBV_WC_SUCCESS)[0], []);
        assert_eq!(after(&queue, 7, IBV_WC_WR_FLUSH_ERR)[0], [7]);
    }
}
