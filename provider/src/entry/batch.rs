//! The `ibv_wr_*` calls. Those that return nothing leave their error for `ibv_wr_complete`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use super::foreign::{FromC, ListArg, Pointer, binding, inline_data, put, put_flags};
use super::given;
use crate::abi::libibverbs::{self, QP_IS_EXTENDED, QP_WR_ATOMIC_WRITE, QP_WR_FLUSH};
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::control::qp::Qp;
use crate::driver::Driver;
use crate::error::Result;
use crate::queues::{Draft, Sender, Side};
use crate::request::{Operands, Request, check_count};

/// Every call is filled in, whichever operations the program named, so that none is a null jump.
/// The library's `ibv_qp_ex` ends at `mask_offset`.
pub fn fill_calls<D: Driver>(qp: &mut libibverbs::Qp, mask_offset: usize) {
    macro_rules! set {
        ($($slot:ident),*) => { $(put(qp, offset_of!(ibv_qp_ex, $slot), $slot::<D> as *const ());)* };
    }
    set!(wr_start, wr_complete, wr_abort);
    set!(
        wr_send,
        wr_send_imm,
        wr_send_inv,
        wr_rdma_write,
        wr_rdma_write_imm,
        wr_rdma_read
    );
    set!(
        wr_atomic_cmp_swp,
        wr_atomic_fetch_add,
        wr_bind_mw,
        wr_local_inv,
        wr_send_tso
    );
    set!(
        wr_set_sge,
        wr_set_sge_list,
        wr_set_inline_data,
        wr_set_inline_data_list
    );
    set!(wr_set_ud_addr, wr_set_xrc_srqn);
    for (offset, call) in [
        (QP_WR_ATOMIC_WRITE, wr_atomic_write::<D> as *const ()),
        (QP_WR_FLUSH, wr_flush::<D> as _),
    ] {
        if offset < mask_offset {
            put(qp, offset, call);
        }
    }
    put_flags(qp, mask_offset, QP_IS_EXTENDED);
}

extern "C" fn wr_start<D: Driver>(qp: &Qp<D>) {
    qp.sends.start_batch();
}

extern "C" fn wr_complete<D: Driver>(qp: &Qp<D>) -> c_int {
    match qp.sends.complete_batch(&qp.driver) {
        Ok(may_need_flush) => {
            qp.after_post(Side::Send, may_need_flush);
            0
        }
        Err(error) => error.report("ibv_wr_complete", qp),
    }
}

extern "C" fn wr_abort<D: Driver>(qp: &Qp<D>) {
    qp.sends.abort_batch();
}

fn add<D: Driver>(
    qp: &Qp<D>,
    opcode: u32,
    imm_or_rkey: u32,
    operands: impl FnOnce() -> Result<Operands>,
) {
    qp.sends.add_request(|| {
        let (wr_id, flags) = qp.public.next_request();
        Ok(Request {
            wr_id,
            opcode,
            flags,
            imm_or_rkey,
            operands: operands()?,
        })
    });
}

extern "C" fn wr_send<D: Driver>(qp: &Qp<D>) {
    add(qp, IBV_WR_SEND, 0, || Ok(Operands::None));
}

extern "C" fn wr_send_imm<D: Driver>(qp: &Qp<D>, immediate: u32) {
    add(qp, IBV_WR_SEND_WITH_IMM, immediate, || Ok(Operands::None));
}

extern "C" fn wr_send_inv<D: Driver>(qp: &Qp<D>, rkey: u32) {
    add(qp, IBV_WR_SEND_WITH_INV, rkey, || Ok(Operands::None));
}

extern "C" fn wr_local_inv<D: Driver>(qp: &Qp<D>, rkey: u32) {
    add(qp, IBV_WR_LOCAL_INV, rkey, || Ok(Operands::None));
}

extern "C" fn wr_rdma_write<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64) {
    add(qp, IBV_WR_RDMA_WRITE, 0, || {
        Ok(Operands::Remote { addr, rkey })
    });
}

extern "C" fn wr_rdma_write_imm<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64, immediate: u32) {
    add(qp, IBV_WR_RDMA_WRITE_WITH_IMM, immediate, || {
        Ok(Operands::Remote { addr, rkey })
    });
}

extern "C" fn wr_rdma_read<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64) {
    add(qp, IBV_WR_RDMA_READ, 0, || {
        Ok(Operands::Remote { addr, rkey })
    });
}

