//! Works out the library's private layout by asking the library, on a context that has no device.
//! Version numbers cannot tell it: distributions backport, and the layout moves without notice.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::fmt;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::ops::{CREATE_FLOW, DEEPEST_MIRROR, Ops, Table};
use super::{Calls, Handle};
use crate::abi::libibverbs::{Device, QP_IS_EXTENDED, QP_WR_ATOMIC_WRITE, Qp};
use crate::abi::sys::{ibv_context, verbs_context};
use crate::error::Result;

const WORD: usize = size_of::<usize>();
/// Several times the size of any structure that is probed.
const SCRATCH_WORDS: usize = 512;
const STUBS: usize = 128;
const NONE: u8 = u8::MAX;

pub struct Layout {
    /// Of the `ibv_context` in a `verbs_context`.
    pub context_offset: usize,
    /// Of `comp_mask` in a `verbs_qp`, which is where the library's `ibv_qp_ex` ends.
    pub qp_mask_offset: usize,
    /// Each op's place in `verbs_context_ops`.
    pub(super) ops: Ops<u8>,
}

/// The loader runs one constructor at a time.
static LAST_CALLED: AtomicU8 = AtomicU8::new(NONE);

/// Stands in for any op: C's callers clean up the arguments, and zero suits every result.
extern "C" fn stub<const ROW: u8, const COLUMN: u8>() -> usize {
    LAST_CALLED.store(ROW * 8 + COLUMN, Relaxed);
    0
}

fn stubs() -> Table {
    macro_rules! rows {
        ($($row:literal)*) => { [$([
            stub::<$row, 0>, stub::<$row, 1>, stub::<$row, 2>, stub::<$row, 3>,
            stub::<$row, 4>, stub::<$row, 5>, stub::<$row, 6>, stub::<$row, 7>,
        ]),*] };
    }
    let rows: [[extern "C" fn() -> usize; 8]; STUBS / 8] =
        rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    std::array::from_fn(|index| {
        rows.as_flattened()
            .get(index)
            .map_or(std::ptr::null(), |&stub| stub as *const ())
    })
}

pub fn layout(handle: Handle, calls: &Calls) -> Result<Layout> {
    #[repr(C)]
    struct OversizedDevice(Device, [usize; 64]);
    // The count is high so that letting go of the scratch context does not free the device.
    let mut device = OversizedDevice(
        Device {
            refcount: 1000,
            ..Default::default()
        },
        [0; 64],
    );
    let device = (&raw mut device).cast::<Device>();
    // SAFETY: the library only holds the device, and tries one ioctl on the bad descriptor.
    let block = unsafe { (calls.init_and_alloc_context)(device, -1, SCRATCH_WORDS * WORD, 0, 0) };
    require!(
        !block.is_null(),
        ENOMEM,
        "libibverbs could not allocate a context"
    );
    // SAFETY: the block is an initialised context of that size, and is freed as a provider would.
    let found = unsafe {
        let found = examine_context(handle, calls, block, device as usize);
        (calls.uninit_context)(block);
        libc::free(block);
        found
    };
    let (context_offset, ops) = found?;
    Ok(Layout {
        context_offset,
        qp_mask_offset: find_qp_mask(handle)?,
        ops,
    })
}

