//! The commands that have no ioctl method of their own.

use std::rc::Rc;

use ferroce_abi::sys::*;
use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Call, Result, query};
use crate::card::events::EventKind;
use crate::card::{Cq, Object, Pd, Qp, Region, Srq};

const EX_QUERY_DEVICE: u32 = IB_USER_VERBS_EX_CMD_QUERY_DEVICE | IB_USER_VERBS_CMD_FLAG_EXTENDED;

impl Call<'_> {
    fn request<T: FromBytes>(&self) -> Result<T> {
        Ok(self
            .command
            .input(UVERBS_ATTR_CORE_IN)
            .map_err(|_| Errno::ENOSPC)?)
    }

    fn object<T: Object>(&self, handle: u32) -> Result<Rc<T>> {
        let found = self.card.objects.get(&*self.context()?, handle);
        Ok(found.or(Err(Errno::EINVAL))?)
    }

    fn respond(&mut self, response: &(impl IntoBytes + Immutable)) {
        self.command.output(UVERBS_ATTR_CORE_OUT, response);
    }

    pub(super) fn invoke(&mut self) -> Result<()> {
        let number = self.command.number(UVERBS_ATTR_WRITE_CMD)?;
        if number == IB_USER_VERBS_CMD_QUERY_DEVICE {
            // libibverbs sends this with no request, to learn that there is such a method.
            self.request::<u64>()?;
        }
        let context = self.context()?;
        match number {
            IB_USER_VERBS_CMD_QUERY_DEVICE => self.respond(&query::device().base),
            EX_QUERY_DEVICE => self.respond(&query::device()),
            IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => {
                let (_, reader) = self
                    .card
                    .event_files
                    .create(context.id, EventKind::Completion)?;
                self.command.output_descriptor(UVERBS_ATTR_CORE_OUT, reader);
            }
            IB_USER_VERBS_CMD_ALLOC_PD => {
                let handle = self.card.alloc_pd(&context)?;
                self.respond(&handle);
            }
            IB_USER_VERBS_CMD_REG_MR => {
                let (request, space) = (self.request()?, self.space()?);
                let (handle, region) = self.card.register(&context, space, &request)?;
                self.respond(&[handle, region.key, region.key]);
            }
            IB_USER_VERBS_CMD_REREG_MR => {
                let request: ib_uverbs_rereg_mr = self.request()?;
                let region = self.object::<Region>(request.mr_handle)?;
                self.card.reregister(&region, &request)?;
                self.respond(&[region.key; 2]);
            }
            IB_USER_VERBS_CMD_ALLOC_MW => {
                let request: ib_uverbs_alloc_mw = self.request()?;
                let (handle, window) = self.card.alloc_window(
                    &context,
                    self.object::<Pd>(request.pd_handle)?,
                    request.mw_type.into(),
                )?;
                self.respond(&[handle, window.key.get()]);
            }
            IB_USER_VERBS_CMD_CREATE_AH => {
                let request: ib_uverbs_create_ah = self.request()?;
                let handle = self.card.create_ah(
                    &context,
                    self.object::<Pd>(request.pd_handle)?,
                    &request.attr,
                )?;
                self.respond(&handle);
            }
            IB_USER_VERBS_CMD_RESIZE_CQ => {
                let request: ib_uverbs_resize_cq = self.request()?;
                let cq = self.object::<Cq>(request.cq_handle)?;
                self.card.catch_up_with_cq(&cq);
                cq.resize(request.cqe)?;
                self.respond(&[cq.capacity.get(), 0]);
            }
            IB_USER_VERBS_CMD_MODIFY_QP => {
                let change: ib_uverbs_modify_qp = self.request()?;
                self.card
                    .modify_qp(&self.object::<Qp>(change.qp_handle)?, &change)?;
            }
            IB_USER_VERBS_CMD_QUERY_QP => {
                let request: ib_uverbs_query_qp = self.request()?;
                self.respond(&self.card.query_qp(&*self.object::<Qp>(request.qp_handle)?));
            }
            IB_USER_VERBS_CMD_ATTACH_MCAST | IB_USER_VERBS_CMD_DETACH_MCAST => {
                let request: ib_uverbs_attach_mcast = self.request()?;
                let qp = self.object::<Qp>(request.qp_handle)?;
                match number {
                    IB_USER_VERBS_CMD_ATTACH_MCAST => {
                        self.card.attach(&qp, request.gid, request.mlid)?
                    }
                    _ => self.card.detach(&qp, request.gid, request.mlid)?,
                }
            }
            IB_USER_VERBS_CMD_MODIFY_SRQ => {
                let change: ib_uverbs_modify_srq = self.request()?;
                self.card
                    .modify_srq(&*self.object::<Srq>(change.srq_handle)?, &change)?;
            }
            IB_USER_VERBS_CMD_QUERY_SRQ => {
                let request: ib_uverbs_query_srq = self.request()?;
                let queue = &self.object::<Srq>(request.srq_handle)?.queue;
                self.respond(&[queue.capacity(), queue.max_sge, queue.record.limit.get(), 0]);
            }
            _ => return Err(Errno::EOPNOTSUPP.into()),
        }
        Ok(())
    }
}
