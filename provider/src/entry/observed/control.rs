//! The control verbs whose objects and attributes the checks follow.

use std::ffi::c_int;
use std::ptr::null_mut;

use ferroce_events::{Attributes, Event, Id, Object, Qp, Region, Sizes};

use super::{InContext, batch, id, plain, poll, slot};
use crate::abi::sys::*;
use crate::library::{OpenContext, gid_bytes};
use crate::observe::{self, Known, Queue};

fn known(object: Object, pd: *mut ibv_pd) -> Known {
    Known {
        context: 0,
        pd: id(pd),
        object,
        queue: None,
        domain: 0,
    }
}

/// Tells of the object that a verb returns, if any. Unless `describe` names a thread domain, the
/// object has that of its PD.
unsafe fn created<T>(
    verb: impl FnOnce() -> *mut T,
    describe: impl FnOnce(*mut T) -> Known,
) -> *mut T
where
    *mut T: InContext,
{
    let (object, _) = observe::timed(verb);
    if !object.is_null() {
        let mut known = describe(object);
        // SAFETY: it has just been made.
        known.context = id(unsafe { object.context() });
        observe::record(|recorder| {
            if known.domain == 0 {
                known.domain = recorder.known(known.pd).map_or(0, |pd| pd.domain);
            }
            recorder.created(id(object), known);
        });
    }
    object
}

fn destroyed(id: Id, verb: impl FnOnce() -> c_int) -> c_int {
    // Forgotten first: once it is gone, another thread may be given its address or its number.
    let known = observe::amend(|recorder| recorder.forget(id)).flatten();
    let (errno, since) = observe::timed(verb);
    observe::record(|recorder| {
        if let Some(known) = known.filter(|_| errno != 0) {
            recorder.remember(id, known);
        }
        recorder.tell(&Event::Destroyed { id, since, errno });
    });
    errno
}

/// Tells of an object anew, after a verb has changed it.
fn changed(id: Id, verb: impl FnOnce() -> c_int, change: impl FnOnce(&mut Known)) -> c_int {
    let (errno, _) = observe::timed(verb);
    observe::record(|recorder| {
        let mut known = *recorder.known(id).filter(|_| errno == 0)?;
        change(&mut known);
        recorder.created(id, known);
        Some(())
    });
    errno
}

unsafe fn describe_pd(pd: *mut ibv_pd) -> Known {
    // SAFETY: it has just been made.
    let handle = unsafe { (*pd).handle };
    known(Object::Pd { handle }, null_mut())
}

unsafe fn describe_cq(cq: *mut ibv_cq, channel: *mut ibv_comp_channel, pd: *mut ibv_pd) -> Known {
    // SAFETY: it has just been made.
    let (handle, capacity) = unsafe { ((*cq).handle, (*cq).cqe as u32) };
    let channel = id(channel);
    let object = Object::Cq {
        handle,
        capacity,
        channel,
    };
    known(object, pd)
}

/// `attr` is null, or what the verb is given and writes the real sizes into.
unsafe fn created_srq(
    attr: *mut ibv_srq_attr,
    verb: impl FnOnce() -> *mut ibv_srq,
) -> *mut ibv_srq {
    // SAFETY: the caller's promise. A verb that succeeds was given attributes.
    unsafe {
        let asked = attr.as_ref().map_or(Sizes::default(), |attr| Sizes {
            srq_wr: attr.max_wr,
            sge: attr.max_sge,
            ..Default::default()
        });
        created(verb, |srq| {
            let object = Object::Srq {
                handle: (*srq).handle,
                capacity: (*attr).max_wr,
                asked,
            };
            let queue = Some(Queue {
                max_send_sge: 0,
                max_recv_sge: (*attr).max_sge,
                signal_all: false,
            });
            Known {
                queue,
                ..known(object, (*srq).pd)
            }
        })
    }
}

/// As for `created_srq`.
unsafe fn created_qp(
    attr: *mut ibv_qp_init_attr,
    verb: impl FnOnce() -> *mut ibv_qp,
) -> *mut ibv_qp {
    // SAFETY: as in `created_srq`.
    unsafe {
        let asked = attr.as_ref().map_or(Sizes::default(), |attr| {
            let (cap, receives) = (attr.cap, u32::from(attr.srq.is_null()));
            Sizes {
                wr: cap.max_send_wr.max(cap.max_recv_wr * receives),
                sge: cap.max_send_sge.max(cap.max_recv_sge * receives),
                inline_data: cap.max_inline_data,
                ..Default::default()
            }
        });
        created(verb, |qp| {
            let (qp, cap) = (&*qp, (*attr).cap);
            let object = Object::Qp(Qp {
                number: qp.qp_num,
                qp_type: qp.qp_type,
                send_cq: id(qp.send_cq),
                recv_cq: id(qp.recv_cq),
                srq: id(qp.srq),
                max_send_wr: cap.max_send_wr,
                max_recv_wr: cap.max_recv_wr,
                asked,
            });
            let queue = Some(Queue {
                max_send_sge: cap.max_send_sge,
                max_recv_sge: cap.max_recv_sge,
                signal_all: (*attr).sq_sig_all != 0,
            });
            Known {
                queue,
                ..known(object, qp.pd)
            }
        })
    }
}

