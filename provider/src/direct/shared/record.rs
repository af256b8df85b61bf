//! What a QP publishes for one connection, and its inbox: the messages that it has been sent.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::gate::{Gate, MESSAGES};
use super::seal::Secret;
use super::{pack, unpack};
use crate::abi::verbs::Sge;
use crate::direct::arena::Place;
use crate::direct::os::Span;
use crate::ring::Slots;

const HEAD: usize = 512;
const DESCRIPTION: usize = 0;
const CONNECTION: usize = 64;
const SENDER: usize = 128;
const WATCHED: usize = 132;
const SURRENDERED: usize = 136;
const KERNEL_POSTS: usize = 192;
const KERNEL_POSTS_SETTLED: usize = 196;
const GATE: usize = 256;
const KERNEL_MESSAGES: usize = 264;
const PLACED: usize = 384;
const GATHERED: usize = 392;
const OVERFLOWED: usize = 396;

/// The position under which the header is sealed.
const NOT_A_MESSAGE: u64 = u64::MAX;

pub const MESSAGE: usize = 256;
const PAYLOAD: usize = 64;
/// The longest send that travels in the inbox.
pub const MOST_CARRIED: u32 = (MESSAGE - PAYLOAD) as u32;

/// In place of the sender's number: it will send through the kernel without telling.
pub const REFUSED: u32 = u32::MAX;

#[derive(Clone)]
pub struct Record {
    slots: Slots<HEAD, MESSAGE>,
    offset: u64,
}

/// Fixed when the record is made.
#[derive(Clone, Copy)]
pub struct Description {
    pub qp_num: u32,
    pub pd: u32,
    pub inbox: u32,
    pub board: u64,
    pub receives: Place,
    /// The address of the kernel's receive ring in the owner's process.
    pub kernel_ring: u64,
}

/// Fixed at RTR. The kernel would take packets only from a peer that expects exactly this.
#[derive(Clone, Copy)]
pub struct Connection {
    pub peer: u32,
    pub first_psn: u32,
    pub mtu: u8,
    pub gid: [u8; 16],
    pub peer_gid: [u8; 16],
}

impl Connection {
    fn words(&self) -> [u64; 7] {
        let [own, peer] = [self.gid, self.peer_gid].map(u128::from_ne_bytes);
        let [a, b, c, d] = [own, own >> 64, peer, peer >> 64].map(|half| half as u64);
        [
            self.peer.into(),
            self.first_psn.into(),
            self.mtu.into(),
            a,
            b,
            c,
            d,
        ]
    }
}

/// All that a receive's completion needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub wr_id: u64,
    /// Which receive it used, counting all that its queue has had.
    pub receive: u64,
    pub ticket: u32,
    /// How many messages the sender had given to the kernel before this one.
    pub kernel_messages: u32,
    pub opcode: u8,
    pub solicited: bool,
    pub immediate: u32,
    pub length: u32,
    /// The address and key that the payload is for, if the inbox carries it.
    pub target: Option<(u64, u32)>,
}

impl Message {
    pub fn carried(&self) -> Option<Sge> {
        self.target.map(|(addr, lkey)| Sge {
            addr,
            length: self.length.min(MOST_CARRIED),
            lkey,
        })
    }
}

impl Record {
    pub fn new(slots: Slots<HEAD, MESSAGE>, offset: u64) -> Self {
        Self { slots, offset }
    }

    pub fn place(offset: u64, inbox: u32) -> Place {
        Place {
            offset,
            count: inbox,
            stride: MESSAGE as u32,
        }
    }

    pub fn describe(&self, secret: Secret, description: &Description) {
        let Description {
            qp_num,
            pd,
            inbox,
            board,
            receives,
            kernel_ring,
        } = *description;
        let shape = pack(receives.count, receives.stride);
        let words = [
            pack(qp_num, pd),
            inbox.into(),
            board,
            receives.offset,
            shape,
            kernel_ring,
        ];
        secret.within(self.offset).store(
            self.slots.mapping.head().words::<DESCRIPTION>(),
            NOT_A_MESSAGE,
            words,
        );
    }

    pub fn description(&self, secret: Secret) -> Option<Description> {
        let [ids, inbox, board, offset, shape, kernel_ring] = secret.within(self.offset).load(
            self.slots.mapping.head().words::<DESCRIPTION>(),
            NOT_A_MESSAGE,
        )?;
        let ((qp_num, pd), (count, stride)) = (unpack(ids), unpack(shape));
        Some(Description {
            qp_num,
            pd,
            inbox: inbox as u32,
            board,
            receives: Place {
                offset,
                count,
                stride,
            },
            kernel_ring,
        })
    }

    pub fn connect(&self, secret: Secret, connection: &Connection) {
        let to = self.slots.mapping.head().words::<CONNECTION>();
        secret
            .within(self.offset)
            .store(to, NOT_A_MESSAGE, connection.words());
    }

    pub fn has_connection(&self, secret: Secret, connection: &Connection) -> bool {
        let from = self.slots.mapping.head().words::<CONNECTION>();
        secret.within(self.offset).load(from, NOT_A_MESSAGE) == Some(connection.words())
    }

