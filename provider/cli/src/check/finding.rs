//! The kinds of mistake, and what is said of each.

use crate::observe::job::Moment;
use clap::ValueEnum;
use std::fmt;

#[derive(Clone, Copy, Eq, Hash, PartialEq, ValueEnum)]
pub enum Kind {
    SendQueueOverflow,
    ReceiveQueueOverflow,
    CqOverflow,
    BufferChanged,
    MemoryDeregistered,
    MemoryFreed,
    MemoryUnmapped,
    LocalKey,
    RemoteKey,
    ConnectionMismatch,
    UnacknowledgedEvents,
    MissedEvent,
    Stall,
    Leak,
    ThreadDomain,
    Size,
}

pub struct Finding {
    pub kind: Kind,
    pub what: String,
    /// What happened at each. The first is where the mistake showed.
    pub places: Vec<(String, Moment)>,
}

impl Kind {
    pub fn found(self, what: String, label: &str, at: Moment) -> Finding {
        let (kind, places) = (self, Vec::new());
        Finding { kind, what, places }.and(label, at)
    }

    pub fn is_warning(self) -> bool {
        self == Self::Size
    }

    pub fn on_a_card(self) -> &'static str {
        match self {
            Self::SendQueueOverflow => {
                "the post fails with ENOMEM: a slot is free only once its completion, or a later one of that queue, has been polled"
            }
            Self::ReceiveQueueOverflow => {
                "the post fails with ENOMEM: a slot is free only once its completion has been polled"
            }
            Self::CqOverflow => {
                "the CQ raises IBV_EVENT_CQ_ERR, its QPs fail, and completions are lost"
            }
            Self::BufferChanged => {
                "the buffer is read at any time up to the completion, so the peer may get the new bytes, or a mixture"
            }
            Self::MemoryDeregistered => {
                "the key is looked up when the data moves, so the request fails, and the QP with it"
            }
            Self::MemoryFreed => {
                "the data moves later, when the memory may hold something else: the peer gets wrong bytes, or the heap is overwritten"
            }
            Self::MemoryUnmapped => {
                "an MR keeps the pages that it was registered with, so the device uses those, and not what the program now sees at that address"
            }
            Self::LocalKey => "the request completes with IBV_WC_LOC_PROT_ERR, and the QP fails",
            Self::RemoteKey => {
                "the request completes with IBV_WC_REM_ACCESS_ERR or IBV_WC_REM_INV_REQ_ERR, and both QPs fail"
            }
            Self::ConnectionMismatch => {
                "the peer drops or refuses the packets, at once or under load, and the QP fails"
            }
            Self::UnacknowledgedEvents => "the destroy waits in the same way, for ever",
            Self::MissedEvent => {
                "only a completion that comes after the arming is sure to raise an event, so the thread may sleep for ever"
            }
            Self::Stall => {
                "the request fails with a retry error, or waits for ever if rnr_retry is 7"
            }
            Self::Leak => {
                "ibv_dealloc_pd fails with EBUSY, and the objects hold pinned memory and the card's resources"
            }
            Self::ThreadDomain => {
                "these queues have no lock and share a doorbell, so requests and completions are lost or corrupted"
            }
            Self::Size => "the verb fails with EINVAL",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::SendQueueOverflow => {
                "set IBV_SEND_SIGNALED on at least one request in every max_send_wr, and poll its completion before posting more"
            }
            Self::ReceiveQueueOverflow => {
                "post a further receive only after polling the completion of one, or make the queue larger"
            }
            Self::CqOverflow => {
                "give the CQ an entry for each signalled send and each receive that can be outstanding"
            }
            Self::BufferChanged => {
                "poll the request's completion first, give each request its own buffer, or use IBV_SEND_INLINE"
            }
            Self::MemoryDeregistered => {
                "poll the completions of the MR's requests, and hear from the peer that it has finished, before ibv_dereg_mr"
            }
            Self::MemoryFreed => {
                "free a buffer only after its requests have completed, and the peer has finished with it"
            }
            Self::MemoryUnmapped => {
                "unmap memory only after its requests have completed, and register it again when it is mapped again"
            }
            Self::LocalKey => {
                "use the lkey of an MR that is in the queue's PD and holds the whole buffer, with IBV_ACCESS_LOCAL_WRITE if the device writes to it"
            }
            Self::RemoteKey => {
                "use the rkey and address that the peer registered, and give the right to both its MR and its QP's qp_access_flags"
            }
            Self::ConnectionMismatch => {
                "exchange the QP numbers, PSNs, MTU and read depths, and set each end from the other's; or connect with librdmacm"
            }
            Self::UnacknowledgedEvents => {
                "call ibv_ack_cq_events for each event of ibv_get_cq_event, and ibv_ack_async_event for each of ibv_get_async_event"
            }
            Self::MissedEvent => {
                "after ibv_req_notify_cq, poll the CQ until it is empty, and only then sleep"
            }
            Self::Stall => {
                "have the peer reach RTR and post its receives before this end sends, and keep its QP until the completion"
            }
            Self::Leak => {
                "destroy QPs, SRQs, AHs, windows and MRs before their PD, and everything before closing the device"
            }
            Self::ThreadDomain => {
                "give each thread its own thread domain, or hold a lock around the calls"
            }
            Self::Size => {
                "ask for less, take the limit from ibv_query_device, or try a smaller size after a failure"
            }
        }
    }
}

impl Finding {
    pub fn and(mut self, label: &str, at: Moment) -> Self {
        self.places.push((label.into(), at));
        self
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value()
            .map_or(Ok(()), |name| f.write_str(name.get_name()))
    }
}
