//! The classic calls that post a list of requests.

use std::ffi::c_int;
use std::fmt::Display;
use std::mem::MaybeUninit;

use super::foreign::{FromC, Pointer, RecvWr, SendWr, binding};
use super::status;
use crate::abi::sys::*;
use crate::control::mw::{Mw, next_rkey};
use crate::control::qp::Qp;
use crate::control::srq::Srq;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::explain;
use crate::queues::{Draft, Sender, Side, WorkRequest};
use crate::request::{Operands, Request};

/// As on hardware, it may be null, and so may the list.
type BadWr<'a, 'b, W> = Option<&'b mut MaybeUninit<Option<&'a W>>>;

pub extern "C" fn post_send<'a, D: Driver>(
    qp: &Qp<D>,
    list: Option<&'a SendWr>,
    bad_wr: BadWr<'a, '_, SendWr>,
) -> c_int {
    let Some(first) = list else {
        return accepted(bad_wr);
    };
    let write = |sender: &mut _, wr: &'a SendWr| write_send(qp, sender, wr).map(|()| wr.next());
    let posted = qp.sends.post(&qp.driver, first, write);
    qp.after_post(Side::Send, posted.may_need_flush);
    match posted.refused {
        None => accepted(bad_wr),
        Some((wr, error)) => refused("ibv_post_send", qp, wr, error, bad_wr),
    }
}

fn write_send<D: Driver>(qp: &Qp<D>, sender: &mut Sender<D>, wr: &SendWr) -> Result<()> {
    let request = wr.request()?;
    match (request.operands, wr.only_sge()) {
        (Operands::None | Operands::Remote { .. }, Some(sge)) => {
            write_request(qp, sender, wr, request, |sender, draft| {
                sender.set_sges(draft, &[sge])
            })
        }
        _ => write_any_send(qp, sender, wr),
    }
}

/// Atomics, binds, lists and inline data are compiled apart, so that they take no registers from the rest.
#[inline(never)]
fn write_any_send<D: Driver>(qp: &Qp<D>, sender: &mut Sender<D>, wr: &SendWr) -> Result<()> {
    write_request(qp, sender, wr, wr.request()?, |sender, draft| {
        let max_sge = sender.limits.max_sge;
        match wr.inline_data(max_sge).transpose()? {
            Some((length, parts)) => sender.set_inline(draft, length, parts),
            None => sender.set_sges(draft, wr.sges(max_sge, "max_send_sge")?),
        }
    })
}

#[inline]
fn write_request<D: Driver>(
    qp: &Qp<D>,
    sender: &mut Sender<D>,
    wr: &SendWr,
    request: Request,
    set_data: impl FnOnce(&mut Sender<D>, &mut Draft) -> Result<()>,
) -> Result<()> {
    let mut draft = sender.begin(request)?;
    if draft.lacks_destination {
        // SAFETY: only a request to a UD QP lacks one.
        #[allow(unsafe_code)]
        let (ah, qp_num, qkey) = unsafe { wr.destination() };
        sender.set_destination(&mut draft, ah.address(&qp.pd.context)?, qp_num, qkey)?;
    }
    if !draft.ignores_data {
        set_data(sender, &mut draft)?;
    }
    sender.finish(draft)
}

pub extern "C" fn post_recv<'a, D: Driver>(
    qp: &Qp<D>,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    let Some(first) = list else {
        return accepted(bad_wr);
    };
    let posted = qp.receives.post(first, "max_recv_sge");
    qp.after_post(Side::Receive, posted.may_need_flush);
    match posted.refused {
        None => accepted(bad_wr),
        Some((wr, error)) => refused(
            "ibv_post_recv",
            qp,
            wr,
            qp.explain_refused_receive(error),
            bad_wr,
        ),
    }
}

/// An SRQ does not fail with its QPs, so it never needs a flush.
pub extern "C" fn post_srq_recv<'a, D: Driver>(
    srq: &Srq<D>,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    match list.and_then(|first| srq.receives.post(first, "max_sge").refused) {
        None => accepted(bad_wr),
        Some((wr, error)) => {
            let error = explain::full_queue(error, "max_wr", srq.capacity());
            refused("ibv_post_srq_recv", srq, wr, error, bad_wr)
        }
    }
}

fn accepted<W>(bad_wr: BadWr<'_, '_, W>) -> c_int {
    if let Some(bad_wr) = bad_wr {
        bad_wr.write(None);
    }
    0
}

#[cold]
fn refused<'a, W: WorkRequest>(
    verb: &str,
    queue: &dyn Display,
    wr: &'a W,
    error: Error,
    bad_wr: BadWr<'a, '_, W>,
) -> c_int {
    if let Some(bad_wr) = bad_wr {
        bad_wr.write(Some(wr));
    }
    error.report(verb, &format_args!("{queue}, wr_id {}", wr.wr_id()))
}

/// Binds a type 1 window, whose new key the provider chooses. libibverbs finds the provider by the
/// window, so the QP may be anyone's.
pub extern "C" fn bind_mw<D: Driver>(
    qp: Pointer<'_, ibv_qp>,
    mw: &Mw<D>,
    bind: &FromC<ibv_mw_bind>,
) -> c_int {
    let post = || {
        let qp = qp.object::<D, Qp<D>>(&mw.pd.context, "qp")?;
        let window = mw.public.get();
        let rkey = next_rkey(window.rkey);
        let request = Request {
            wr_id: bind.wr_id,
            opcode: IBV_WR_BIND_MW,
            flags: bind.send_flags,
            imm_or_rkey: 0,
            operands: binding(Some(&window), rkey, bind.bind_info())?,
        };
        let posted = qp.sends.post(&qp.driver, &request, |sender, &request| {
            let draft = sender.begin(request)?;
            sender.finish(draft).map(|()| None)
        });
        qp.after_post(Side::Send, posted.may_need_flush);
        (posted.refused).map_or(Ok(()), |(_, error)| Err(error))?;
        mw.public.set_rkey(rkey);
        Ok(())
    };
    status("ibv_bind_mw", mw, post())
}
