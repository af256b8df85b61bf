//! Every cast of a pointer that C gave us.
//!
//! Values of the types here exist only as arguments from C. So each method may rely on what the
//! verbs interface promises of that argument, and checks what a mistaken program can get wrong.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;

use triomphe::{Arc, ArcBorrow, OffsetArc};

use super::given;
use crate::abi::sys::*;
use crate::abi::verbs::{Sge, WR_ATOMIC_WRITE, WR_FLUSH};
use crate::control::ah::Ah;
use crate::control::context::{Context, EventFd};
use crate::control::cq::Cq;
use crate::control::pd::{Pd, Td};
use crate::control::qp::Qp;
use crate::control::receive::Listed;
use crate::control::srq::Srq;
use crate::driver::{Address, Driver};
use crate::error::Result;
use crate::request::{Binding, Opcodes, Operands, Request};

/// The program's reference to one of our objects, which the call may or may not consume.
pub type Owned<T> = ManuallyDrop<OffsetArc<T>>;

/// An `ibv_context` of driver `D`. Our context's pointer follows it in memory.
#[repr(transparent)]
pub struct ContextArg<D>(*mut ibv_context, PhantomData<D>);

impl<D: Driver> ContextArg<D> {
    pub fn slot(context: *mut ibv_context) -> *mut Arc<Context<D>> {
        context.wrapping_add(1).cast()
    }

    pub fn pointer(&self) -> *mut ibv_context {
        self.0
    }
}

impl<D: Driver> Deref for ContextArg<D> {
    type Target = Arc<Context<D>>;

    fn deref(&self) -> &Self::Target {
        // SAFETY: libibverbs calls our ops only on contexts that `open` filled.
        unsafe { &*Self::slot(self.0) }
    }
}

/// Only an imported context has to name its event descriptor, since it is not the first one.
pub fn event_fd<D: Driver>(context: &Context<D>) -> EventFd {
    // SAFETY: the context is open, and libibverbs set the field when it opened it.
    context
        .imported
        .then(|| unsafe { (*context.public()).async_fd })
}

/// A pointer, inside an attribute structure, to an object that may be another device's.
pub trait Handle: Sized {
    fn context(&self) -> *mut ibv_context;
}

macro_rules! handles {
    ($($name:ty),*) => {$(
        impl Handle for $name {
            fn context(&self) -> *mut ibv_context {
                self.context
            }
        }
    )*};
}
handles!(ibv_pd, ibv_td, ibv_cq, ibv_srq, ibv_comp_channel);

/// Names the object of ours that begins with the public structure `P`.
///
/// # Safety
///
/// Every `P` whose context belongs to driver `D` is the start of a counted `Self`.
pub unsafe trait Behind<D, P> {}

// SAFETY: these are the only objects that the ops of a context of `D` return, for each type.
unsafe impl<D> Behind<D, ibv_pd> for Pd<D> {}
// SAFETY: as above.
unsafe impl<D> Behind<D, ibv_td> for Td {}
// SAFETY: as above.
unsafe impl<D: Driver> Behind<D, ibv_cq> for Cq<D> {}
// SAFETY: as above.
unsafe impl<D: Driver> Behind<D, ibv_srq> for Srq<D> {}

/// `pointer` is null, or a live verbs object that the program passed in `field`.
fn of_context<'a, D: Driver, P: Handle>(
    context: &Context<D>,
    pointer: *mut P,
    field: &'static str,
) -> Result<Option<&'a P>> {
    // SAFETY: see above.
    let public = unsafe { pointer.as_ref() };
    require!(
        public.is_none_or(|it| it.context() == context.public()),
        EINVAL,
        "{field} belongs to another context"
    );
    Ok(public)
}

pub fn optional_object<D: Driver, P: Handle, T: Behind<D, P>>(
    context: &Context<D>,
    pointer: *mut P,
    field: &'static str,
) -> Result<Option<Arc<T>>> {
    // SAFETY: it is this context's, so it is the start of a `T` that the program holds.
    Ok(of_context(context, pointer, field)?
        .map(|_| unsafe { ArcBorrow::from_ptr(pointer.cast::<T>()) }.clone_arc()))
}

pub fn object<D: Driver, P: Handle, T: Behind<D, P>>(
    context: &Context<D>,
    pointer: *mut P,
    field: &'static str,
) -> Result<Arc<T>> {
    given(optional_object(context, pointer, field)?, field)
}

pub fn channel_fd<D: Driver>(
    context: &Context<D>,
    channel: *mut ibv_comp_channel,
) -> Result<Option<i32>> {
    Ok(of_context(context, channel, "channel")?.map(|channel| channel.fd))
}

