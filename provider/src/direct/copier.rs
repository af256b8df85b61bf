//! A program's way of making a turn's copy: one system call, straight between the two processes.
#![allow(unsafe_code)]

use ferroce_engine::arena::{U64, address_of};
use ferroce_engine::execute::{End, Executor};
use ferroce_engine::key::{MAPPED, Span};
use ferroce_engine::methods::Route;
use ferroce_engine::plan::{Piece, Plan};
use ferroce_engine::turn_slot::{Scratch, TurnSlot};

use super::process;
use crate::error::Errno;

/// From this length on, the device copies between files that it has mapped faster than the call.
const DEVICE_IS_FASTER: u32 = 16 << 10;

pub struct Copier<'a> {
    pub route: &'a mut Route,
    pub turn_slot: &'a TurnSlot,
    pub scratch: &'a Scratch,
    pub space: u32,
    /// Only a stream can afford to wake the device.
    pub streaming: bool,
    /// The last of the requester's pieces was long, and is mapped by the device.
    pub suits_device: bool,
}

impl Executor for Copier<'_> {
    const SENDS_INLINE: bool = true;

    #[inline]
    fn reaches(&mut self, end: End, span: &Span<'_>) -> bool {
        let (space, mapped) = (span.key.space.get(), span.key.flags.get() & MAPPED != 0);
        match end {
            End::Requester => {
                self.suits_device = self.streaming && mapped && span.length >= DEVICE_IS_FASTER;
                space == self.space
            }
            End::Responder => {
                space == self.route.space && self.route.pid != 0 && !(self.suits_device && mapped)
            }
        }
    }

    #[inline]
    fn read_inline(&mut self, piece: Piece, span: Option<Span<'_>>, to: &[U64], at: usize) -> bool {
        let is_ours = span.is_none_or(|span| span.key.space.get() == self.space);
        if is_ours {
            // SAFETY: a piece with no span is in the WQE, and any other in a region of this space.
            unsafe { process::gather(piece.address, piece.length as usize, to, at) };
        }
        is_ours
    }

    #[inline]
    fn prepare(&mut self, _: &Plan<'_>) {
        let own = (&self.scratch.local, address_of(&self.scratch.guard_byte));
        for (pieces, address) in [own, (&self.scratch.remote, self.route.guard)] {
            let [base, length] = &pieces.iovecs[0];
            base.set(address);
            length.set(1);
        }
        self.turn_slot.thread.set(process::thread_id());
    }

    #[inline]
    fn copy(&mut self, plan: &Plan<'_>) -> u32 {
        // SAFETY: `reaches` let through only regions of this space.
        match unsafe { process::copy(self.route.pid, plan) } {
            Ok(copied) => copied.saturating_sub(1) as u32,
            // Policy forbids the call, or the peer has gone. The device takes over.
            Err(Errno::EPERM | Errno::ENOSYS | Errno::ESRCH) => {
                self.route.pid = 0;
                0
            }
            Err(_) => 0,
        }
    }
}
