//! Commands on the device itself, and the destruction of its objects.

use super::Kernel;
use super::command::Command;
use crate::abi::Plain;
use crate::abi::sys::*;
use crate::abi::verbs::PortResponse;
use crate::error::{Errno, Result};

#[derive(Clone, Copy)]
pub enum Object {
    Pd,
    Mr,
    Mw,
    Ah,
    Cq,
    Qp,
    Srq,
}

/// Destroys a new object when dropped, unless the rest of its creation succeeded.
#[must_use]
pub struct Undo {
    kernel: Kernel,
    object: Object,
    pub handle: u32,
}

impl Undo {
    pub fn keep(self) -> u32 {
        std::mem::ManuallyDrop::new(self).handle
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        // The caller has an error to report already; the kernel frees the rest at close.
        let _ = self.kernel.destroy(self.object, self.handle);
    }
}

impl Kernel {
    pub fn undo(self, object: Object, handle: u32) -> Undo {
        Undo {
            kernel: self,
            object,
            handle,
        }
    }

    /// Returns the number of completion vectors, and the kernel's `IB_UVERBS_CORE_SUPPORT_*` bits.
    pub fn get_context<Data: Plain + Default>(self) -> Result<(u32, u64)> {
        let (mut vectors, mut support) = (0_u32, 0_u64);
        Command::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)
            .output(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &mut vectors)
            .output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &mut support)
            .output(UVERBS_ATTR_UHW_OUT, &mut Data::default())
            .run(self)?;
        Ok((vectors, support))
    }

    pub fn query_device(self) -> Result<ib_uverbs_ex_query_device_resp> {
        let extended = IB_USER_VERBS_EX_CMD_QUERY_DEVICE | IB_USER_VERBS_CMD_FLAG_EXTENDED;
        match self.invoke(extended, &ib_uverbs_ex_query_device::default()) {
            // Early releases of Linux 5.10 offer extended commands only on drivers that ask.
            Err(error) if error.errno == Errno::EOPNOTSUPP => {
                let base: ib_uverbs_query_device_resp = self.invoke(
                    IB_USER_VERBS_CMD_QUERY_DEVICE,
                    &ib_uverbs_query_device::default(),
                )?;
                let device_cap_flags_ex = base.device_cap_flags.into();
                Ok(ib_uverbs_ex_query_device_resp {
                    base,
                    device_cap_flags_ex,
                    ..Default::default()
                })
            }
            result => result,
        }
    }

    pub fn query_port(self, port: u8) -> Result<PortResponse> {
        let mut response = PortResponse::default();
        Command::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT)
            .value(UVERBS_ATTR_QUERY_PORT_PORT_NUM, u64::from(port))
            .output(UVERBS_ATTR_QUERY_PORT_RESP, &mut response)
            .run(self)?;
        Ok(response)
    }

    /// In bytes.
    pub fn active_mtu(self) -> Result<u32> {
        Ok(128 << u32::from(self.query_port(1)?.active_mtu).min(IBV_MTU_4096))
    }

    pub fn query_gid(self, port: u8, index: u8) -> Result<[u8; 16]> {
        // A `struct ib_uverbs_gid_entry`, which starts with the GID.
        let mut entry = [[0_u8; 16]; 2];
        Command::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, u64::from(port))
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, u64::from(index))
            .value(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 0_u32)
            .output(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &mut entry)
            .run(self)?;
        Ok(entry[0])
    }

    /// False only if the context certainly has no PD with this handle.
    pub fn may_have_pd(self, handle: u32) -> Result<bool> {
        const MOST: usize = u16::MAX as usize / size_of::<u32>();
        let (mut handles, mut count) = (Vec::new(), 0_u32);
        handles.try_reserve_exact(MOST)?;
        handles.resize(MOST, 0_u32);
        Command::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INFO_HANDLES)
            .value(UVERBS_ATTR_INFO_OBJECT_ID, u64::from(UVERBS_OBJECT_PD))
            .output(UVERBS_ATTR_INFO_TOTAL_HANDLES, &mut count)
            .output_list(UVERBS_ATTR_INFO_HANDLES_LIST, &mut handles)
            .run(self)?;
        handles.truncate(count as usize);
        Ok(handles.len() == MOST || handles.contains(&handle))
    }

    /// Returns how many events the kernel reported: for a CQ the completion events and then the
    /// asynchronous ones, for a QP or an SRQ only the latter.
    pub fn destroy(self, object: Object, handle: u32) -> Result<[u32; 2]> {
        let (object, method, counters) = match object {
            Object::Pd => (UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, 0),
            Object::Mr => (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY, 0),
            Object::Mw => (UVERBS_OBJECT_MW, UVERBS_METHOD_MW_DESTROY, 0),
            Object::Ah => (UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY, 0),
            Object::Cq => (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY, 2),
            Object::Qp => (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY, 1),
            Object::Srq => (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY, 1),
        };
        let mut events = [0_u32; 2];
        // All the destroy methods number their two attributes alike.
        Command::new(object, method)
            .handle(UVERBS_ATTR_DESTROY_CQ_HANDLE, handle)
            .output_list(UVERBS_ATTR_DESTROY_CQ_RESP, &mut events[..counters])
            .run(self)?;
        Ok(events)
    }
}
