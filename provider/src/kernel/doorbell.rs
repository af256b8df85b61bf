//! The doorbell: an empty post-send command, which makes the kernel look at a send queue.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Kernel;
use crate::abi::sys::*;
use crate::error::{Errno, Result};
use crate::write::write;

/// The kernel refuses `write` once the process's credentials are not the opener's, as after
/// `setuid` or `fork`. An ioctl always works, but costs a third more.
static WRITE_IS_REFUSED: AtomicBool = AtomicBool::new(false);

#[repr(C)]
struct Written {
    header: ib_uverbs_cmd_hdr,
    request: ib_uverbs_post_send,
}

impl Kernel {
    pub fn ring_doorbell(self, qp_handle: u32) -> Result<()> {
        let mut response = ib_uverbs_post_send_resp::default();
        let command = Written {
            header: ib_uverbs_cmd_hdr {
                command: IB_USER_VERBS_CMD_POST_SEND,
                in_words: size_of::<Written>() as u16 / 4,
                out_words: size_of_val(&response) as u16 / 4,
            },
            request: ib_uverbs_post_send {
                response: (&raw mut response).expose_provenance() as u64,
                ..request(qp_handle)
            },
        };
        if !WRITE_IS_REFUSED.load(Relaxed) {
            // SAFETY: the command has no padding, and it and its response outlive the call.
            match unsafe { write(self.fd, (&raw const command).cast(), size_of::<Written>()) } {
                Err(Errno::EACCES) => WRITE_IS_REFUSED.store(true, Relaxed),
                Err(Errno::EINTR) => {}
                result => return Ok(result.map(drop)?),
            }
        }
        self.ring_doorbell_by_ioctl(qp_handle)
    }

    #[cold]
    pub fn ring_doorbell_by_ioctl(self, qp_handle: u32) -> Result<()> {
        self.invoke::<ib_uverbs_post_send_resp>(IB_USER_VERBS_CMD_POST_SEND, &request(qp_handle))
            .map(drop)
    }
}

fn request(qp_handle: u32) -> ib_uverbs_post_send {
    ib_uverbs_post_send {
        qp_handle,
        wqe_size: size_of::<ib_uverbs_send_wr>() as u32,
        ..Default::default()
    }
}
