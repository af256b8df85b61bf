//! The types that may lie in an arena.
#![allow(unsafe_code)]

use crate::arena::{Shared, U64};
use crate::{cq, key, qp, turn_slot, vitals};

macro_rules! shared {
    ($($name:ty),*) => {$(
        // SAFETY: every field is an atomic integer, or a structure or array of them.
        unsafe impl Shared for $name {}
    )*};
}
shared!(U64, key::Key, cq::Cq, cq::Subring, cq::Cqe, vitals::Vitals);
shared!(
    turn_slot::TurnSlots,
    qp::Qp,
    qp::Wqe,
    qp::ReceiveQueue,
    qp::Receive
);