/// The QP that an asynchronous event says has failed.
pub fn failed_qp<D: Driver>(event: &ibv_async_event) -> Option<&Qp<D>> {
    let fatal = matches!(
        event.event_type,
        IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR
    );
    // SAFETY: these events carry the QP's address, which stays valid until they are acknowledged.
    fatal
        .then(|| unsafe { event.element.qp.cast::<Qp<D>>().as_ref() })
        .flatten()
}

/// An array whose length comes in another argument.
#[repr(transparent)]
pub struct ListArg<T>(*mut T);

impl<T> ListArg<T> {
    /// `count` is that other argument, which the caller has checked against a limit.
    #[inline(always)]
    pub fn get<'a>(&self, count: usize, name: &'static str) -> Result<&'a [T]> {
        if self.0.is_null() {
            require!(count == 0, EINVAL, "{name} is null");
            return Ok(&[]);
        }
        // SAFETY: the program says that this many items are there.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }
}

impl<T> ListArg<MaybeUninit<T>> {
    /// None if the pointer is null.
    #[inline(always)]
    pub fn get_mut(&mut self, count: usize) -> Option<&mut [MaybeUninit<T>]> {
        // SAFETY: the program says that there is room for this many items.
        (!self.0.is_null()).then(|| unsafe { std::slice::from_raw_parts_mut(self.0, count) })
    }
}

/// A structure to fill, which the program may have compiled with another size than ours.
#[repr(transparent)]
pub struct OutputArg(*mut u8);

impl OutputArg {
    /// Fills `size` bytes at `offset`, which the caller knows to be there: `value`, then zeros.
    pub fn fill<T>(&self, offset: usize, size: usize, value: &T) -> Result<()> {
        require!(!self.0.is_null(), EINVAL, "the structure to fill is null");
        // SAFETY: see above.
        unsafe {
            self.0.add(offset).write_bytes(0, size);
            self.0
                .add(offset)
                .copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        }
        Ok(())
    }
}

/// A piece of inline data.
pub trait Piece {
    fn range(&self) -> (usize, usize);
}

impl Piece for Sge {
    #[inline(always)]
    fn range(&self) -> (usize, usize) {
        (self.addr as usize, self.length as usize)
    }
}

impl Piece for ibv_data_buf {
    #[inline(always)]
    fn range(&self) -> (usize, usize) {
        (self.addr.expose_provenance(), self.length)
    }
}

/// The total length of the pieces, and their bytes, which must not be asked for unless it fits.
#[inline(always)]
pub fn inline_data(pieces: &[impl Piece]) -> Result<(u64, impl Iterator<Item = &[u8]>)> {
    let mut total = 0_u64;
    for (address, length) in pieces.iter().map(Piece::range) {
        require!(
            address != 0 || length == 0,
            EINVAL,
            "{length} bytes of inline data are at a null address"
        );
        total = total.saturating_add(length as u64);
    }
    let parts = pieces
        .iter()
        .map(Piece::range)
        .filter(|&(_, length)| length != 0)
        .map(|(address, length)| {
            // SAFETY: the program says that the bytes are there.
            unsafe {
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), length)
            }
        });
    Ok((total, parts))
}

/// The address handle of a datagram, which must be of the QP's device.
#[inline(always)]
pub fn address<'a, D: Driver>(context: &Context<D>, ah: *mut ibv_ah) -> Result<&'a Address> {
    // SAFETY: a live address handle has a live context. One device has one provider and one
    // kernel driver, whose handles all start alike.
    unsafe {
        let owner = given(ah.as_ref(), "the UD send's address handle (ah)")?.context;
        let same_device =
            owner == context.public() || (*owner).device == (*context.public()).device;
        require!(
            same_device,
            EINVAL,
            "the address handle belongs to another device"
        );
        Ok(&(*ah.cast::<Ah<D>>()).address)
    }
}

/// Describes the binding of a window, whichever call asks for it.
pub fn binding(mw: Option<&ibv_mw>, new_rkey: u32, info: &ibv_mw_bind_info) -> Result<Operands> {
    let (mw, access) = (given(mw, "mw")?, info.mw_access_flags);
    require!(
        mw.type_ != IBV_MW_TYPE_1 || access & IBV_ACCESS_ZERO_BASED == 0,
        EINVAL,
        "a type 1 window cannot be IBV_ACCESS_ZERO_BASED"
    );
    // SAFETY: null, or an MR that the program holds.
    let mr_lkey = unsafe { info.mr.as_ref() }.map(|mr| mr.lkey);
    Ok(Operands::Bind(Binding {
        addr: info.addr,
        length: info.length,
        mr_lkey,
        old_rkey: mw.rkey,
        new_rkey,
        access,
    }))
}