unsafe fn attributes(qp: *mut ibv_qp, attr: &ibv_qp_attr, mask: u32) -> Attributes {
    let given = |bit: u32, value: u32| (mask & bit != 0).then_some(value);
    let gids = (mask & IBV_QP_AV != 0).then(|| {
        // SAFETY: the QP is alive.
        let (library, context) = unsafe { (plain(qp).library, OpenContext::new(qp.context())) };
        let own = library.source_gid(context, &attr.ah_attr).ok()?;
        Some((own.into(), gid_bytes(&attr.ah_attr.grh.dgid).into()))
    });
    Attributes {
        state: given(IBV_QP_STATE, attr.qp_state),
        access: given(IBV_QP_ACCESS_FLAGS, attr.qp_access_flags),
        gids: gids.flatten(),
        dest_qp_num: given(IBV_QP_DEST_QPN, attr.dest_qp_num),
        path_mtu: given(IBV_QP_PATH_MTU, attr.path_mtu),
        sq_psn: given(IBV_QP_SQ_PSN, attr.sq_psn & 0xff_ffff),
        rq_psn: given(IBV_QP_RQ_PSN, attr.rq_psn & 0xff_ffff),
        max_rd_atomic: given(IBV_QP_MAX_QP_RD_ATOMIC, attr.max_rd_atomic.into()),
        max_dest_rd_atomic: given(IBV_QP_MAX_DEST_RD_ATOMIC, attr.max_dest_rd_atomic.into()),
    }
}

