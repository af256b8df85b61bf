//! A QP's record, its send queue and its receive queue.

use ferroce_abi::verbs::Sge;

use crate::arena::{Padded, Shape, U32, U64};
use crate::sync::{AttentionWord, Consumer, ConsumerWord, Hold, Published};

pub const MAX_SGE: u32 = 32;
pub const MAX_INLINE: u32 = 512;
/// The destination QP of every multicast datagram.
pub const MULTICAST_QP: u32 = 0xff_ffff;

/// Only the device writes the fields before `send`.
#[repr(C)]
pub struct Qp {
    /// Changes, to a number that was never used, with any attribute. That ends its routes.
    pub version: U64,
    pub state: U32,
    pub qp_type: U32,
    pub qp_num: U32,
    pub pd: U32,
    pub access: U32,
    pub qkey: U32,
    pub log2_mtu: U32,
    pub signal_all: U32,
    /// The turn slot from which the program executes this QP's requests.
    pub turn_slot: U32,
    /// Counts the times that the device executed what the poster had put off.
    pub picked_up: U32,
    /// For the log: the device's last wait for a request was for a receive.
    pub awaits_receive: U32,
    /// The offset of its own receive queue or of its SRQ.
    pub receives: U64,
    pub wqes: Shape,
    pub send: Padded<SendQueue>,
}

#[repr(C)]
pub struct SendQueue {
    pub producer: Published,
    /// Whoever holds `executor` writes this and the next three.
    pub consumer: Published,
    /// The bytes of the oldest request that have been copied.
    pub progress: U32,
    /// How many of the oldest requests were copied in a turn that then could not commit. Their
    /// writes are not made again: the peer may have seen them, and changed the bytes since.
    pub copied: U32,
    pub psn: U32,
    /// Never taken from a live holder, which alone knows whether its copy was made.
    pub executor: Hold,
    pub attention: AttentionWord,
    /// The requests before this index are the device's to execute, and the rest the poster's.
    pub handed_over: U32,
}

impl SendQueue {
    #[inline]
    pub fn waiting(&self) -> u32 {
        let consumer = self.consumer.get();
        self.producer.get().wrapping_sub(consumer)
    }

    /// Whether the oldest request is the device's.
    #[inline]
    pub fn is_handed_over(&self) -> bool {
        let count = self.handed_over.get().wrapping_sub(self.consumer.get());
        (1..=self.waiting()).contains(&count)
    }

    #[inline]
    pub fn is_all_handed_over(&self) -> bool {
        self.handed_over.get() == self.producer.get()
    }

    #[inline]
    pub fn hand_over(&self) {
        self.handed_over.set(self.producer.get());
    }

    /// Frees the oldest entries. The caller holds the queue.
    #[inline]
    pub fn consume(&self, requests: u32, packets: u32, progress: u32) {
        self.progress.set(progress);
        self.psn.set(self.psn.get().wrapping_add(packets));
        self.copied.set(self.copied.get().saturating_sub(requests));
        self.consumer
            .set(self.consumer.get().wrapping_add(requests));
    }
}

/// A send request. Its SGEs or its inline data follow it.
#[repr(C)]
pub struct Wqe {
    pub wr_id: U64,
    pub opcode: U32,
    /// `IBV_SEND_*`.
    pub flags: U32,
    pub length: U32,
    pub num_sge: U32,
    /// The immediate, the key to invalidate, or a window's rights.
    pub immediate: U32,
    /// A datagram's Q_Key, or a window's new key.
    pub rkey: U32,
    /// A datagram's destination QP.
    pub remote_address: U64,
    /// An atomic: `compare_add` and `swap`. A bind: the length, the region's key and the old key.
    /// A flush: the length, the placement and the level. A datagram: a [`Path`].
    pub operands: [U64; 3],
}

/// What an address handle says about a datagram.
#[derive(Clone, Copy)]
pub struct Path {
    pub dgid: [u8; 16],
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

impl Path {
    #[inline]
    pub fn store(&self, [low, high, rest]: &[U64; 3]) {
        let dgid = u128::from_le_bytes(self.dgid);
        let small = [self.sgid_index, self.hop_limit, self.traffic_class, 0];
        low.set(dgid as u64);
        high.set((dgid >> 64) as u64);
        rest.set(u64::from(u32::from_le_bytes(small)) | u64::from(self.flow_label) << 32);
    }

    #[inline]
    pub fn load([low, high, rest]: &[U64; 3]) -> Self {
        let [sgid_index, hop_limit, traffic_class, ..] = rest.get().to_le_bytes();
        Self {
            dgid: (u128::from(low.get()) | u128::from(high.get()) << 64).to_le_bytes(),
            sgid_index,
            hop_limit,
            traffic_class,
            flow_label: (rest.get() >> 32) as u32,
        }
    }
}

#[repr(C)]
pub struct ReceiveQueue {
    pub receives: Shape,
    pub pd: U32,
    /// An SRQ's handle.
    pub handle: U32,
    /// An SRQ's limit, which whoever crosses it clears.
    pub limit: Published,
    pub producer: Padded<Published>,
    pub consumer: Padded<ReceiveConsumer>,
}

#[repr(C)]
pub struct ReceiveConsumer {
    pub word: ConsumerWord,
    /// A copy of the producer index, so that senders seldom read the receiver's cache line.
    pub known: Published,
}

impl ReceiveQueue {
    /// How many receives lie between two indices.
    #[inline]
    pub fn distance(from: u32, to: u32) -> u32 {
        to.wrapping_sub(from) & Consumer::INDEX_MASK
    }

    pub fn posted(&self) -> u32 {
        let consumer = self.consumer.word.get().index();
        Self::distance(consumer, self.producer.get())
    }
}

/// A receive request. Its SGEs follow it.
#[repr(C)]
pub struct Receive {
    pub wr_id: U64,
    pub length: U32,
    pub num_sge: U32,
}

#[inline]
pub fn write_sges(words: &[U64], sges: &[Sge]) {
    for ([address, rest], sge) in words.as_chunks().0.iter().zip(sges) {
        address.set(sge.addr);
        rest.set(u64::from(sge.length) | u64::from(sge.lkey) << 32);
    }
}

pub fn read_sge([address, rest]: &[U64; 2]) -> Sge {
    Sge {
        addr: address.get(),
        length: rest.get() as u32,
        lkey: (rest.get() >> 32) as u32,
    }
}

/// An entry's SGEs, without the empty ones, whose keys mean nothing.
#[inline]
pub fn sges(words: &[U64], count: u32) -> impl Iterator<Item = &[U64; 2]> {
    let all = words.as_chunks().0.iter().take(count.min(MAX_SGE) as usize);
    all.filter(|[_, rest]| rest.get() as u32 != 0)
}
