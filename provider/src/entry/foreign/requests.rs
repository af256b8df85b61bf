//! The program's work requests, and what they point to.

use super::{ListArg, given};
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::control::ah::Ah;
use crate::control::context::Context;
use crate::control::receive::Listed;
use crate::driver::{Address, Driver};
use crate::error::Result;
use crate::request::{Binding, Opcodes, Operands, Request};

/// A piece of inline data.
pub trait Piece {
    fn range(&self) -> (usize, usize);
}

impl Piece for Sge {
    #[inline(always)]
    fn range(&self) -> (usize, usize) {
        (self.addr as usize, self.length as usize)
    }
}

impl Piece for ibv_data_buf {
    #[inline(always)]
    fn range(&self) -> (usize, usize) {
        (self.addr.expose_provenance(), self.length)
    }
}

/// The total length of the pieces, and their bytes, which must not be asked for unless it fits.
#[inline(always)]
pub fn inline_data(pieces: &[impl Piece]) -> Result<(u64, impl Iterator<Item = &[u8]>)> {
    let mut total = 0_u64;
    for (address, length) in pieces.iter().map(Piece::range) {
        require!(
            address != 0 || length == 0,
            EINVAL,
            "{length} bytes of inline data are at a null address"
        );
        total = total.saturating_add(length as u64);
    }
    let parts = pieces
        .iter()
        .map(Piece::range)
        .filter(|&(_, length)| length != 0)
        .map(|(address, length)| {
            // SAFETY: the program says that the bytes are there.
            unsafe {
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), length)
            }
        });
    Ok((total, parts))
}

/// The address handle of a datagram, which must be of the QP's device.
#[inline(always)]
pub fn address<'a, D: Driver>(context: &Context<D>, ah: *mut ibv_ah) -> Result<&'a Address> {
    // SAFETY: a live address handle has a live context. One device has one provider and one
    // kernel driver, whose handles all start alike.
    unsafe {
        let owner = given(ah.as_ref(), "the UD send's address handle (ah)")?.context;
        let same_device =
            owner == context.public() || (*owner).device == (*context.public()).device;
        require!(
            same_device,
            EINVAL,
            "the address handle belongs to another device"
        );
        Ok(&(*ah.cast::<Ah<D>>()).address)
    }
}

/// Describes the binding of a window, whichever call asks for it.
pub fn binding(mw: Option<&ibv_mw>, new_rkey: u32, info: &ibv_mw_bind_info) -> Result<Operands> {
    let (mw, access) = (given(mw, "mw")?, info.mw_access_flags);
    require!(
        mw.type_ != IBV_MW_TYPE_1 || access & IBV_ACCESS_ZERO_BASED == 0,
        EINVAL,
        "a type 1 window cannot be IBV_ACCESS_ZERO_BASED"
    );
    // SAFETY: null, or an MR that the program holds.
    let mr_lkey = unsafe { info.mr.as_ref() }.map(|mr| mr.lkey);
    Ok(Operands::Bind(Binding {
        addr: info.addr,
        length: info.length,
        mr_lkey,
        old_rkey: mw.rkey,
        new_rkey,
        access,
    }))
}

#[repr(transparent)]
pub struct SendWr(ibv_send_wr);

#[repr(transparent)]
pub struct RecvWr(ibv_recv_wr);

macro_rules! listed {
    ($($name:ty),*) => {$(
        impl Listed for $name {
            #[inline(always)]
            fn next(&self) -> Option<&Self> {
                // SAFETY: null, or the next request of the program's list.
                unsafe { self.0.next.cast::<Self>().as_ref() }
            }

            #[inline(always)]
            fn wr_id(&self) -> u64 {
                self.0.wr_id
            }

            #[inline(always)]
            fn num_sge(&self) -> i32 {
                self.0.num_sge
            }

            #[inline(always)]
            fn sole_sge(&self) -> Option<Sge> {
                let sole = self.0.next.is_null() && self.0.num_sge == 1;
                // SAFETY: null, or the one SGE that the program says is there.
                sole.then(|| unsafe { self.0.sg_list.cast::<Sge>().as_ref() }).flatten().copied()
            }

            #[inline(always)]
            fn sges(&self, count: usize) -> Result<&[Sge]> {
                ListArg(self.0.sg_list.cast()).get(count, "sg_list")
            }
        }
    )*};
}
listed!(SendWr, RecvWr);

impl SendWr {
    /// A send, a write or a read, with or without an immediate.
    #[inline(always)]
    pub fn is_plain_transfer(&self) -> bool {
        self.0.opcode <= IBV_WR_RDMA_READ
    }

    #[inline(always)]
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
        let (word, operands) = unsafe {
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
                binding(bind.mw.as_ref(), bind.rkey, &bind.bind_info)?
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
            word,
            operands,
        })
    }

    /// The address handle, QP number and Q_Key of a datagram.
    #[inline(always)]
    pub fn destination(&self) -> (*mut ibv_ah, u32, u32) {
        // SAFETY: any bytes are valid for a raw pointer and two integers.
        let ud = unsafe { self.0.wr.ud };
        (ud.ah, ud.remote_qpn, ud.remote_qkey)
    }
}