in_front! {
    fn free_context(context: *mut ibv_context) -> () where context |verb| {
        let plain = Box::from_raw(*slot(context));
        observe::record(|recorder| recorder.closing(id(context)));
        verb();
        drop(plain);
    }

    fn async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> () where context |verb| {
        verb();
        let (event_type, element) = ((*event).event_type, id((*event).element.qp));
        observe::tell(Event::Async { event_type, element });
    }

    fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd where context |verb| {
        created(verb, |pd| describe_pd(pd))
    }

    fn import_pd(context: *mut ibv_context, handle: u32) -> *mut ibv_pd where context |verb| {
        observe::tell(Event::ContextShared);
        created(verb, |pd| describe_pd(pd))
    }

    fn alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td where context |verb| {
        created(verb, |td| Known { domain: id(td), ..known(Object::Td, null_mut()) })
    }

    fn alloc_parent_domain(context: *mut ibv_context, attr: *mut ibv_parent_domain_init_attr) -> *mut ibv_pd
    where context |verb| {
        created(verb, |pd| Known { pd: id((*attr).pd), domain: id((*attr).td), ..describe_pd(pd) })
    }

    fn reg_mr(pd: *mut ibv_pd, addr: u64, length: u64, iova: u64, access: u32) -> *mut ibv_mr where pd |verb| {
        created(verb, |mr| {
            let iova = if access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { iova };
            let (lkey, rkey) = ((*mr).lkey, (*mr).rkey);
            known(Object::Mr(Region { lkey, rkey, addr, length, iova, access }), pd)
        })
    }

    fn rereg_mr(mr: *mut ibv_mr, flags: u32, pd: *mut ibv_pd, addr: u64, length: u64, access: u32) -> c_int
    where mr |verb| {
        changed(id(mr), verb, |known| {
            if let Object::Mr(region) = &mut known.object {
                (region.lkey, region.rkey) = ((*mr).lkey, (*mr).rkey);
                if flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
                    (region.addr, region.length, region.iova) = (addr, length, addr);
                }
                if flags & IBV_REREG_MR_CHANGE_ACCESS != 0 {
                    region.access = access;
                }
                if flags & IBV_REREG_MR_CHANGE_PD != 0 {
                    known.pd = id(pd);
                }
            }
        })
    }

    fn import_mr(pd: *mut ibv_pd, handle: u32) -> *mut ibv_mr where pd |verb| {
        observe::tell(Event::ContextShared);
        verb()
    }

    fn alloc_mw(pd: *mut ibv_pd, type_: ibv_mw_type) -> *mut ibv_mw where pd |verb| {
        created(verb, |mw| known(Object::Window { rkey: (*mw).rkey }, pd))
    }

    fn create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah where pd |verb| {
        created(verb, |ah| known(Object::Ah { handle: (*ah).handle }, pd))
    }

    fn create_cq(context: *mut ibv_context, entries: c_int, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq
    where context |verb| {
        created(verb, |cq| describe_cq(cq, channel, null_mut()))
    }

    fn create_cq_ex(context: *mut ibv_context, attr: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex where context |verb| {
        created(verb, |cq| {
            poll::replace_calls(&mut *cq);
            let has = |bit| (*attr).comp_mask & bit != 0;
            let pd = if has(IBV_CQ_INIT_ATTR_MASK_PD) { (*attr).parent_domain } else { null_mut() };
            let alone = has(IBV_CQ_INIT_ATTR_MASK_FLAGS) && (*attr).flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0;
            Known { domain: if alone { id(cq) } else { 0 }, ..describe_cq(cq.cast(), (*attr).channel, pd) }
        })
    }

    fn resize_cq(cq: *mut ibv_cq, entries: c_int) -> c_int where cq |verb| {
        changed(id(cq), verb, |known| {
            if let Object::Cq { capacity, .. } = &mut known.object {
                *capacity = (*cq).cqe as u32;
            }
        })
    }

    fn create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq where pd |verb| {
        created_srq(init.as_mut().map_or(null_mut(), |_| &raw mut (*init).attr), verb)
    }

    fn create_srq_ex(context: *mut ibv_context, init: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq where context |verb| {
        created_srq(&raw mut (*init).attr, verb)
    }

    fn modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: u32) -> c_int where srq |verb| {
        if mask & IBV_SRQ_MAX_WR == 0 {
            return verb();
        }
        changed(id(srq), verb, |known| {
            if let Object::Srq { capacity, .. } = &mut known.object {
                *capacity = (*attr).max_wr;
            }
        })
    }

    fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp where pd |verb| {
        created_qp(attr, verb)
    }

    fn create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp where context |verb| {
        // The extended structure starts with the fields of the classic one.
        let qp = created_qp(attr.cast(), verb);
        if !qp.is_null() && (*attr).comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            batch::replace_calls(&mut *qp.cast(), plain(context).library.layout.qp_mask_offset);
        }
        qp
    }

    fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int where qp |verb| {
        let (errno, _) = observe::timed(verb);
        if errno == 0 {
            let (attributes, qp) = (Box::new(attributes(qp, &*attr, mask)), id(qp));
            observe::record(|recorder| {
                if attributes.state == Some(IBV_QPS_RESET) {
                    recorder.reset(qp);
                }
                recorder.tell(&Event::Modified { qp, attributes });
            });
        }
        errno
    }

    fn destroy_cq(cq: *mut ibv_cq) -> c_int where cq |verb| {
        poll::tell_if_full(cq);
        destroyed(id(cq), verb)
    }

    fn destroy_qp(qp: *mut ibv_qp) -> c_int where qp |verb| {
        // It is about to take its completions with it.
        [(*qp).send_cq, (*qp).recv_cq].into_iter().for_each(|cq| poll::tell_if_full(cq));
        destroyed(id(qp), verb)
    }

    fn unimport_pd(pd: *mut ibv_pd) -> () where pd |verb| { destroyed(id(pd), || { verb(); 0 }); }
    fn unimport_mr(mr: *mut ibv_mr) -> () where mr |verb| {
        observe::tell(Event::ContextShared);
        destroyed(id(mr), || { verb(); 0 });
    }
    fn dealloc_pd(pd: *mut ibv_pd) -> c_int where pd |verb| { destroyed(id(pd), verb) }
    fn dealloc_td(td: *mut ibv_td) -> c_int where td |verb| { destroyed(id(td), verb) }
    fn dereg_mr(mr: *mut ibv_mr) -> c_int where mr |verb| { destroyed(id(mr), verb) }
    fn dealloc_mw(mw: *mut ibv_mw) -> c_int where mw |verb| { destroyed(id(mw), verb) }
    fn destroy_ah(ah: *mut ibv_ah) -> c_int where ah |verb| { destroyed(id(ah), verb) }
    fn destroy_srq(srq: *mut ibv_srq) -> c_int where srq |verb| { destroyed(id(srq), verb) }
}
