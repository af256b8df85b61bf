//! Commands on protection domains and what belongs to them: regions, windows, address handles.

use super::command::Command;
use super::{Kernel, Object, Undo};
use crate::abi::Plain;
use crate::abi::sys::*;
use crate::abi::verbs::Sge;
use crate::error::Result;

/// What a memory region covers and allows.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub pd: u32,
    pub addr: u64,
    pub length: u64,
    /// The address by which work requests name the first byte.
    pub iova: u64,
    pub access: u32,
}

impl Region {
    /// The rights for which the kernel pins pages writable.
    pub const WRITING: u32 = IBV_ACCESS_LOCAL_WRITE
        | IBV_ACCESS_REMOTE_WRITE
        | IBV_ACCESS_REMOTE_ATOMIC
        | IBV_ACCESS_MW_BIND;
}

impl Kernel {
    pub fn alloc_pd(self) -> Result<u32> {
        self.invoke(IB_USER_VERBS_CMD_ALLOC_PD, &ib_uverbs_alloc_pd::default())
            .map(|response: ib_uverbs_alloc_pd_resp| response.pd_handle)
    }

    /// `Data` is the driver's own input and output, which are of one size and may be zeros.
    pub fn reg_mr<Data: Plain + Default>(self, region: &Region) -> Result<ib_uverbs_reg_mr_resp> {
        let request = ib_uverbs_reg_mr {
            start: region.addr,
            length: region.length,
            hca_va: region.iova,
            pd_handle: region.pd,
            access_flags: region.access,
            ..Default::default()
        };
        let mut response = ib_uverbs_reg_mr_resp::default();
        Command::invoke(IB_USER_VERBS_CMD_REG_MR, &request, &mut response)
            .input(UVERBS_ATTR_UHW_IN, &Data::default())
            .output(UVERBS_ATTR_UHW_OUT, &mut Data::default())
            .run(self)?;
        Ok(response)
    }

    /// Changes a region's PD or rights, as `flags` says.
    pub fn rereg_mr(
        self,
        handle: u32,
        flags: u32,
        region: &Region,
    ) -> Result<ib_uverbs_rereg_mr_resp> {
        let request = ib_uverbs_rereg_mr {
            mr_handle: handle,
            flags,
            pd_handle: region.pd,
            access_flags: region.access,
            ..Default::default()
        };
        self.invoke(IB_USER_VERBS_CMD_REREG_MR, &request)
    }

    /// Returns the local key, the remote key and the length.
    pub fn query_mr(self, handle: u32) -> Result<(u32, u32, u64)> {
        let (mut lkey, mut rkey, mut length) = (0_u32, 0_u32, 0_u64);
        Command::new(UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR)
            .handle(UVERBS_ATTR_QUERY_MR_HANDLE, handle)
            .output(UVERBS_ATTR_QUERY_MR_RESP_LKEY, &mut lkey)
            .output(UVERBS_ATTR_QUERY_MR_RESP_RKEY, &mut rkey)
            .output(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, &mut length)
            .run(self)?;
        Ok((lkey, rkey, length))
    }

    pub fn advise_mr(self, pd: u32, advice: u32, flags: u32, ranges: &[Sge]) -> Result<()> {
        Command::new(UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR)
            .handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE, pd)
            .value(UVERBS_ATTR_ADVISE_MR_ADVICE, u64::from(advice))
            .value(UVERBS_ATTR_ADVISE_MR_FLAGS, flags)
            .input_list(UVERBS_ATTR_ADVISE_MR_SGE_LIST, ranges)
            .run(self)
    }

    pub fn alloc_mw(self, pd_handle: u32, mw_type: u8) -> Result<ib_uverbs_alloc_mw_resp> {
        let request = ib_uverbs_alloc_mw {
            pd_handle,
            mw_type,
            ..Default::default()
        };
        self.invoke(IB_USER_VERBS_CMD_ALLOC_MW, &request)
    }

    /// Also returns the number by which datagrams name the handle, or zero on older kernels.
    pub fn create_ah(self, pd_handle: u32, attr: ib_uverbs_ah_attr) -> Result<(Undo, u32)> {
        let request = ib_uverbs_create_ah {
            pd_handle,
            attr,
            ..Default::default()
        };
        let (mut response, mut number) = (ib_uverbs_create_ah_resp::default(), [0_u32; 2]);
        Command::invoke(IB_USER_VERBS_CMD_CREATE_AH, &request, &mut response)
            .output(UVERBS_ATTR_UHW_OUT, &mut number)
            .run(self)?;
        Ok((self.undo(Object::Ah, response.ah_handle), number[0]))
    }
}
