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
use crate::queues::{Sender, Side, WorkRequest};
use crate::request::Request;

/// As on hardware, it may be null, and so may the list.
type BadWr<'a, 'b, W> = Option<&'b mut MaybeUninit<Option<&'a W>>>;

pub extern "C" fn post_send<'a, D: Driver>(
    qp: &Qp<D>,
    list: Option<&'a SendWr>,
    bad_wr: BadWr<'a, '_, SendWr>,
) -> c_int {
    let refused = list.and_then(|first| {
        let write = |sender: &mut _, wr: &'a SendWr| write_send(qp, sender, wr).map(|()| wr.next());
        let posted = qp.sends.post(&qp.driver, first, write);
        qp.after_post(Side::Send, posted.may_need_flush);
        posted.refused
    });
    finish("ibv_post_send", qp, refused, bad_wr)
}

fn write_send<D: Driver>(qp: &Qp<D>, sender: &mut Sender<D>, wr: &SendWr) -> Result<()> {
    let request = wr.request()?;
    let mut draft = sender.begin(request)?;
    if draft.lacks_destination {
        // SAFETY: only a request to a UD QP lacks one.
        #[allow(unsafe_code)]
        let (ah, qp_num, qkey) = unsafe { wr.destination() };
        sender.set_destination(&mut draft, ah.address(&qp.pd.context)?, qp_num, qkey)?;
    }
    if !draft.sealed {
        let max_sge = sender.limits.max_sge;
        if let Some(inline) = wr.inline_data(max_sge) {
            let (length, parts) = inline?;
            sender.set_inline(&mut draft, length, parts)?;
        } else {
            sender.set_sges(&mut draft, wr.sges(max_sge, "max_send_sge")?)?;
        }
    }
    sender.finish(draft)
}

pub extern "C" fn post_recv<'a, D: Driver>(
    qp: &Qp<D>,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    let refused = list.and_then(|first| {
        let posted = qp.receives.post(first, "max_recv_sge");
        qp.after_post(Side::Receive, posted.may_need_flush);
        (posted.refused).map(|(wr, error)| (wr, qp.explain_refused_receive(error)))
    });
    finish("ibv_post_recv", qp, refused, bad_wr)
}

/// An SRQ does not fail with its QPs, so it never needs a flush.
pub extern "C" fn post_srq_recv<'a, D: Driver>(
    srq: &Srq<D>,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    let refused = list
        .and_then(|first| srq.receives.post(first, "max_sge").refused)
        .map(|(wr, error)| (wr, explain::full_queue(error, "max_wr", srq.capacity())));
    finish("ibv_post_srq_recv", srq, refused, bad_wr)
}

fn finish<'a, W: WorkRequest>(
    verb: &str,
    queue: &dyn Display,
    refused: Option<(&'a W, Error)>,
    bad_wr: BadWr<'a, '_, W>,
) -> c_int {
    if let Some(bad_wr) = bad_wr {
        bad_wr.write(refused.as_ref().map(|&(wr, _)| wr));
    }
    refused.map_or(0, |(wr, error)| report(verb, queue, wr.wr_id(), error))
}

#[cold]
fn report(verb: &str, queue: &dyn Display, wr_id: u64, error: Error) -> c_int {
    error.report(verb, &format_args!("{queue}, wr_id {wr_id}"))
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
