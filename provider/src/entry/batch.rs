//! The `ibv_wr_*` calls. Those that return nothing leave their error for `ibv_wr_complete`.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use super::foreign::{ListArg, address, binding, inline_data, put};
use super::given;
use crate::abi::libibverbs::{self, QP_IS_EXTENDED, QP_WR_ATOMIC_WRITE, QP_WR_FLUSH};
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::control::qp::Qp;
use crate::control::send::{Draft, Sender};
use crate::driver::Driver;
use crate::error::Result;
use crate::placement::keep_on_one_page;
use crate::request::Operands;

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
    put(qp, mask_offset, QP_IS_EXTENDED);
}

extern "C" fn wr_start<D: Driver>(qp: &Qp<D>) {
    keep_on_one_page::<9>();
    qp.start_batch();
}

extern "C" fn wr_complete<D: Driver>(qp: &Qp<D>) -> c_int {
    keep_on_one_page::<11>();
    qp.complete_batch()
        .map_or_else(|error| error.report("ibv_wr_complete", qp), |()| 0)
}

extern "C" fn wr_abort<D: Driver>(qp: &Qp<D>) {
    qp.abort_batch();
}

extern "C" fn wr_send<D: Driver>(qp: &Qp<D>) {
    keep_on_one_page::<10>();
    qp.add_request(IBV_WR_SEND, || Ok((0, Operands::None)));
}

extern "C" fn wr_send_imm<D: Driver>(qp: &Qp<D>, immediate: u32) {
    qp.add_request(IBV_WR_SEND_WITH_IMM, || Ok((immediate, Operands::None)));
}

extern "C" fn wr_send_inv<D: Driver>(qp: &Qp<D>, rkey: u32) {
    qp.add_request(IBV_WR_SEND_WITH_INV, || Ok((rkey, Operands::None)));
}

extern "C" fn wr_local_inv<D: Driver>(qp: &Qp<D>, rkey: u32) {
    qp.add_request(IBV_WR_LOCAL_INV, || Ok((rkey, Operands::None)));
}

extern "C" fn wr_rdma_write<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64) {
    keep_on_one_page::<10>();
    qp.add_request(IBV_WR_RDMA_WRITE, || {
        Ok((0, Operands::Remote { addr, rkey }))
    });
}

extern "C" fn wr_rdma_write_imm<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64, immediate: u32) {
    qp.add_request(IBV_WR_RDMA_WRITE_WITH_IMM, || {
        Ok((immediate, Operands::Remote { addr, rkey }))
    });
}

extern "C" fn wr_rdma_read<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64) {
    keep_on_one_page::<10>();
    qp.add_request(IBV_WR_RDMA_READ, || {
        Ok((0, Operands::Remote { addr, rkey }))
    });
}

extern "C" fn wr_atomic_cmp_swp<D: Driver>(
    qp: &Qp<D>,
    rkey: u32,
    addr: u64,
    compare_add: u64,
    swap: u64,
) {
    qp.add_request(IBV_WR_ATOMIC_CMP_AND_SWP, || {
        Ok((
            0,
            Operands::Atomic {
                addr,
                rkey,
                compare_add,
                swap,
            },
        ))
    });
}

extern "C" fn wr_atomic_fetch_add<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64, compare_add: u64) {
    qp.add_request(IBV_WR_ATOMIC_FETCH_AND_ADD, || {
        Ok((
            0,
            Operands::Atomic {
                addr,
                rkey,
                compare_add,
                swap: 0,
            },
        ))
    });
}

extern "C" fn wr_bind_mw<D: Driver>(
    qp: &Qp<D>,
    mw: Option<&ibv_mw>,
    rkey: u32,
    info: Option<&ibv_mw_bind_info>,
) {
    qp.add_request(IBV_WR_BIND_MW, || {
        Ok((0, binding(mw, rkey, given(info, "bind_info")?)?))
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
    qp.add_request(WR_FLUSH, || {
        Ok((
            0,
            Operands::Flush {
                addr,
                rkey,
                length,
                placement,
                level,
            },
        ))
    });
}

extern "C" fn wr_atomic_write<D: Driver>(qp: &Qp<D>, rkey: u32, addr: u64, value: *mut c_void) {
    qp.add_request(WR_ATOMIC_WRITE, || Ok((0, Operands::Remote { addr, rkey })));
    set_data(
        qp,
        #[inline(always)]
        |sender, draft| {
            set_inline(
                sender,
                draft,
                &[ibv_data_buf {
                    addr: value,
                    length: size_of::<u64>(),
                }],
            )?;
            draft.sealed = true;
            Ok(())
        },
    );
}

extern "C" fn wr_send_tso<D: Driver>(qp: &Qp<D>) {
    qp.add_request(IBV_WR_TSO, || Ok((0, Operands::None)));
}

extern "C" fn wr_set_xrc_srqn<D: Driver>(qp: &Qp<D>) {
    qp.refuse_in_batch(error!(EINVAL, "only an XRC QP takes an SRQ number"));
}

extern "C" fn wr_set_ud_addr<D: Driver>(qp: &Qp<D>, ah: *mut ibv_ah, qp_num: u32, qkey: u32) {
    qp.amend_request(
        #[inline(always)]
        |sender, draft| sender.set_destination(draft, address(&qp.pd.context, ah)?, qp_num, qkey),
    );
}

#[inline(always)]
fn set_data<D: Driver>(qp: &Qp<D>, set: impl FnOnce(&mut Sender<D>, &mut Draft) -> Result<()>) {
    qp.amend_request(
        #[inline(always)]
        |sender, draft| {
            if draft.sealed {
                Ok(())
            } else {
                set(sender, draft)
            }
        },
    );
}

#[inline(always)]
fn set_inline<D: Driver>(
    sender: &mut Sender<D>,
    draft: &mut Draft,
    pieces: &[ibv_data_buf],
) -> Result<()> {
    let (length, parts) = inline_data(pieces)?;
    sender.set_inline(draft, length, parts)
}

/// Every send queue has room for one SGE.
extern "C" fn wr_set_sge<D: Driver>(qp: &Qp<D>, lkey: u32, addr: u64, length: u32) {
    keep_on_one_page::<9>();
    set_data(
        qp,
        #[inline(always)]
        |sender, draft| sender.set_sges(draft, &[Sge { addr, length, lkey }]),
    );
}

extern "C" fn wr_set_sge_list<D: Driver>(qp: &Qp<D>, count: i64, list: ListArg<Sge>) {
    set_data(
        qp,
        #[inline(always)]
        |sender, draft| {
            sender.set_sges(
                draft,
                list.get(sender.limits.check_sge_count(count)?, "sg_list")?,
            )
        },
    );
}

extern "C" fn wr_set_inline_data<D: Driver>(qp: &Qp<D>, addr: *mut c_void, length: usize) {
    keep_on_one_page::<10>();
    set_data(
        qp,
        #[inline(always)]
        |sender, draft| set_inline(sender, draft, &[ibv_data_buf { addr, length }]),
    );
}

extern "C" fn wr_set_inline_data_list<D: Driver>(
    qp: &Qp<D>,
    count: i64,
    list: ListArg<ibv_data_buf>,
) {
    set_data(
        qp,
        #[inline(always)]
        |sender, draft| {
            set_inline(
                sender,
                draft,
                list.get(sender.limits.check_piece_count(count)?, "buf_list")?,
            )
        },
    );
}
