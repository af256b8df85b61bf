//! The QPs that complete on a CQ.

use std::sync::Mutex;

use rustc_hash::FxHashMap;
use triomphe::Arc;

use super::cq::Cq;
use super::qp::Qp;
use crate::driver::Driver;
use crate::error::Result;
use crate::ring::locked;

/// One of a QP's two queues.
#[derive(Clone, Copy)]
pub enum Side {
    Send,
    Receive,
}

pub struct Members<D: Driver>(Mutex<Table<D>>);

struct Table<D: Driver> {
    by_number: FxHashMap<u32, Arc<Qp<D>>>,
    /// How many `Membership`s there are.
    reserved: usize,
}

impl<D: Driver> Members<D> {
    pub fn new() -> Self {
        Self(Mutex::new(Table {
            by_number: FxHashMap::default(),
            reserved: 0,
        }))
    }

    pub fn find(&self, qp_num: u32) -> Option<Arc<Qp<D>>> {
        locked(&self.0).by_number.get(&qp_num).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Qp<D>>> {
        locked(&self.0).by_number.values().cloned().collect()
    }
}

/// Room in a CQ's tables for one queue of one QP, so that neither joining nor posting allocates.
pub struct Membership<D: Driver>(pub Arc<Cq<D>>);

impl<D: Driver> Membership<D> {
    pub fn reserve(cq: Arc<Cq<D>>) -> Result<Self> {
        let mut table = locked(&cq.members.0);
        let needed = table.reserved + 1;
        let missing = needed.saturating_sub(table.by_number.len());
        table.by_number.try_reserve(missing)?;
        cq.late_flushes.reserve(needed)?;
        table.reserved = needed;
        drop(table);
        Ok(Self(cq))
    }
}

impl<D: Driver> Drop for Membership<D> {
    fn drop(&mut self) {
        locked(&self.0.members.0).reserved -= 1;
    }
}

impl<D: Driver> Qp<D> {
    pub(super) fn join_cqs(this: &Arc<Self>) {
        for side in [Side::Send, Side::Receive] {
            // Dropped after the lock is released: it can be a destroyed QP that had this number.
            let _replaced = locked(&this.cq(side).members.0)
                .by_number
                .insert(this.qp_num, this.clone());
        }
    }

    pub(super) fn purge_cqs(&self) {
        self.cq(Side::Send).purge(self.qp_num);
        if !std::ptr::eq(self.cq(Side::Send), self.cq(Side::Receive)) {
            self.cq(Side::Receive).purge(self.qp_num);
        }
    }

    /// The caller holds a reference, so none that is dropped here is the last.
    pub(super) fn leave_cqs(&self) {
        for side in [Side::Send, Side::Receive] {
            self.cancel_flush_check(side);
            let by_number = &mut locked(&self.cq(side).members.0).by_number;
            if (by_number.get(&self.qp_num)).is_some_and(|member| std::ptr::eq(&**member, self)) {
                by_number.remove(&self.qp_num);
            }
        }
    }
}
