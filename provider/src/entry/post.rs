//! The classic calls that post a list of requests.

use std::ffi::c_int;
use std::fmt::Display;
use std::mem::MaybeUninit;

use super::foreign::{RecvWr, SendWr, address, binding, inline_data, qp_of_window};
use super::{given, status};
use crate::abi::sys::*;
use crate::control::mw::next_rkey;
use crate::control::qp::Qp;
use crate::control::receive::{Listed, Posted};
use crate::control::send::Sender;
use crate::control::srq::Srq;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::request::{Opcodes, Request};

type BadWr<'a, 'b, W> = Option<&'b mut MaybeUninit<Option<&'a W>>>;

/// As on hardware, an empty list succeeds, and `bad_wr` may be null.
#[inline(always)]
fn post_list<'a, W: Listed>(
    verb: &str,
    queue: &dyn Display,
    list: Option<&'a W>,
    bad_wr: BadWr<'a, '_, W>,
    post: impl FnOnce(&'a W) -> Posted<'a, W>,
) -> c_int {
    let (refused, errno) = match list.map_or(Ok(()), post) {
        Ok(()) => (None, 0),
        Err((wr, error)) => (Some(wr), report(verb, queue, wr.wr_id(), error)),
    };
    if let Some(bad_wr) = bad_wr {
        bad_wr.write(refused);
    }
    errno
}

#[cold]
#[inline(never)]
fn report(verb: &str, queue: &dyn Display, wr_id: u64, error: Error) -> c_int {
    error.report(verb, &format_args!("{queue}, wr_id {wr_id}"))
}

pub extern "C" fn post_send<'a, D: Driver>(
    qp: &Qp<D>,
    list: Option<&'a SendWr>,
    bad_wr: BadWr<'a, '_, SendWr>,
) -> c_int {
    post_list("ibv_post_send", qp, list, bad_wr, |first| {
        qp.post_send(first, |sender, wr| {
            stage(qp, sender, wr).map(|()| wr.next())
        })
    })
}

#[inline(always)]
fn stage<D: Driver>(qp: &Qp<D>, sender: &mut Sender<D>, wr: &SendWr) -> Result<()> {
    let request = wr.request()?;
    let mut draft = sender.begin(request)?;
    if draft.lacks_destination {
        let (ah, qp_num, qkey) = wr.destination();
        sender.set_destination(&mut draft, address(&qp.pd.context, ah)?, qp_num, qkey)?;
    }
    if !draft.sealed {
        let sges = wr.sges(sender.limits.check_sge_count(wr.num_sge().into())?)?;
        // The flag means nothing for a read or an atomic, whose buffer is written to.
        if request.flags & IBV_SEND_INLINE != 0 && Opcodes::OUTGOING.contains(request.opcode) {
            let (length, parts) = inline_data(sges)?;
            sender.set_inline(&mut draft, length, parts)?;
        } else {
            sender.set_sges(&mut draft, sges)?;
        }
    }
    sender.finish(draft)
}

pub extern "C" fn post_recv<'a, D: Driver>(
    qp: &Qp<D>,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    post_list("ibv_post_recv", qp, list, bad_wr, |first| {
        qp.post_recv(first)
    })
}

pub extern "C" fn post_srq_recv<'a, D: Driver>(
    srq: &Srq<D>,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    post_list("ibv_post_srq_recv", srq, list, bad_wr, |first| {
        srq.post_recv(first)
    })
}

/// Binds a type 1 window, whose new key the provider chooses.
pub extern "C" fn bind_mw<D: Driver>(
    qp: *mut ibv_qp,
    mw: &mut ibv_mw,
    bind: &ibv_mw_bind,
) -> c_int {
    let rkey = next_rkey(mw.rkey);
    let post = || {
        let qp = given(qp_of_window::<D>(qp, mw)?, "qp")?;
        let operands = binding(Some(mw), rkey, &bind.bind_info)?;
        let request = Request {
            wr_id: bind.wr_id,
            opcode: IBV_WR_BIND_MW,
            flags: bind.send_flags,
            word: 0,
            operands,
        };
        let posted = qp.post_send(&request, |sender, &request| {
            let draft = sender.begin(request)?;
            sender.finish(draft).map(|()| None)
        });
        posted.map_err(|(_, error)| error)
    };
    let result = post().map(|()| mw.rkey = rkey);
    status("ibv_bind_mw", &format_args!("window {}", mw.handle), result)
}
