//! The methods that create CQs, QPs and SRQs.

use std::rc::Rc;

use ferroce_abi::sys::*;
use ferroce_engine::methods::Created;
use nix::errno::Errno;

use super::{Call, Refusal, Result, query};
use crate::card::events::{EventFile, EventKind, Events};
use crate::card::{Context, NewQp};
use crate::require;

impl Call<'_> {
    /// The event file that an attribute names, if it is given.
    fn event_file(
        &mut self,
        context: &Context,
        id: u32,
        kind: EventKind,
    ) -> Result<Option<Rc<EventFile>>> {
        if !self.command.has(id) {
            return Ok(None);
        }
        let number = self.command.handle(id).map_err(|_| Errno::EBADF)? as i32;
        let passed = self
            .caller
            .descriptor
            .as_ref()
            .ok_or(Refusal::NeedDescriptor(number))?;
        let passed = self
            .card
            .event_files
            .behind(context.id, passed)
            .ok_or(Errno::EBADF)?;
        if passed.kind == kind {
            return Ok(Some(passed));
        }
        // A CQ can name both kinds. Its file of asynchronous events is asked for first.
        let guard = self.caller.guard;
        if kind == EventKind::Completion {
            require(
                self.command.has(UVERBS_ATTR_CREATE_CQ_EVENT_FD),
                Errno::EBADF,
            )?;
            self.file.passed_before = Some((guard, passed));
            return Err(Refusal::NeedDescriptor(number));
        }
        let before = self.file.passed_before.take_if(|(by, _)| *by == guard);
        before
            .map(|(_, file)| Some(file))
            .ok_or(Refusal::NeedDescriptor(number))
    }

    fn async_events(&mut self, context: &Context, file: u32, user_handle: u32) -> Result<Events> {
        let named = self.event_file(context, file, EventKind::Async)?;
        let file = named.or_else(|| context.first_async_file.borrow().clone());
        Ok(Events::new(file, self.command.input(user_handle)?))
    }

    pub(super) fn created(&mut self, context: &Context, record: u64) {
        let segments = context.arena().segments() as u64;
        self.command
            .output(UVERBS_ATTR_UHW_OUT, &Created { record, segments });
    }

    pub(super) fn create_cq(&mut self) -> Result<()> {
        let context = self.context()?;
        let vector = self.command.number(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR)?;
        require(vector < query::COMPLETION_VECTORS, Errno::EINVAL)?;
        let async_events = self.async_events(
            &context,
            UVERBS_ATTR_CREATE_CQ_EVENT_FD,
            UVERBS_ATTR_CREATE_CQ_USER_HANDLE,
        )?;
        let channel = self.event_file(
            &context,
            UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL,
            EventKind::Completion,
        )?;
        let events = [
            Events::new(
                channel,
                self.command.input(UVERBS_ATTR_CREATE_CQ_USER_HANDLE)?,
            ),
            async_events,
        ];
        let (handle, cq) = self.card.create_cq(
            &context,
            self.command.number(UVERBS_ATTR_CREATE_CQ_CQE)?,
            events,
        )?;
        self.command
            .output_handle(UVERBS_ATTR_CREATE_CQ_HANDLE, handle);
        self.command
            .output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &cq.capacity.get());
        self.created(&context, cq.record.offset());
        Ok(())
    }

    pub(super) fn create_qp(&mut self) -> Result<()> {
        let (context, space) = (self.context()?, self.space()?);
        let events = self.async_events(
            &context,
            UVERBS_ATTR_CREATE_QP_EVENT_FD,
            UVERBS_ATTR_CREATE_QP_USER_HANDLE,
        )?;
        let (objects, command) = (&self.card.objects, &self.command);
        let srq = command.handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE).ok();
        let flags = command.number(UVERBS_ATTR_CREATE_QP_FLAGS).unwrap_or(0);
        require(
            flags & !IB_UVERBS_QP_CREATE_SQ_SIG_ALL == 0,
            Errno::EOPNOTSUPP,
        )?;
        let new = NewQp {
            space,
            pd: objects.get(&context, command.handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE)?)?,
            send_cq: objects.get(
                &context,
                command.handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE)?,
            )?,
            recv_cq: objects.get(
                &context,
                command.handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)?,
            )?,
            srq: srq
                .map(|handle| objects.get(&context, handle))
                .transpose()?,
            qp_type: command.number(UVERBS_ATTR_CREATE_QP_TYPE)?,
            cap: command.input(UVERBS_ATTR_CREATE_QP_CAP)?,
            signal_all: flags != 0,
            events,
        };
        let (handle, qp) = self.card.create_qp(&context, new)?;
        self.command
            .output_handle(UVERBS_ATTR_CREATE_QP_HANDLE, handle);
        self.command
            .output(UVERBS_ATTR_CREATE_QP_RESP_CAP, &qp.cap());
        self.command
            .output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &qp.number);
        self.created(&context, qp.record.offset());
        Ok(())
    }

    pub(super) fn create_srq(&mut self) -> Result<()> {
        let context = self.context()?;
        let events = self.async_events(
            &context,
            UVERBS_ATTR_CREATE_SRQ_EVENT_FD,
            UVERBS_ATTR_CREATE_SRQ_USER_HANDLE,
        )?;
        let command = &mut self.command;
        require(
            command.number(UVERBS_ATTR_CREATE_SRQ_TYPE)? == IB_UVERBS_SRQT_BASIC,
            Errno::EOPNOTSUPP,
        )?;
        let pd = self
            .card
            .objects
            .get(&context, command.handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE)?)?;
        let (depth, max_sge) = (
            command.number(UVERBS_ATTR_CREATE_SRQ_MAX_WR)?,
            command.number(UVERBS_ATTR_CREATE_SRQ_MAX_SGE)?,
        );
        let (handle, srq) = self.card.create_srq(&context, pd, depth, max_sge, events)?;
        command.output_handle(UVERBS_ATTR_CREATE_SRQ_HANDLE, handle);
        command.output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &srq.queue.capacity());
        command.output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &srq.queue.max_sge);
        self.created(&context, srq.queue.record.offset());
        Ok(())
    }
}