    #[inline]
    pub fn gate(&self) -> Gate<'_> {
        Gate(self.slots.mapping.head().word::<GATE>())
    }

    /// Zero, then the number of the one QP that may enter, or [`REFUSED`].
    pub fn sender(&self) -> &AtomicU32 {
        self.slots.mapping.header::<SENDER>()
    }

    /// Not zero while the owner's helper thread is watching for the QP to fail.
    pub fn watched(&self) -> &AtomicU32 {
        self.slots.mapping.header::<WATCHED>()
    }

    /// Not zero once the QP's receives are the kernel's for good.
    pub fn surrendered(&self) -> &AtomicU32 {
        self.slots.mapping.header::<SURRENDERED>()
    }

    /// Goes up before and after each of the owner's posts to the kernel.
    pub fn kernel_posts(&self) -> &AtomicU32 {
        self.slots.mapping.header::<KERNEL_POSTS>()
    }

    /// What that count was when the kernel was last seen to have finished them all.
    pub fn kernel_posts_settled(&self) -> &AtomicU32 {
        self.slots.mapping.header::<KERNEL_POSTS_SETTLED>()
    }

    pub fn has_kernel_work(&self) -> bool {
        self.kernel_posts().load(SeqCst) != self.kernel_posts_settled().load(SeqCst)
    }

    /// How many messages the sender has given to the kernel.
    #[inline]
    pub fn kernel_messages(&self) -> &AtomicU32 {
        self.slots.mapping.header::<KERNEL_MESSAGES>()
    }

    /// The number of the oldest message whose slot the owner still needs.
    #[inline]
    pub fn gathered(&self) -> &AtomicU32 {
        self.slots.mapping.header::<GATHERED>()
    }

    /// Not zero once a message has found the CQ full. It is set before `gathered` passes that one.
    pub fn overflowed(&self) -> &AtomicU32 {
        self.slots.mapping.header::<OVERFLOWED>()
    }

    #[inline]
    pub fn has_room_for(&self, number: u32) -> bool {
        distance(self.gathered().load(SeqCst), number) <= self.slots.mask()
    }

    /// Whether the inbox can hold the messages from `first` up to `end`.
    #[inline]
    pub fn spans(&self, first: u32, end: u32) -> bool {
        distance(first, end) <= self.slots.mask() + 1
    }

    #[inline]
    pub fn write(&self, secret: Secret, number: u32, message: &Message) {
        let (addr, lkey) = message.target.unwrap_or_default();
        let kind = [
            message.opcode,
            message.solicited.into(),
            message.target.is_some().into(),
            0,
        ];
        let words = [
            message.wr_id,
            message.receive,
            pack(message.ticket, message.kernel_messages),
            pack(message.immediate, message.length),
            pack(u32::from_le_bytes(kind), lkey),
            addr,
        ];
        secret.within(self.offset).store(
            self.slots.slot(number).words::<0>(),
            number.into(),
            words,
        );
    }

    #[inline]
    pub fn read(&self, secret: Secret, number: u32) -> Option<Message> {
        let [wr_id, receive, order, data, rest, addr] = secret
            .within(self.offset)
            .load(self.slots.slot(number).words::<0>(), number.into())?;
        let ((ticket, kernel_messages), (immediate, length), (kind, lkey)) =
            (unpack(order), unpack(data), unpack(rest));
        let [opcode, solicited, carried, _] = kind.to_le_bytes();
        let (solicited, target) = (solicited != 0, (carried != 0).then_some((addr, lkey)));
        Some(Message {
            wr_id,
            receive,
            ticket,
            kernel_messages,
            opcode,
            solicited,
            immediate,
            length,
            target,
        })
    }

    #[inline]
    pub fn payload(&self, number: u32) -> Span {
        Span::of(self.slots.slot(number).words::<PAYLOAD>())
    }

    #[inline]
    pub fn placing(&self) -> Placing<'_> {
        Placing(self.slots.mapping.head().word::<PLACED>())
    }
}

#[inline]
pub fn next(number: u32) -> u32 {
    number.wrapping_add(1) % MESSAGES
}

#[inline]
pub fn distance(from: u32, to: u32) -> u32 {
    to.wrapping_sub(from) % MESSAGES
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placer {
    Owner = 1,
    Sender = 2,
}

/// The number of the oldest message whose payload may still be in the inbox, and who is moving
/// payloads to their receives. Each is moved once, so that none overwrites later data.
#[derive(Clone, Copy)]
pub struct Placing<'a>(&'a AtomicU64);

impl Placing<'_> {
    #[inline]
    pub fn first(self) -> u32 {
        self.0.load(SeqCst) as u32
    }

    /// Returns that number, unless the other side is at work.
    #[inline]
    pub fn begin(self, placer: Placer) -> Option<u32> {
        let claim = |word| (unpack(word).1 == 0).then(|| pack(word as u32, placer as u32));
        self.0
            .fetch_update(SeqCst, SeqCst, claim)
            .ok()
            .map(|word| word as u32)
    }

    /// Takes over from a sender. The caller must then wait for its turn to end, and may find that
    /// it has placed the same bytes.
    pub fn seize(self) -> u32 {
        let claim = |word| Some(pack(word as u32, Placer::Owner as u32));
        self.0
            .fetch_update(SeqCst, SeqCst, claim)
            .unwrap_or_default() as u32
    }

    #[inline]
    pub fn end(self, placer: Placer, first: u32, new_first: u32) {
        let _ =
            self.0
                .compare_exchange(pack(first, placer as u32), new_first.into(), SeqCst, SeqCst);
    }
}
