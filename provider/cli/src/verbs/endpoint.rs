//! One end of a reliable connection, which sends one message and receives one.

use super::{Context, Owned, Verbs, check, mtu_code};
use crate::system::wait_for;
use anyhow::{Context as _, Result, ensure};
use ferroce_abi::sys::*;
use std::{ffi::CStr, marker::PhantomData, net::IpAddr, ptr, time::Duration};

/// Longer than the kernel's eight tries of half a second, so that a lost peer shows as a status.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(7);
const ACK_TIMEOUT_EXPONENT: u8 = 17;

/// The fields are in the order in which they must be destroyed.
pub struct Endpoint<'device> {
    pub(super) qp: Option<Owned<ibv_qp>>,
    cq: Owned<ibv_cq>,
    mr: Owned<ibv_mr>,
    pub(super) pd: Owned<ibv_pd>,
    /// What we send, and then room for what we receive.
    buffer: Vec<u8>,
    device: PhantomData<&'device ()>,
}

/// Where an rxe endpoint's packets go.
pub struct Path {
    pub gid_index: u8,
    pub peer: IpAddr,
    pub peer_qp: u32,
    pub path_mtu: u32,
}

impl<'device> Endpoint<'device> {
    pub fn new(device: &'device Context, message: &[u8]) -> Result<Self> {
        // SAFETY: the borrow keeps the context open.
        unsafe { Self::on(device.0.raw(), message) }
    }

    /// # Safety
    /// `context` must stay open for `'device`.
    pub(super) unsafe fn on(context: *mut ibv_context, message: &[u8]) -> Result<Self> {
        let verbs = Verbs::get()?;
        let mut buffer = message.to_vec();
        buffer.resize(2 * message.len(), 0);
        // SAFETY: each object is made from live ones, and the buffer outlives its region.
        unsafe {
            let pd = Owned::new(
                "ibv_alloc_pd",
                (verbs.ibv_alloc_pd)(context),
                verbs.ibv_dealloc_pd,
            )?;
            let mr = (verbs.ibv_reg_mr)(
                pd.raw(),
                buffer.as_mut_ptr().cast(),
                buffer.len(),
                IBV_ACCESS_LOCAL_WRITE as i32,
            );
            let mr = Owned::new("ibv_reg_mr", mr, verbs.ibv_dereg_mr)?;
            let cq = (verbs.ibv_create_cq)(context, 2, ptr::null_mut(), ptr::null_mut(), 0);
            let cq = Owned::new("ibv_create_cq", cq, verbs.ibv_destroy_cq)?;
            Ok(Self {
                qp: None,
                cq,
                mr,
                pd,
                buffer,
                device: PhantomData,
            })
        }
    }

    pub(super) fn qp_init_attr(&self) -> ibv_qp_init_attr {
        let cap = ibv_qp_cap {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let cq = self.cq.raw();
        ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type: IBV_QPT_RC,
            sq_sig_all: 1,
            ..Default::default()
        }
    }

    fn qp(&self) -> Result<*mut ibv_qp> {
        Ok(self.qp.as_ref().context("the endpoint has no QP")?.raw())
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: u32) -> Result<()> {
        let mask = (mask | IBV_QP_STATE) as i32;
        // SAFETY: the QP is live and `attributes` is ours.
        check("ibv_modify_qp", unsafe {
            (Verbs::get()?.ibv_modify_qp)(self.qp()?, &mut attributes, mask)
        })
    }

    /// Makes a QP that is ready to be connected by hand, and returns its number.
    pub fn create_qp(&mut self) -> Result<u32> {
        let verbs = Verbs::get()?;
        // SAFETY: the PD and CQ are live, and are destroyed after the QP.
        let qp = unsafe { (verbs.ibv_create_qp)(self.pd.raw(), &mut self.qp_init_attr()) };
        self.qp = Some(Owned::new("ibv_create_qp", qp, verbs.ibv_destroy_qp)?);
        let init = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: 1,
            ..Default::default()
        };
        self.modify(init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        self.post_receive()?;
        // SAFETY: the QP is live.
        Ok(unsafe { (*qp).qp_num })
    }

    pub fn connect(&self, path: &Path) -> Result<()> {
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: mtu_code(path.path_mtu),
            dest_qp_num: path.peer_qp,
            min_rnr_timer: 12,
            timeout: ACK_TIMEOUT_EXPONENT,
            retry_cnt: 6,
            rnr_retry: 6,
            ..Default::default()
        };
        let av = &mut attributes.ah_attr;
        (av.is_global, av.port_num) = (1, 1);
        (av.grh.sgid_index, av.grh.hop_limit) = (path.gid_index, 64);
        av.grh.dgid.raw = match path.peer {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(
            attributes,
            receiving | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        )?;
        attributes.qp_state = IBV_QPS_RTS;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(
            attributes,
            retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    /// The SGE for the buffer's first or second half.
    fn sge(&self, half: usize) -> ibv_sge {
        let length = self.buffer.len() / 2;
        // SAFETY: the region is live.
        let region = unsafe { &*self.mr.raw() };
        ibv_sge {
            addr: region.addr as u64 + (half * length) as u64,
            length: length as u32,
            lkey: region.lkey,
        }
    }

    fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the PD is live, and so is its context.
        unsafe { &(*(*self.pd.raw()).context).ops }
    }

    pub(super) fn post_receive(&self) -> Result<()> {
        let mut room = self.sge(1);
        let mut request = ibv_recv_wr {
            sg_list: &mut room,
            num_sge: 1,
            ..Default::default()
        };
        let post = self
            .ops()
            .post_recv
            .context("the provider cannot receive")?;
        // SAFETY: the QP is live, and the request points into its registered buffer.
        check("ibv_post_recv", unsafe {
            post(self.qp()?, &mut request, &mut ptr::null_mut())
        })
    }

    fn post_send(&self) -> Result<()> {
        let mut message = self.sge(0);
        let mut request = ibv_send_wr {
            sg_list: &mut message,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            ..Default::default()
        };
        let post = self.ops().post_send.context("the provider cannot send")?;
        // SAFETY: as in `post_receive`.
        check("ibv_post_send", unsafe {
            post(self.qp()?, &mut request, &mut ptr::null_mut())
        })
    }

    fn complete_one(&self) -> Result<()> {
        let poll = self.ops().poll_cq.context("the provider cannot poll")?;
        let mut completion = ibv_wc::default();
        let count = wait_for(COMPLETION_TIMEOUT, || {
            // SAFETY: the CQ is live, and there is room for the one entry.
            Some(unsafe { poll(self.cq.raw(), 1, &mut completion) }).filter(|count| *count != 0)
        });
        ensure!(count.context("nothing arrived")? == 1, "ibv_poll_cq failed");
        // SAFETY: it returns a static string for every value.
        let status =
            unsafe { CStr::from_ptr((Verbs::get()?.ibv_wc_status_str)(completion.status)) };
        ensure!(
            completion.status == IBV_WC_SUCCESS,
            "{}",
            status.to_string_lossy()
        );
        Ok(())
    }

    /// Sends the message, and returns the peer's. iWARP lets only the end that connected send first.
    pub fn exchange(&self, send_first: bool) -> Result<&[u8]> {
        if send_first {
            self.post_send()?;
            self.complete_one()?;
        } else {
            self.complete_one()?;
            self.post_send()?;
        }
        self.complete_one()?;
        Ok(&self.buffer[self.buffer.len() / 2..])
    }
}