/// # Safety
///
/// `block` is an initialised `verbs_context` of `SCRATCH_WORDS` words.
unsafe fn examine_context(
    handle: Handle,
    calls: &Calls,
    block: *mut c_void,
    device: usize,
) -> Result<(usize, Ops<u8>)> {
    // SAFETY: every offset read below is checked, or bounded by the search, to lie in the block.
    let word = |offset: usize| unsafe { block.byte_add(offset).cast::<usize>().read() };
    // An `ibv_context` starts with its device, and the word before it is the size of the whole.
    let size_before = offset_of!(verbs_context, context) - offset_of!(verbs_context, sz);
    let offset = (DEEPEST_MIRROR..SCRATCH_WORDS * WORD / 2)
        .step_by(WORD)
        .find(|&offset| {
            word(offset) == device
                && word(offset - size_before) == offset + size_of::<ibv_context>()
        })
        .ok_or_else(|| {
            error!(
                EPROTO,
                "the context of this libibverbs has an unknown layout"
            )
        })?;

    let stubs = stubs();
    // SAFETY: the table is longer than the library's, and nothing calls through it but this file.
    unsafe { (calls.set_ops)(block, &stubs) };
    let mirrored = |from_context: isize| {
        let value = word(offset.wrapping_add_signed(from_context));
        stubs[..STUBS]
            .iter()
            .position(|&stub| stub as usize == value)
            .map(|index| index as u8)
    };
    let mut ops = Ops::from_mirrors(mirrored);

    let context = block.wrapping_byte_add(offset);
    // A PD and an MR both start with their context, which is all that the library reads of them.
    let mut object = [context as usize, 0, 0, 0, 0, 0, 0, 0];
    let (object, mut output) = ((&raw mut object).cast::<c_void>(), [0_usize; 32]);
    let mut reached_by = |name: &CStr, first: *mut c_void| {
        // SAFETY: each of these public functions hands its arguments straight to one op.
        unsafe {
            let function: unsafe extern "C" fn(*mut c_void, usize, *mut usize) =
                handle.symbol(name).ok()?;
            LAST_CALLED.store(NONE, Relaxed);
            function(first, 1, output.as_mut_ptr());
        }
        Some(LAST_CALLED.load(Relaxed)).filter(|&index| index != NONE)
    };
    ops.query_port = reached_by(c"ibv_query_port", context);
    ops.import_pd = reached_by(c"ibv_import_pd", context);
    ops.unimport_pd = reached_by(c"ibv_unimport_pd", object);
    ops.import_mr = reached_by(c"ibv_import_mr", object);
    ops.unimport_mr = reached_by(c"ibv_unimport_mr", object);
    ops.free_context = reached_by(c"ibv_close_device", context);
    // Only an opened device reaches this one. It is known if it alone lies between its neighbours.
    ops.create_cq_ex = ops
        .create_cq
        .map(|index| index + 1)
        .filter(|&index| mirrored(CREATE_FLOW) == Some(index + 1));

    let ops = ops
        .complete()
        .map_err(|name| error!(EPROTO, "cannot find where this libibverbs keeps {name}"))?;
    let distinct = ops
        .list()
        .fold(0_u128, |seen, index| seen | 1 << index)
        .count_ones();
    require!(
        distinct as usize == ops.list().count(),
        EPROTO,
        "two ops of this libibverbs seem to share a place"
    );
    Ok((offset, ops))
}

/// `comp_mask` is the word that makes `ibv_qp_to_qp_ex` say yes. A pointer follows it.
fn find_qp_mask(handle: Handle) -> Result<usize> {
    // SAFETY: a public function, which tests one bit of the structure.
    let to_extended: unsafe extern "C" fn(*mut u32) -> *mut u32 =
        unsafe { handle.symbol(c"ibv_qp_to_qp_ex") }?;
    let mut qp = [0_u64; SCRATCH_WORDS];
    let qp = qp.as_mut_ptr().cast::<u32>();
    (QP_WR_ATOMIC_WRITE..=size_of::<Qp>() - 2 * WORD)
        .step_by(WORD)
        // SAFETY: the buffer is far larger than a QP, and the offset lies in it.
        .find(|&offset| unsafe {
            qp.byte_add(offset).write(QP_IS_EXTENDED);
            to_extended(qp) == qp
        })
        .ok_or_else(|| error!(EPROTO, "the QP of this libibverbs has an unknown layout"))
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "layout with a context of {} bytes, {} ops and the QP's mask at {}",
            self.context_offset + size_of::<ibv_context>(),
            self.ops.unimport_pd + 1,
            self.qp_mask_offset
        )
    }
}