#[repr(transparent)]
pub struct SendWr(ibv_send_wr);

#[repr(transparent)]
pub struct RecvWr(ibv_recv_wr);

macro_rules! listed {
    ($($name:ty),*) => {$(
        impl Listed for $name {
            #[inline(always)]
            fn next(&self) -> Option<&Self> {
                // SAFETY: null, or the next request of the program's list.
                unsafe { self.0.next.cast::<Self>().as_ref() }
            }

            #[inline(always)]
            fn wr_id(&self) -> u64 {
                self.0.wr_id
            }

            #[inline(always)]
            fn num_sge(&self) -> i32 {
                self.0.num_sge
            }

            #[inline(always)]
            fn sole_sge(&self) -> Option<Sge> {
                let sole = self.0.next.is_null() && self.0.num_sge == 1;
                // SAFETY: null, or the one SGE that the program says is there.
                sole.then(|| unsafe { self.0.sg_list.cast::<Sge>().as_ref() }).flatten().copied()
            }

            #[inline(always)]
            fn sges(&self, count: usize) -> Result<&[Sge]> {
                ListArg(self.0.sg_list.cast()).get(count, "sg_list")
            }
        }
    )*};
}
listed!(SendWr, RecvWr);

impl SendWr {
    /// A send, a write or a read, with or without an immediate.
    #[inline(always)]
    pub fn is_plain_transfer(&self) -> bool {
        self.0.opcode <= IBV_WR_RDMA_READ
    }

    #[inline(always)]
    pub fn request(&self) -> Result<Request> {
        let ibv_send_wr {
            wr_id,
            opcode,
            send_flags: flags,
            ref wr,
            ..
        } = self.0;
        const REMOTE: Opcodes =
            Opcodes::WRITES.and(Opcodes::of(&[IBV_WR_RDMA_READ, WR_ATOMIC_WRITE]));
        // SAFETY: the unions hold integers and pointers, and the opcode says which member is meant.
        let (word, operands) = unsafe {
            let operands = if REMOTE.contains(opcode) {
                Operands::Remote {
                    addr: wr.rdma.remote_addr,
                    rkey: wr.rdma.rkey,
                }
            } else if Opcodes::ATOMICS.contains(opcode) {
                let atomic = wr.atomic;
                Operands::Atomic {
                    addr: atomic.remote_addr,
                    rkey: atomic.rkey,
                    compare_add: atomic.compare_add,
                    swap: atomic.swap,
                }
            } else if opcode == IBV_WR_BIND_MW {
                let bind = &self.0.__bindgen_anon_2.bind_mw;
                binding(bind.mw.as_ref(), bind.rkey, &bind.bind_info)?
            } else {
                require!(
                    opcode != WR_FLUSH,
                    EINVAL,
                    "an ibv_send_wr cannot describe a flush; use ibv_wr_flush"
                );
                Operands::None
            };
            (self.0.__bindgen_anon_1.imm_data, operands)
        };
        Ok(Request {
            wr_id,
            opcode,
            flags,
            word,
            operands,
        })
    }

    /// The address handle, QP number and Q_Key of a datagram.
    #[inline(always)]
    pub fn destination(&self) -> (*mut ibv_ah, u32, u32) {
        // SAFETY: any bytes are valid for a raw pointer and two integers.
        let ud = unsafe { self.0.wr.ud };
        (ud.ah, ud.remote_qpn, ud.remote_qkey)
    }
}

/// Stores the address of one of our functions, or a flag, in a structure that C will read.
pub fn put<S, T>(structure: &mut S, offset: usize, value: T) {
    if offset + size_of::<T>() <= size_of::<S>() {
        // SAFETY: in bounds. The structures are C's, and any bytes are valid in them.
        unsafe {
            std::ptr::from_mut(structure)
                .cast::<c_void>()
                .byte_add(offset)
                .cast::<T>()
                .write_unaligned(value)
        };
    }
}

/// `ibv_bind_mw` finds the provider by the window, so the QP may be anyone's.
pub fn qp_of_window<'a, D: Driver>(qp: *mut ibv_qp, mw: &ibv_mw) -> Result<Option<&'a Qp<D>>> {
    // SAFETY: null, or a live QP; and one of the window's context is one of ours.
    unsafe {
        require!(
            qp.is_null() || (*qp).context == mw.context,
            EINVAL,
            "qp belongs to another context"
        );
        Ok(qp.cast::<Qp<D>>().as_ref())
    }
}
