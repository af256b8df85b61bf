//! Memory windows: binding them, and invalidating them from either end.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ferroce_abi::sys::*;
use ferroce_engine::key::WINDOW;
use ferroce_engine::requester::Request;
use nix::errno::Errno;

use super::{Card, Context, Kind, Object, Pd, Qp, Region};
use crate::{Result, require};

pub struct Window {
    context: Rc<Context>,
    pd: Rc<Pd>,
    is_type_2: bool,
    pub key: Cell<u32>,
    /// The region, and the QP that made the binding.
    bound: RefCell<Option<(Rc<Region>, u32)>>,
}

impl Object for Window {
    const KIND: Kind = Kind::Window;
}

impl Card {
    pub fn alloc_window(
        &mut self,
        context: &Rc<Context>,
        pd: Rc<Pd>,
        mw_type: u32,
    ) -> Result<(u32, Rc<Window>)> {
        require(
            matches!(mw_type, IBV_MW_TYPE_1 | IBV_MW_TYPE_2),
            Errno::EINVAL,
        )?;
        self.add_keyed(context, |last| Window {
            context: context.clone(),
            pd,
            is_type_2: mw_type == IBV_MW_TYPE_2,
            key: Cell::new(last & !0xff),
            bound: RefCell::default(),
        })
    }

    pub(super) fn unbind(&mut self, window: &Window) {
        if let Some((region, _)) = window.bound.take() {
            self.withdraw_key(&window.context, window.key.get());
            region.bound_windows.set(region.bound_windows.get() - 1);
        }
    }

    pub(super) fn destroy_window(&mut self, window: &Window) -> [u32; 2] {
        self.unbind(window);
        window.context.free_key(window.key.get());
        [0; 2]
    }

    /// None if the bind breaks a rule, and then nothing has changed.
    pub(super) fn bind(&mut self, qp: &Qp, request: &Request<'_>) -> Option<()> {
        let [length, region_key, old_key] = request.wqe.operands.each_ref().map(|word| word.get());
        let (iova, access) = (request.message.remote_address, request.message.immediate);
        let window = qp.context.keyed::<Window>(old_key as u32)?;
        let taken = window.is_type_2 && (window.bound.borrow().is_some() || length == 0);
        (Rc::ptr_eq(&window.pd, &qp.pd) && !taken).then_some(())?;
        let region = match length {
            0 => None,
            _ => Some(qp.context.region(region_key as u32)?),
        };
        if let Some(region) = &region {
            let writes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
            let needed = IBV_ACCESS_MW_BIND | if writes { IBV_ACCESS_LOCAL_WRITE } else { 0 };
            let inside = iova.checked_sub(region.iova)?.checked_add(length)? <= region.length;
            let allowed =
                region.access.get() & needed == needed && Rc::ptr_eq(&region.pd.borrow(), &qp.pd);
            (inside && allowed).then_some(())?;
        }

        self.unbind(&window);
        let key = window.key.get() & !0xff | request.message.rkey & 0xff;
        window.key.set(key);
        if let (Some(region), Some(entry)) = (region, qp.context.arena().key_entry(key)) {
            region.describe(entry, WINDOW);
            entry.access.set(access);
            entry
                .qp_num
                .set(if window.is_type_2 { qp.number } else { 0 });
            entry.iova.set(if access & IBV_ACCESS_ZERO_BASED == 0 {
                iova
            } else {
                0
            });
            entry.address.set(region.address + (iova - region.iova));
            entry.length.set(length);
            entry.key.set(key);
            region.bound_windows.set(region.bound_windows.get() + 1);
            window.bound.replace(Some((region, qp.number)));
        }
        Some(())
    }
}

impl Qp {
    /// The window that this QP, or its peer, may invalidate by `key`: one of type 2 in its PD that
    /// is free, or is bound through it.
    pub(super) fn window_to_invalidate(&self, key: u32) -> Option<Rc<Window>> {
        let window = self.context.keyed::<Window>(key)?;
        let through_this =
            (window.bound.borrow().as_ref()).is_none_or(|(_, qp)| *qp == self.number);
        let allowed =
            window.is_type_2 && window.key.get() == key && Rc::ptr_eq(&window.pd, &self.pd);
        (allowed && through_this).then_some(window)
    }
}
