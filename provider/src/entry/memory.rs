//! What belongs to a protection domain: regions, windows and address handles.

use std::ffi::c_int;

use triomphe::{ArcBorrow, OffsetArc};

use super::foreign::{ListArg, Owned, Pointer};
use super::{created, destroyed, given, status};
use crate::abi::sys::*;
use crate::abi::verbs::Sge;
use crate::control::ah::Ah;
use crate::control::mr::{Change, Mr, check_advice_count};
use crate::control::mw::Mw;
use crate::control::pd::Pd;
use crate::driver::Driver;

pub extern "C" fn reg_mr<D: Driver>(
    pd: ArcBorrow<'_, Pd<D>>,
    addr: u64,
    length: u64,
    iova: u64,
    access: u32,
) -> Option<OffsetArc<Mr<D>>> {
    created(
        "ibv_reg_mr",
        &*pd,
        pd.with_arc(|pd| Mr::register(pd, addr, length, iova, access)),
    )
}

pub extern "C" fn rereg_mr<D: Driver>(
    mr: &Mr<D>,
    flags: u32,
    pd: Pointer<'_, ibv_pd>,
    addr: u64,
    length: u64,
    access: u32,
) -> c_int {
    let reregister = || {
        require!(flags != 0, EINVAL, "flags names nothing to change");
        mr.reregister(Change {
            pd: (flags & IBV_REREG_MR_CHANGE_PD != 0)
                .then(|| pd.object(&mr.context, "pd"))
                .transpose()?,
            range: (flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0).then_some((addr, length)),
            access: (flags & IBV_REREG_MR_CHANGE_ACCESS != 0).then_some(access),
        })
    };
    status("ibv_rereg_mr", mr, reregister())
}

pub extern "C" fn dereg_mr<D: Driver>(mr: Owned<Mr<D>>) -> c_int {
    destroyed("ibv_dereg_mr", mr, |mr| mr.deregister())
}

pub extern "C" fn import_mr<D: Driver>(
    pd: ArcBorrow<'_, Pd<D>>,
    handle: u32,
) -> Option<OffsetArc<Mr<D>>> {
    created(
        "ibv_import_mr",
        &*pd,
        pd.with_arc(|pd| Mr::import(pd, handle)),
    )
}

pub extern "C" fn unimport_mr<D: Driver>(mr: Owned<Mr<D>>) {
    mr.unimport();
    destroyed("ibv_unimport_mr", mr, |_| Ok(()));
}

#[allow(unsafe_code)]
pub unsafe extern "C" fn advise_mr<D: Driver>(
    pd: &Pd<D>,
    advice: u32,
    flags: u32,
    ranges: ListArg<Sge>,
    count: u32,
) -> c_int {
    let advise = || {
        // SAFETY: the count came with the list.
        let ranges = unsafe { ranges.get(check_advice_count(count)?, "sg_list") }?;
        (pd.context.kernel).advise_mr(pd.handle(), advice, flags, ranges)
    };
    status("ibv_advise_mr", pd, advise())
}

pub extern "C" fn alloc_mw<D: Driver>(
    pd: ArcBorrow<'_, Pd<D>>,
    type_: ibv_mw_type,
) -> Option<OffsetArc<Mw<D>>> {
    created("ibv_alloc_mw", &*pd, pd.with_arc(|pd| Mw::alloc(pd, type_)))
}

pub extern "C" fn dealloc_mw<D: Driver>(mw: Owned<Mw<D>>) -> c_int {
    destroyed("ibv_dealloc_mw", mw, |mw| mw.dealloc())
}

pub extern "C" fn create_ah<D: Driver>(
    pd: ArcBorrow<'_, Pd<D>>,
    attr: Option<&ibv_ah_attr>,
) -> Option<OffsetArc<Ah<D>>> {
    created(
        "ibv_create_ah",
        &*pd,
        given(attr, "attr").and_then(|attr| pd.with_arc(|pd| Ah::create(pd, attr))),
    )
}

pub extern "C" fn destroy_ah<D: Driver>(ah: Owned<Ah<D>>) -> c_int {
    destroyed("ibv_destroy_ah", ah, |ah| ah.destroy())
}
