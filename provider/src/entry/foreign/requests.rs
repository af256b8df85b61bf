//! The program's work requests, and what they point to.

use super::{FromC, Pointer, list};
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::entry::given;
use crate::error::Result;
use crate::queues::WorkRequest;
use crate::request::{Binding, Opcodes, Operands, Request, check_count};

pub trait InlinePiece {
    fn range(&self) -> (usize, usize);
}

impl InlinePiece for Sge {
    fn range(&self) -> (usize, usize) {
        (self.addr as usize, self.length as usize)
    }
}

impl InlinePiece for ibv_data_buf {
    fn range(&self) -> (usize, usize) {
        (self.addr.expose_provenance(), self.length)
    }
}

/// The total length of the pieces, and their bytes, which must not be asked for unless it fits.
///
/// # Safety
///
/// The program gave these pieces as inline data, in the call that is under way.
#[inline]
pub unsafe fn inline_data(
    pieces: &[impl InlinePiece],
) -> Result<(u64, impl Iterator<Item = &[u8]>)> {
    let mut total = 0_u64;
    for (address, length) in pieces.iter().map(InlinePiece::range) {
        require!(
            address != 0 || length == 0,
            EINVAL,
            "{length} bytes of inline data are at a null address"
        );
        total = total.saturating_add(length as u64);
    }
    let parts = pieces
        .iter()
        .map(InlinePiece::range)
        .filter(|&(_, length)| length != 0)
        .map(|(address, length)| {
            // SAFETY: the program says that the bytes are there.
            unsafe {
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), length)
            }
        });
    Ok((total, parts))
}

/// Describes the binding of a window, whichever call asks for it.
pub fn binding(
    mw: Option<&ibv_mw>,
    new_rkey: u32,
    info: &FromC<ibv_mw_bind_info>,
) -> Result<Operands> {
    let (mw, access) = (given(mw, "mw")?, info.mw_access_flags);
    require!(
        mw.type_ != IBV_MW_TYPE_1 || access & IBV_ACCESS_ZERO_BASED == 0,
        EINVAL,
        "a type 1 window cannot be IBV_ACCESS_ZERO_BASED"
    );
    Ok(Operands::Bind(Binding {
        addr: info.addr,
        length: info.length,
        mr_lkey: info.mr().lkey(),
        old_rkey: mw.rkey,
        new_rkey,
        access,
    }))
}

#[repr(transparent)]
pub struct SendWr(ibv_send_wr);

#[repr(transparent)]
pub struct RecvWr(ibv_recv_wr);

macro_rules! work_requests {
    ($($name:ty),*) => {$(
        impl WorkRequest for $name {
            fn next(&self) -> Option<&Self> {
                // SAFETY: null, or the next request of the program's list.
                unsafe { self.0.next.cast::<Self>().as_ref() }
            }

            fn wr_id(&self) -> u64 {
                self.0.wr_id
            }

            fn sges(&self, limit: u32, field: &'static str) -> Result<&[Sge]> {
                let count = check_count(self.0.num_sge.into(), limit, field)?;
                // SAFETY: the program says that this many SGEs are there.
                unsafe { list(self.0.sg_list.cast(), count, "sg_list") }
            }
        }
    )*};
}
work_requests!(SendWr, RecvWr);

impl SendWr {
    /// Some for the usual request, which has one SGE and is not inline. Every send queue takes one.
    pub fn only_sge(&self) -> Option<Sge> {
        let is_usual = self.0.num_sge == 1 && self.0.send_flags & IBV_SEND_INLINE == 0;
        // SAFETY: the program says that one SGE is there, unless the list is null.
        is_usual.then(|| unsafe { self.0.sg_list.cast::<Sge>().as_ref() }.copied())?
    }

    #[inline]
    pub fn request(&self) -> Result<Request> {
        let ibv_send_wr {
            wr_id,
            opcode,
            send_flags: flags,
            ref wr,
            ..
        } = self.0;
        const REMOTE: Opcodes =
            Opcodes::WRITES.and(Opcodes::of(&[IBV_WR_RDMA_READ, WR_ATOMIC_WRITE]));
        // SAFETY: the unions hold integers and pointers, and the opcode says which member is meant.
        let (imm_or_rkey, operands) = unsafe {
            let operands = if REMOTE.contains(opcode) {
                Operands::Remote {
                    addr: wr.rdma.remote_addr,
                    rkey: wr.rdma.rkey,
                }
            } else if Opcodes::ATOMICS.contains(opcode) {
                let atomic = wr.atomic;
                Operands::Atomic {
                    addr: atomic.remote_addr,
                    rkey: atomic.rkey,
                    compare_add: atomic.compare_add,
                    swap: atomic.swap,
                }
            } else if opcode == IBV_WR_BIND_MW {
                let bind = &self.0.__bindgen_anon_2.bind_mw;
                let info = &*std::ptr::from_ref(&bind.bind_info).cast();
                binding(bind.mw.as_ref(), bind.rkey, info)?
            } else {
                require!(
                    opcode != WR_FLUSH,
                    EINVAL,
                    "an ibv_send_wr cannot describe a flush; use ibv_wr_flush"
                );
                Operands::None
            };
            (self.0.__bindgen_anon_1.imm_data, operands)
        };
        Ok(Request {
            wr_id,
            opcode,
            flags,
            imm_or_rkey,
            operands,
        })
    }

    /// The flag means nothing for a read or an atomic, whose buffer is written to.
    #[inline]
    pub fn inline_data(&self, max_sge: u32) -> Option<Result<(u64, impl Iterator<Item = &[u8]>)>> {
        let is_inline =
            self.0.send_flags & IBV_SEND_INLINE != 0 && Opcodes::OUTGOING.contains(self.0.opcode);
        // SAFETY: the SGEs of such a request are addresses in this process.
        is_inline.then(|| unsafe { inline_data(self.sges(max_sge, "max_send_sge")?) })
    }

    /// The address handle, QP number and Q_Key of a datagram.
    ///
    /// # Safety
    ///
    /// The request was posted to a UD QP.
    pub unsafe fn destination(&self) -> (Pointer<'_, ibv_ah>, u32, u32) {
        // SAFETY: that is the member of the union which such a request uses.
        unsafe {
            let ud = self.0.wr.ud;
            (Pointer::new(ud.ah), ud.remote_qpn, ud.remote_qkey)
        }
    }
}
