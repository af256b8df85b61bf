//! The classic calls that post a list of requests.

use std::ffi::c_int;
use std::fmt::Display;
use std::hint::black_box;
use std::mem::MaybeUninit;

use super::foreign::{RecvWr, SendWr, address, binding, inline_data, qp_of_window};
use super::{given, status};
use crate::abi::sys::*;
use crate::control::mw::next_rkey;
use crate::control::qp::Qp;
use crate::control::receive::{Listed, Posted, Receiving};
use crate::control::send::Sender;
use crate::control::srq::Srq;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::placement::keep_on_one_page;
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
    set_bad_wr(bad_wr, refused);
    errno
}

#[inline(always)]
fn set_bad_wr<'a, W>(bad_wr: BadWr<'a, '_, W>, refused: Option<&'a W>) {
    if let Some(bad_wr) = bad_wr {
        bad_wr.write(refused);
    }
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
    keep_on_one_page::<12>();
    post_list(
        "ibv_post_send",
        qp,
        list,
        bad_wr,
        #[inline(always)]
        |first| {
            qp.post_send(
                first,
                #[inline(always)]
                |sender, wr| stage(qp, sender, wr).map(|()| wr.next()),
            )
        },
    )
}

/// A function of its own until late in compiling: its `&mut` then tells the compiler that writing
/// an entry does not change the ring's shape.
#[inline]
fn stage<D: Driver>(qp: &Qp<D>, sender: &mut Sender<D>, wr: &SendWr) -> Result<()> {
    if wr.is_plain_transfer() {
        stage_any(qp, sender, wr)
    } else {
        stage_rare(qp, sender, wr)
    }
}

/// Keeps the rarer operations out of the copy of `stage_any` that sends, writes and reads use.
#[inline(never)]
fn stage_rare<D: Driver>(qp: &Qp<D>, sender: &mut Sender<D>, wr: &SendWr) -> Result<()> {
    stage_any(qp, sender, wr)
}

#[inline(always)]
fn stage_any<D: Driver>(qp: &Qp<D>, sender: &mut Sender<D>, wr: &SendWr) -> Result<()> {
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
    keep_on_one_page::<9>();
    receive::<_, false>(qp, list, bad_wr)
}

pub extern "C" fn post_srq_recv<'a, D: Driver>(
    srq: &Srq<D>,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    keep_on_one_page::<9>();
    receive::<_, true>(srq, list, bad_wr)
}

#[inline(always)]
fn receive<'a, Q: Receiving + Display, const SHARED: bool>(
    queue: &Q,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    if let Some(wr) = list
        && let Some(sge) = wr.sole_sge()
        && let Some(follow_up_is_due) = queue.try_post_one(wr.wr_id(), sge)
    {
        set_bad_wr(bad_wr, None);
        return if follow_up_is_due {
            follow_up(queue)
        } else {
            0
        };
    }
    receive_list::<Q, SHARED>(queue, list, bad_wr)
}

#[inline(never)]
extern "C" fn follow_up<Q: Receiving>(queue: &Q) -> c_int {
    queue.follow_up();
    // Opaque, so that the caller jumps here instead of calling and returning a zero of its own.
    black_box(0)
}

#[inline(never)]
extern "C" fn receive_list<'a, Q: Receiving + Display, const SHARED: bool>(
    queue: &Q,
    list: Option<&'a RecvWr>,
    bad_wr: BadWr<'a, '_, RecvWr>,
) -> c_int {
    keep_on_one_page::<9>();
    let verb = if SHARED {
        "ibv_post_srq_recv"
    } else {
        "ibv_post_recv"
    };
    post_list(
        verb,
        queue,
        list,
        bad_wr,
        #[inline(always)]
        |first| queue.post(first),
    )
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