extern "C" fn wr_atomic_cmp_swp<D: Driver>(
    qp: &Qp<D>,
    rkey: u32,
    addr: u64,
    compare_add: u64,
    swap: u64,
) {
    add(qp, IBV_WR_ATOMIC_CMP_AND_SWP, 0, || {
        Ok(Operands::Atomic {
            addr,
            rkey,
            compare_add,
            swap,
        })
    });
}

extern "C" fn wr_atomic_fetch_add<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64, compare_add: u64) {
    add(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, || {
        Ok(Operands::Atomic {
            addr,
            rkey,
            compare_add,
            swap: 0,
        })
    });
}

extern "C" fn wr_bind_mw<D: Driver>(
    qp: &Qp<D>,
    mw: Option<&ibv_mw>,
    rkey: u32,
    info: Option<&FromC<ibv_mw_bind_info>>,
) {
    add(qp, IBV_WR_BIND_MW, 0, || {
        binding(mw, rkey, given(info, "bind_info")?)
    });
}

extern "C" fn wr_flush<D: Driver>(
    qp: &Qp<D>,
    rkey: u32,
    addr: u64,
    length: u64,
    placement: u8,
    level: u8,
) {
    add(qp, WR_FLUSH, 0, || {
        Ok(Operands::Flush {
            addr,
            rkey,
            length,
            placement,
            level,
        })
    });
}

unsafe extern "C" fn wr_atomic_write<D: Driver>(
    qp: &Qp<D>,
    rkey: u32,
    addr: u64,
    value: *mut c_void,
) {
    add(qp, WR_ATOMIC_WRITE, 0, || {
        Ok(Operands::Remote { addr, rkey })
    });
    // SAFETY: the program gives the eight bytes to write.
    unsafe { wr_set_inline_data(qp, value, size_of::<u64>()) };
    qp.sends.amend_request(|_, draft| {
        draft.ignores_data = true;
        Ok(())
    });
}

extern "C" fn wr_send_tso<D: Driver>(qp: &Qp<D>) {
    add(qp, IBV_WR_TSO, 0, || Ok(Operands::None));
}

extern "C" fn wr_set_xrc_srqn<D: Driver>(qp: &Qp<D>) {
    (qp.sends).refuse_in_batch(error!(EINVAL, "only an XRC QP takes an SRQ number"));
}

extern "C" fn wr_set_ud_addr<D: Driver>(
    qp: &Qp<D>,
    ah: Pointer<'_, ibv_ah>,
    qp_num: u32,
    qkey: u32,
) {
    qp.sends.amend_request(|sender, draft| {
        sender.set_destination(draft, ah.address(&qp.pd.context)?, qp_num, qkey)
    });
}

fn set_data<D: Driver>(qp: &Qp<D>, set: impl FnOnce(&mut Sender<D>, &mut Draft) -> Result<()>) {
    qp.sends
        .amend_request(|sender, draft| match draft.ignores_data {
            true => Ok(()),
            false => set(sender, draft),
        });
}

/// Every send queue has room for one SGE.
extern "C" fn wr_set_sge<D: Driver>(qp: &Qp<D>, lkey: u32, addr: u64, length: u32) {
    set_data(qp, |sender, draft| {
        sender.set_sges(draft, &[Sge { addr, length, lkey }])
    });
}

unsafe extern "C" fn wr_set_sge_list<D: Driver>(qp: &Qp<D>, count: i64, list: ListArg<Sge>) {
    set_data(qp, |sender, draft| {
        let count = check_count(count, sender.limits.max_sge, "max_send_sge")?;
        // SAFETY: the count came with the list.
        sender.set_sges(draft, unsafe { list.get(count, "sg_list") }?)
    });
}

unsafe extern "C" fn wr_set_inline_data<D: Driver>(qp: &Qp<D>, addr: *mut c_void, length: usize) {
    set_data(qp, |sender, draft| {
        let piece = [ibv_data_buf { addr, length }];
        // SAFETY: these are the call's arguments.
        let (length, parts) = unsafe { inline_data(&piece) }?;
        sender.set_inline(draft, length, parts)
    });
}

unsafe extern "C" fn wr_set_inline_data_list<D: Driver>(
    qp: &Qp<D>,
    count: i64,
    list: ListArg<ibv_data_buf>,
) {
    set_data(qp, |sender, draft| {
        // The pieces take no SGE each, so only a count that cannot fit is refused.
        let limit = sender.limits.max_inline.max(sender.limits.max_sge);
        let count = check_count(count, limit, "max_inline_data")?;
        // SAFETY: these are the call's arguments.
        let (length, parts) = unsafe { inline_data(list.get(count, "buf_list")?) }?;
        sender.set_inline(draft, length, parts)
    });
}
