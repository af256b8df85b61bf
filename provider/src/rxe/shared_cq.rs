//! What a CQ's QPs, and pollers that hold no lock, use of it.

use std::sync::Mutex;

use triomphe::Arc;

use super::cqe::CqReader;
use super::shards::Shards;
use crate::abi::rxe::queue;
use crate::driver::DriverCq;
use crate::error::Result;
use crate::ring::locked;

pub struct SharedCq {
    pub reader: CqReader,
    pub shards: Mutex<Shards>,
}

impl DriverCq for Arc<SharedCq> {
    fn is_empty(&self) -> bool {
        self.reader
            .header
            .are_equal::<{ queue::PRODUCER }, { queue::CONSUMER }>()
    }

    fn is_idle(&self) -> bool {
        self.is_empty()
    }

    fn arm(&self, handle: u32, solicited_only: bool) -> Result<()> {
        locked(&self.shards).arm(self.reader.kernel, handle, solicited_only)
    }

    fn destroy_hidden(&self) -> Result<[u32; 2]> {
        locked(&self.shards).destroy_hidden(self.reader.kernel)
    }
}
